"""Normalization and losses, at extreme values and in forms that ONNX Runtime lacks."""

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import Invalid
from tests.support import make_model, model_graph, run_batch, run_model, run_op

X = np.random.default_rng(0).standard_normal((2, 4, 3, 5))
SCALE, BIAS = np.arange(1.0, 5), np.arange(4.0)


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def run_node(op_type, inputs, outputs, opset, **attrs):
    node = helper.make_node(op_type, [*inputs], outputs, **attrs)
    return run_model(make_model([node], inputs, outputs, opset=opset), inputs)


def test_float64_has_its_full_precision():
    by_group = standardized(X.reshape(2, 2, -1), 2).reshape(X.shape)
    for actual, expected in [
        (run_op("layer_norm", X, axis=2), standardized(X, (2, 3))),
        (run_op("rms_norm", X), X / np.sqrt((X**2).mean(-1, keepdims=True) + 1e-5)),
        (run_op("normalize", X), X / np.linalg.norm(X, axis=-1, keepdims=True)),
        (
            run_op("group_norm", X, SCALE, BIAS, num_groups=2).T,
            by_group.T * SCALE[:, None] + BIAS[:, None],
        ),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize(
    ("name", "parameters", "attrs"),
    [
        ("instance_norm", [SCALE, BIAS], {}),
        ("group_norm", [SCALE, BIAS], {"num_groups": 2}),
        ("batch_norm", [SCALE, BIAS, BIAS, SCALE], {}),
        ("batch_norm", [SCALE, BIAS, BIAS, SCALE], {"training_mode": True}),
    ],
)
def test_channels_last_is_the_same(name, parameters, attrs):
    last = run_op(name, np.moveaxis(X, 1, -1), *parameters, channels_last=True, **attrs)
    first = run_op(name, X, *parameters, **attrs)
    np.testing.assert_allclose(np.moveaxis(last, -1, 1), first, atol=1e-13)


def test_a_large_mean_or_large_halves_do_no_harm():
    x = np.float32([[1e4 - 1, 1e4 + 1] * 8])
    np.testing.assert_allclose(run_op("layer_norm", x), x - 1e4, 1e-4)
    halves = np.float16([[-6e4, 6e4] * 8])
    for name in ("layer_norm", "rms_norm"):
        np.testing.assert_array_equal(run_op(name, halves), np.sign(halves), strict=True)


def test_normalize_at_any_scale():
    x = np.float32([[0, 0], [3e30, -4e30], [3e-30, 4e-30]])
    np.testing.assert_allclose(run_op("normalize", x), [[0, 0], [0.6, -0.8], [0.6, 0.8]], 1e-6)


def test_statistics_of_halves_are_float32():
    inputs = {"x": np.float16([[1, 2, 2]]), "scale": np.float16([1, 1, 1])}
    y, mean, _ = run_node("LayerNormalization", inputs, ["y", "mean", "inverse"], 17)
    assert (y.dtype, mean.dtype) == (np.float16, np.float32)
    assert mean.item() == pytest.approx(5 / 3, 1e-6)


def test_group_norm_at_opset_18_scales_each_group():
    (y,) = run_node(
        "GroupNormalization", {"x": X, "s": SCALE[:2], "b": BIAS[:2]}, ["y"], 18, num_groups=2
    )
    expected = standardized(X.reshape(2, 2, -1), 2) * SCALE[:2, None] + BIAS[:2, None]
    np.testing.assert_allclose(y, expected.reshape(X.shape), atol=1e-9)


@pytest.mark.parametrize("opset", [6, 7, 9])
def test_old_batch_norm_trains_when_asked_for_statistics(opset):
    inputs = {"x": X, "scale": SCALE, "bias": BIAS, "mean": BIAS, "variance": SCALE}
    y, mean, _, batch_mean, _ = run_node("BatchNormalization", inputs, [*"yabcd"], opset)
    expected = standardized(X, (0, 2, 3)).T * SCALE[:, None] + BIAS[:, None]
    np.testing.assert_allclose(y.T, expected, atol=1e-9)
    np.testing.assert_allclose(batch_mean, X.mean((0, 2, 3)))
    np.testing.assert_allclose(mean, 0.9 * BIAS + 0.1 * batch_mean, 1e-6)


def test_a_scale_that_would_widen_the_result_is_refused():
    with pytest.raises(Invalid, match="broadcast"):
        run_op("layer_norm", np.ones((1, 3)), np.ones((2, 3)))
    with pytest.raises(Invalid, match="one a channel"):
        run_op("instance_norm", X, SCALE[:2], BIAS[:2])


def test_a_target_out_of_range_fails_its_own_request():
    scores = np.float32([[0, 0], [0, -np.inf]])
    requests = [{"x": scores, "t": np.int64(t)} for t in ([0, -100], [0, 2], [-1, 0], [1, 0])]
    node = helper.make_node("SoftmaxCrossEntropyLoss", ["x", "t"], ["y"], ignore_index=-100)
    results = run_batch(model_graph(make_model([node], requests[0], ["y"])), requests)
    assert [isinstance(result, Invalid) for result in results] == [False, True, True, False]
    assert results[0].outputs["y"] == pytest.approx(np.log(2))
    assert results[3].outputs["y"] == pytest.approx(np.log(2) / 2)
