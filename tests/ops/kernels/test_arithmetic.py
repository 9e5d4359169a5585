"""Ops on several tensors that broadcast: arithmetic, comparisons, logic and bits."""

import itertools

import numpy as np
import pytest
from onnx import helper

from opmill_ops.dtypes import DTYPES, FLOATS, INTEGERS
from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.registry import OPS
from tests.support import make_model, pipeline_graph, run_batch, run_graph, run_model, run_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROUNDED = [
    ("add", {}, np.add),
    ("sub", {}, np.subtract),
    ("mul", {}, np.multiply),
    ("div", {}, np.divide),
    ("pow", {}, np.power),
    ("mod", {}, np.mod),
    ("mod", {"fmod": True}, np.fmod),
    ("maximum", {}, np.maximum),
    ("minimum", {}, np.minimum),
    ("add_n", {}, np.add),
    ("mean_n", {}, lambda a, b: (a + b) / 2),
]
EXACT = ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_edges(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.max - 1, info.max]
    return sorted({value for value in values if value >= info.min})


def wrapped(table, dtype):
    return np.array([[value % 2**64 for value in row] for row in table], np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "attrs", "reference"), ROUNDED)
def test_floats(name, attrs, reference, dtype):
    sizes = [0, 1e-3, 0.3, 1, 2, 7.5, 6e4, np.inf, np.nan]
    b = np.concatenate([sizes, np.negative(sizes)]).astype(DTYPES[dtype])
    actual = run_op(name, b[:, None], b, **attrs)
    assert actual.dtype == b.dtype
    wide = b.astype(np.float64)
    expected = reference(wide[:, None], wide).astype(b.dtype).astype(np.float64)
    rtol = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-6, "float64": 1e-15}[dtype]
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, 1e-37)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("name", "attrs", "reference"),
    [
        ("add", {}, int.__add__),
        ("sub", {}, int.__sub__),
        ("mul", {}, int.__mul__),
        ("div", {}, truncated),
        ("mod", {}, int.__mod__),
        ("mod", {"fmod": True}, lambda a, b: a - b * truncated(a, b)),
        ("maximum", {}, max),
        ("bitwise_and", {}, int.__and__),
        ("bitwise_or", {}, int.__or__),
        ("bitwise_xor", {}, int.__xor__),
    ],
)
def test_integers_are_exact_and_wrap(name, attrs, reference, dtype):
    left = integer_edges(dtype)
    right = [value for value in left if value]
    actual = run_op(name, np.array(left, dtype)[:, None], np.array(right, dtype), **attrs)
    expected = wrapped([[reference(a, b) for b in right] for a in left], dtype)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_of_any_count(dtype):
    values, bits = integer_edges(dtype), np.iinfo(dtype).bits
    counts = [*values, bits - 1, bits]
    tensors = np.array(values, dtype)[:, None], np.array(counts, dtype)
    for direction, shift in (("LEFT", int.__lshift__), ("RIGHT", int.__rshift__)):
        expected = [[shift(a, n if 0 <= n < bits else bits) for n in counts] for a in values]
        actual = run_op("bit_shift", *tensors, direction=direction)
        np.testing.assert_array_equal(actual, wrapped(expected, dtype), strict=True)


@pytest.mark.parametrize("name", EXACT)
def test_comparisons(name):
    for b in np.float32([-np.inf, -0.0, 0, 1, np.nan]), np.array([2**53, 2**53 + 1]):
        expected = getattr(np, name)(b[:, None], b)
        np.testing.assert_array_equal(run_op(name, b[:, None], b), expected, strict=True)


@pytest.mark.parametrize(
    ("x", "exponent", "expected"),
    [
        (np.float16([-1]), np.int32([2049]), [-1]),
        (np.float32([-1, -1, 1]), np.array([2**40 + 1, 2**40, 2**40 + 1]), [-1, 1, 1]),
        (np.float32([-3, 0.5]), 2, [9, 0.25]),
        (np.float32([-3, 0.5]), 3, [-27, 0.125]),
        (np.float32([4]), np.float64([0.5]), [2]),
        (np.int32([1, -1, -1, 2]), np.int32([-3, -3, -2, -1]), [1, -1, 1, 0]),
        (np.array([3, -3]), np.uint8([39]), [3**39, -(3**39)]),
        (np.array([10**14, 2]), 0.5, [10**7, 1]),
    ],
)
def test_pow_keeps_the_dtype_of_its_base(x, exponent, expected):
    actual = run_op("pow", x, exponent)
    np.testing.assert_array_equal(actual, np.array(expected, x.dtype), strict=True)


def test_clip_takes_either_bound_either_way():
    x = np.float32([-np.inf, 0.5, np.inf, np.nan])
    np.testing.assert_array_equal(run_op("clip", x), x)
    np.testing.assert_array_equal(run_op("clip", x, min=0), [0, 0.5, np.inf, np.nan])
    np.testing.assert_array_equal(run_op("clip", x, None, 1), [-np.inf, 0.5, 1, np.nan])
    np.testing.assert_array_equal(run_op("clip", x, np.float32([2]), max=1), [1, 1, 1, np.nan])
    assert run_op("clip", np.array([2**62]), max=2**53 + 1).tolist() == [2**53 + 1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["div", "mod"])
def test_integer_division_by_zero_is_refused(name, compiled):
    with pytest.raises(Invalid, match="divided by zero"):
        run_op(name, np.int32([1, 2]), np.int32([1, 0]), compiled=compiled)


def test_refusals():
    with pytest.raises(Invalid, match="negative power"):
        run_op("pow", np.int32([0]), -1)
    with pytest.raises(Invalid, match="float32 and int32"):
        run_op("add", np.float32([1]), np.int32([1]))
    with pytest.raises(Invalid, match="broadcast"):
        run_op("add", np.float32([1, 2]), np.float32([1, 2, 3]))
    with pytest.raises(LimitExceeded):
        run_op("add", np.zeros((10**6, 1), np.float32), np.zeros((1, 10**6), np.float32))
    with pytest.raises(Invalid, match="input 1, which is left empty"):
        run_op("maximum", np.float32([1]), None, 2)


def test_a_zero_divisor_fails_only_its_own_request():
    graph = pipeline_graph(["b"], [{"op": "div", "inputs": [-7, "b"]}])
    good, bad = run_batch(graph, [{"b": np.int32([2])}, {"b": np.int32([0])}])
    assert (good.outputs["output"].tolist(), good.batch_size) == ([-3], 2)
    assert bad.code == "division_by_zero"


BINARY = [
    op
    for op in OPS.values()
    if op.family in ("arithmetic", "logic", "gated", "backward") and len(op.tensors) > 1
]


@pytest.mark.parametrize("op", BINARY, ids=str)
def test_a_batch_with_a_shared_operand_equals_single_runs(op):
    rng = np.random.default_rng(0)
    names = [param.name for param in op.tensors]
    attrs = {"direction": "RIGHT"} if op.name == "bit_shift" else {}

    def draw(param, preferred):
        dtype = preferred if preferred in param.dtypes else param.dtypes[0]
        values = rng.integers(1, 6, (3, 3))
        return values > 2 if dtype == "bool" else values.astype(dtype)

    for own, dtype in itertools.product(op.tensors, ["int32", "float32"]):
        shared = {param.name: draw(param, dtype) for param in op.tensors if param is not own}
        steps = [{"op": op.name, "inputs": names, "attrs": attrs}]
        graph = pipeline_graph([own.name], steps, constants=shared)
        requests = [{own.name: draw(own, dtype)} for _ in range(3)]
        for request, result in zip(requests, run_batch(graph, requests, "cpu"), strict=True):
            assert result.batch_size == 3
            expected = run_graph(graph, request, device="cpu")["output"]
            np.testing.assert_allclose(result.outputs["output"], expected, 1e-3, 1e-6)


@pytest.mark.parametrize(
    ("op_type", "reference"),
    [("Add", np.add), ("Div", np.divide), ("Pow", np.power), ("Less", np.less)],
)
def test_opset_6_lines_inputs_up_at_an_axis(op_type, reference):
    a = np.arange(1, 19, dtype=np.float32).reshape(2, 3, 3)
    inputs = {"a": a, "b": np.float32([1, 2, 3])}
    for attrs, shape in (({"axis": 1}, (3, 1)), ({}, (3,))):
        node = helper.make_node(op_type, ["a", "b"], ["y"], broadcast=1, **attrs)
        (actual,) = run_model(make_model([node], inputs, ["y"], opset=6), inputs)
        np.testing.assert_allclose(actual, reference(a, inputs["b"].reshape(shape)), 1e-6)


def test_opset_6_prelu_has_a_slope_for_each_channel():
    inputs = {"x": -np.ones((1, 2, 2), np.float32), "slope": np.float32([1, 2])}
    model = make_model([helper.make_node("PRelu", list(inputs), ["y"])], inputs, ["y"], opset=6)
    assert run_model(model, inputs)[0].tolist() == [[[-1, -1], [-2, -2]]]
