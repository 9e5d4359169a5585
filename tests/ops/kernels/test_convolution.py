"""Convolution and pooling, beyond what random nodes show."""

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.gradients import with_gradients
from opmill_ops.kernels import convolving
from tests.ops.kernels.random_layers import MAKERS
from tests.support import (
    DEVICE,
    make_model,
    model_graph,
    pipeline_graph,
    run_batch,
    run_graph,
    run_onnxruntime,
    run_op,
    run_pipeline,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def ones(*shape):
    return np.ones(shape, np.float32)


def test_float64_has_its_full_precision():
    x, w = normal(2, 4, 9, 8), normal(4, 2, 3, 2)
    tx, tw = torch.tensor(x), torch.tensor(w)
    for actual, expected in [
        (run_op("conv", x, w, group=2, pads=1), F.conv2d(tx, tw, groups=2, padding=1)),
        (run_op("conv_transpose", x, w, strides=2), F.conv_transpose2d(tx, tw, stride=2)),
        (run_op("average_pool", x, kernel_shape=3), F.avg_pool2d(tx, 3, 1)),
        (run_op("lp_pool", x, kernel_shape=3, p=3), F.lp_pool2d(tx.abs(), 3, 3, 1)),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_convolving_in_pieces(seed, monkeypatch):
    monkeypatch.setattr(convolving, "PIECE_BYTES", 64)
    layer = MAKERS["conv"](seed)
    model, inputs = layer.model(), layer.inputs()
    actual = run_graph(model_graph(model), inputs, device="cpu")["y0"]
    np.testing.assert_allclose(actual, run_onnxruntime(model, inputs)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_mlx_convolution_has_the_gradients_of_ours(name, monkeypatch):
    for layer in map(MAKERS[name], range(30)):
        graphs = [
            with_gradients(model_graph(layer.model(squared=True)), "y0", ["x0", "x1"]) for _ in "ab"
        ]
        expected = run_graph(graphs[0], layer.inputs(), device="cpu")
        with monkeypatch.context() as patch:
            if DEVICE == "cpu":
                patch.setattr(convolving, "on_gpu", lambda: True)
            actual = run_graph(graphs[1], layer.inputs())
        for key, want in expected.items():
            np.testing.assert_allclose(actual[key], want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_grouped_weights_may_differ_within_a_batch(op, monkeypatch):
    monkeypatch.setattr(convolving, "on_gpu", lambda: True)
    requests = [{"w": normal(4, 2, 3, dtype=np.float32) + shift} for shift in range(3)]
    node = helper.make_node(op, ["x", "w"], ["y"], group=2)
    model = make_model([node], requests[0], ["y"], {"x": normal(1, 4, 6, dtype=np.float32)})
    for inputs, result in zip(requests, run_batch(model_graph(model), requests), strict=True):
        (expected,) = run_onnxruntime(model, inputs)
        np.testing.assert_allclose(result.outputs["y"], expected, atol=1e-5)


def test_saliency_through_a_residual_block_agrees_with_torch():
    inputs = {"x": normal(2, 3, 12, 12), "w": normal(4, 3, 3, 3), "v": normal(4, 4, 1, 1)}
    inputs = {name: array.astype(np.float32) for name, array in inputs.items()}
    inputs["s"] = np.float32([0.5, 1, 2, 3])
    window = {"kernel_shape": 3, "strides": 2, "pads": 1}
    steps = [
        {"op": "conv", "inputs": ["x", "w"], "attrs": window, "outputs": ["a"]},
        {"op": "batch_norm", "inputs": ["a", "s", "s", "s", "s"], "outputs": ["b"]},
        {"op": "max_pool", "inputs": ["b"], "attrs": window, "outputs": ["c"]},
        {"op": "conv", "inputs": ["c", "v"], "outputs": ["d"]},
        {"op": "mul", "inputs": ["c", "d"], "outputs": ["e"]},
        {"op": "global_average_pool", "inputs": ["e"], "outputs": ["y"]},
    ]
    graph = with_gradients(pipeline_graph(inputs, steps), "y", ["x"])
    x, w, v, s = (torch.tensor(array) for array in inputs.values())
    a = F.conv2d(x.requires_grad_(), w, stride=2, padding=1)
    c = F.max_pool2d(F.batch_norm(a, s, s, s, s), 3, 2, 1)
    (c * F.conv2d(c, v)).mean((2, 3)).sum().backward()
    np.testing.assert_allclose([*run_graph(graph, inputs).values()][-1], x.grad, 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("tensors", "attrs", "words"),
    [
        ([ones(1, 2, 4), ones(2, 2, 3)], {"group": 0}, "group"),
        ([ones(1, 2, 4), ones(2, 2, 3)], {"strides": 0}, "strides"),
        ([ones(1, 2, 4), ones(2, 2, 3)], {"pads": -1}, "pads"),
        ([ones(1, 2, 4), ones(2, 2, 3)], {"pads": [1, 1, 1]}, "needs 2 values"),
        ([ones(1, 2, 4), ones(2, 2, 3)], {"kernel_shape": 2}, "weight's"),
        ([ones(1, 2, 4), ones(2, 3, 3)], {}, "channels"),
        ([ones(1, 2, 4), ones(3, 1, 3)], {"group": 2}, "group"),
        ([ones(1, 2, 4), ones(2, 2, 5)], {}, "doesn't fit"),
        ([ones(1, 2, 4), ones(2, 2, 3), ones(1)], {}, "bias"),
        ([ones(2, 4), ones(2, 4)], {}, "batch axis"),
    ],
)
def test_conv_refuses(tensors, attrs, words):
    with pytest.raises(Invalid, match=words):
        run_op("conv", *tensors, **attrs)


def test_padding_counts_against_the_budget():
    wide = {"pads": 2**29, "strides": 2**29, "device": "cpu"}
    with pytest.raises(LimitExceeded):
        run_op("conv", ones(1, 1, 2, 2), ones(1, 1, 2, 2), **wide)
    with pytest.raises(LimitExceeded):
        run_op("max_pool", ones(1, 1, 2, 2), kernel_shape=2, **wide)


def test_a_stride_that_is_never_taken():
    x = np.float32([[[1, 2, 3]]])
    assert run_op("conv", x, ones(1, 1, 2), strides=2**31 - 1).item() == 3
    assert run_op("max_pool", x, kernel_shape=2, strides=2**31 - 1).item() == 2


def test_empty_batches_and_channels():
    assert run_op("conv", ones(0, 2, 5), ones(3, 2, 2)).shape == (0, 3, 4)
    assert run_op("conv_transpose", ones(0, 2, 5), ones(2, 3, 2), strides=2).shape == (0, 3, 10)
    assert run_op("conv", ones(1, 0, 2), ones(1, 0, 1), ones(1)).tolist() == [[[1, 1]]]


def test_causal_conv_continues_from_its_state():
    x, w = normal(2, 3, 7), normal(3, 1, 3)
    step = {"op": "causal_conv", "attrs": {"dilation": 2}}
    steps = [
        step | {"inputs": ["head", "w"], "outputs": ["a", "state"]},
        step | {"inputs": ["tail", "w", None, "state"], "outputs": ["b"]},
    ]
    parts = run_pipeline({"head": x[..., :2], "tail": x[..., 2:], "w": w}, steps, ["a", "b"])
    whole = run_op("conv", x, w, group=3, dilations=2, pads=[4, 0])
    np.testing.assert_allclose(np.concatenate([*parts.values()], -1), whole, atol=1e-13)


def test_max_pool_keeps_nan_and_never_points_at_padding():
    step = {"op": "max_pool", "inputs": ["x"], "outputs": ["y", "at"]}
    step["attrs"] = {"kernel_shape": 2, "pads": 1}
    results = run_pipeline({"x": np.int8([[[-128, -128, 5]]])}, [step], ["y", "at"])
    assert results["y"].tolist() == [[[-128, -128, 5, 5]]]
    assert results["at"].tolist() == [[[0, 0, 2, 2]]]
    results = run_pipeline({"x": np.float32([[[-np.inf, np.nan, 5]]])}, [step], ["y", "at"])
    np.testing.assert_array_equal(results["y"], [[[-np.inf, np.nan, np.nan, 5]]])
    assert results["at"].tolist() == [[[0, 1, 1, 2]]]


def test_long_averages_lose_nothing():
    x = np.full((1, 1, 2000, 2000), 0.1, np.float32)
    assert run_op("global_average_pool", x).item() == pytest.approx(0.1, 1e-5)
    assert run_op("average_pool", x, kernel_shape=2000).item() == pytest.approx(0.1, 1e-5)
    assert run_op("average_pool", np.full((1, 1, 9), 6e4, np.float16), kernel_shape=9) == 6e4


@pytest.mark.parametrize("index", [-1, 2, 2**40])
def test_max_unpool_refuses_an_index_out_of_range(index):
    with pytest.raises(Invalid, match="out of range"):
        run_op("max_unpool", ones(1, 1, 1), np.int64([[[index]]]), kernel_shape=2)
