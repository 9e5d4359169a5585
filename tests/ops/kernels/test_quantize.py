"""A pipeline's quantized tensors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper

from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.errors import Invalid
from opmill_ops.registry import OPS
from opmill_ops.tensors import Quantized
from tests.ops.kernels.movement import assert_same, refused
from tests.support import make_model, pipeline_graph, run_batch, run_onnxruntime, run_op

DATA = np.random.default_rng(0).normal(1, 3, (4, 5, 6)).astype(np.float32)


def real(q):
    """The values that a quantized tensor stands for, once its form is checked."""
    assert (
        q.scale.shape
        == q.zero_point.shape
        == (() if q.axis is None else q.values.shape[q.axis :][:1])
    )
    assert (q.scale.dtype, q.zero_point.dtype) == (np.float32, q.values.dtype)
    shape = [size if axis == q.axis else 1 for axis, size in enumerate(q.values.shape)]
    codes = q.values.astype(np.float32) - q.zero_point.reshape(shape)
    return np.asarray(codes * q.scale.reshape(shape))


def onnx_answer(op_type, *tensors, outputs=("y",), **attrs):
    inputs = {f"x{i}": tensor for i, tensor in enumerate(tensors)}
    node = helper.make_node(op_type, list(inputs), outputs, **attrs)
    return run_onnxruntime(make_model([node], inputs, outputs), inputs)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_calibrated_codes_are_quantize_linears(dtype, symmetric, axis):
    q = run_op("quantize", DATA, dtype=dtype, symmetric=symmetric, axis=axis)
    attrs = {} if axis is None else {"axis": axis}
    assert q.axis == (None if axis is None else axis % 3)
    assert_same([q.values], onnx_answer("QuantizeLinear", DATA, q.scale, q.zero_point, **attrs))
    restored = onnx_answer("DequantizeLinear", q.values, q.scale, q.zero_point, **attrs)
    assert_same([run_op("dequantize", q)], restored)
    others = None if axis is None else tuple({0, 1, 2} - {axis % 3})
    assert (abs(real(q) - DATA).max(others) <= q.scale * 0.5001).all()
    if symmetric:
        np.testing.assert_allclose(q.scale, abs(DATA).max(others) / 127, rtol=1e-6)
        assert (q.zero_point == (0 if dtype == "int8" else 128)).all()
    else:
        np.testing.assert_allclose(q.scale, np.ptp(DATA, others) / 255, rtol=1e-6)


def test_affine_calibration_is_dynamic_quantize_linears():
    q = run_op("quantize", DATA, dtype="uint8")
    expected = onnx_answer("DynamicQuantizeLinear", DATA, outputs=["y", "scale", "zero_point"])
    assert_same([q.values, q.scale, q.zero_point], expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_given_parameters_round_to_even_and_saturate(dtype):
    x = np.array([0.25, 0.75, 1.25, -0.25, 999, -np.inf, np.inf], DTYPES[dtype])
    q = run_op("quantize", x, scale=0.5, zero_point=10, dtype="uint8")
    assert_same(q.values, np.uint8([10, 12, 12, 10, 255, 0, 255]))
    expected = np.array([0, 1, 1, 0, 122.5, -5, 122.5], DTYPES[dtype])
    assert_same(run_op("dequantize", q, dtype=dtype), expected)
    assert run_op("quantize", x, scale=0.1).scale == np.float32(0.1)


def test_parameters_may_be_lists_or_inputs():
    x = np.float32([[1, 2], [3, 4]])
    listed = run_op("quantize", x, scale=[1, 0.5], zero_point=3, axis=1)
    assert_same(listed.values, np.int8([[4, 7], [6, 11]]))
    assert_same(real(listed), x)
    fed = run_op("quantize", x, np.float32([1, 0.5]), np.uint8([0, 200]), axis=0)
    assert_same(fed.values, np.uint8([[1, 2], [206, 208]]))
    assert run_op("quantize", x, scale=1, symmetric=True, dtype="uint8").zero_point == 128


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    "data", [[0, 0], [5, 5], [-5, -5], 7, [], [1e-44, 0], [-1e-37, 2e-37], [3e38, -3e38]], ids=str
)
def test_degenerate_data_gets_a_usable_scale(data, symmetric):
    x = np.array(data, np.float32)
    q = run_op("quantize", x, symmetric=symmetric)
    assert np.finfo(np.float32).tiny <= q.scale < np.inf
    np.testing.assert_allclose(real(q), x, rtol=0, atol=q.scale * 0.51)


def test_an_all_zero_channel_leaves_the_others_alone():
    q = run_op("quantize", np.float32([[0, 0], [-254, 127]]), axis=0, symmetric=True)
    assert_same(q.scale, np.float32([1, 2]))
    assert_same(q.values, np.int8([[0, 0], [-127, 64]]))


@pytest.mark.parametrize(
    ("data", "attrs", "cause"),
    [
        ([1, np.nan], {}, "finite"),
        ([1, np.inf], {}, "finite"),
        ([1, np.nan], {"scale": 1}, "NaN"),
        ([1, 2], {"scale": 0}, "positive"),
        ([1, 2], {"scale": -1}, "positive"),
        ([1, 2], {"scale": [1, 2]}, "unless `axis`"),
        ([1, 2], {"scale": [1, 2, 3], "axis": 0}, "lists of 2"),
        ([1, 2], {"scale": 1, "zero_point": 128}, "int8 holds"),
        ([1, 2], {"scale": 1, "zero_point": 0.5}, "whole"),
        ([1, 2], {"scale": 1, "zero_point": 3, "symmetric": True}, "symmetric"),
        ([1, 2], {"zero_point": 0}, "Give a `scale`"),
        ([1, 2], {"dtype": "int16"}, "int8 or uint8"),
        ([1, 2], {"axis": 1}, "out of range"),
    ],
)
def test_bad_arguments_are_refused(data, attrs, cause):
    with refused(cause):
        run_op("quantize", np.float32(data), **attrs)


def test_only_quantized_tensors_dequantize_and_only_they_need_it():
    with refused("takes a quantized tensor"):
        run_op("dequantize", np.int8([1]))
    with refused("Dequantize it first"):
        run_op("tile", run_op("quantize", DATA), repeats=[1, 1, 2])


@pytest.mark.parametrize("axis", [None, 1])
def test_each_request_of_a_batch_is_calibrated_alone(axis):
    steps = [{"op": "quantize", "attrs": {"axis": axis}}, "flip", "transpose"]
    requests = [{"x": DATA}, {"x": DATA * 100}, {"x": DATA * np.nan}]
    *good, bad = run_batch(pipeline_graph(["x"], steps), requests)
    assert isinstance(bad, Invalid)
    for result, request in zip(good, requests, strict=False):
        assert result.batch_size == 3
        alone = real(run_op("quantize", request["x"], axis=axis))
        np.testing.assert_allclose(real(result.outputs["output"]), np.flip(alone).T, rtol=1e-6)


@st.composite
def quantized_tensors(draw):
    sizes = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 4, 6, 6])
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    dtype = draw(st.sampled_from([np.int8, np.uint8]))
    axis = draw(st.sampled_from([*range(len(shape)), None]))
    channels = np.array(1) if axis is None else np.arange(1, shape[axis] + 1)
    codes = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    return Quantized(codes, np.asarray(channels / 7, np.float32), channels.astype(dtype), axis)


def draw_step(draw, name, shape):
    """The other tensors and the attributes for an op on a tensor of this shape."""
    rank = len(shape)
    axis = st.integers(-rank, rank - 1)
    axes = draw(st.lists(axis, min_size=1, unique_by=lambda a: a % rank))

    def for_each_axis(numbers):
        return [draw(numbers) for _ in axes]

    if name == "reshape":
        factors = [f for size in shape for f in {4: [2, 2], 6: [2, 3]}.get(size, [size])]
        groups = np.array_split(draw(st.permutations(factors)), draw(st.integers(1, 4)))
        return [], {"shape": [int(group.prod()) for group in groups], "allowzero": True}
    if name == "gather":
        length = shape[axes[0]]
        sizes = draw(arrays.array_shapes(min_dims=0, max_dims=2, max_side=3)) if length else (0,)
        within = st.integers(-length, max(length - 1, 0))
        return [draw(arrays.arrays(np.int64, sizes, elements=within))], {"axis": axes[0]}
    bound = st.integers(-7, 7)
    return [], {
        "transpose": lambda: {"perm": draw(st.none() | st.permutations(range(rank)))},
        "swap_axes": lambda: {"axis1": draw(axis), "axis2": draw(axis)},
        "flip": lambda: {"axes": draw(st.sampled_from([None, axes]))},
        "flatten": lambda: {"axis": draw(axis)},
        "squeeze": dict,
        "unsqueeze": lambda: {"axes": [draw(axis)]},
        "expand": lambda: {
            "shape": [2] * draw(st.integers(0, 2))
            + [draw(st.integers(0, 3)) if size == 1 else size for size in shape]
        },
        "slice": lambda: {
            "axes": axes,
            "starts": for_each_axis(bound),
            "ends": for_each_axis(bound),
            "steps": for_each_axis(st.sampled_from([1, 2, -1, -2])),
        },
    }[name]()


def has_one_axis(channels):
    """Whether the index along some axis tells each element's channel."""
    rows = (np.moveaxis(channels, axis, 0) for axis in range(channels.ndim))
    return any(all(len(np.unique(row)) <= 1 for row in entries) for entries in rows)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.quantized])
@settings(max_examples=60)
@given(q=quantized_tensors(), data=st.data())
def test_op_then_dequantize_equals_dequantize_then_op(name, q, data):
    tensors, attrs = draw_step(data.draw, name, q.values.shape)
    expected = run_op(name, real(q), *tensors, **attrs)
    try:
        moved = run_op(name, q, *tensors, **attrs)
    except Invalid as error:
        assert error.code == "invalid_quantization"
        if name == "gather":
            assert attrs["axis"] % q.values.ndim == q.axis and min(tensors[0].shape) > 1
        else:
            channels = np.indices(q.values.shape)[q.axis]
            assert not has_one_axis(run_op(name, channels, **attrs))
    else:
        assert_same(real(moved), expected)
        assert_same(run_op("dequantize", moved), expected)


def test_a_split_quantization_axis_is_refused():
    q = run_op("quantize", DATA, axis=0)
    with refused("no one axis could carry the scales"):
        run_op("reshape", q, shape=[2, 2, 30])
    with refused("no one axis could carry the scales"):
        run_op("gather", q, indices=[[0, 1], [2, 3]])
    with refused("out of range"):
        run_op("gather", q, np.array([4]))
