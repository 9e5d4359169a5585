"""Small programs that other systems get wrong, through every way of running one."""

import numpy as np
import pytest
from numpy import bool_, float16, float32, float64, inf, int32, int64, nan

from tests.robustness.answers import Refusal
from tests.robustness.endpoints import ENDPOINTS, ONNX_ENDPOINTS, node, run
from tests.support import make_model

LOWEST_INT32, LOWEST_INT64 = -(2**31), -(2**63)
FOUR, HEAD = float32([1, 2, 3, 4]), np.ones((1, 1, 2, 2), float32)


def one(op_type, *tensors, **attrs):
    inputs = {f"x{i}": np.asarray(tensor) for i, tensor in enumerate(tensors)}
    return [node(op_type, *inputs, **attrs)], inputs


def ones(output, shape):
    return node("Expand", "one", shape, output=output)


VALUES = {
    "gelu": (one("Gelu", float32([-2.27])), float32([-0.0263406])),
    "softplus": (one("Softplus", float32([100])), float32([100])),
    "elu": (one("Elu", float32([-1e-8])), float32([-1e-8])),
    "leaky_relu": (one("LeakyRelu", float32([-1, 1]), alpha=2.0), float32([-2, 1])),
    "round": (one("Round", float32([0.5, 1.5, 2.5])), float32([0, 2, 2])),
    "sign": (one("Sign", float32([nan])), float32([nan])),
    "pow": (one("Pow", float16([-1]), int32([2049])), float16([-1])),
    "div": (one("Div", int32([-7]), int32([2])), int32([-3])),
    "div overflow": (one("Div", int32([LOWEST_INT32]), int32([-1])), int32([LOWEST_INT32])),
    "mod overflow": (one("Mod", int64([LOWEST_INT64]), int64([-1])), int64([0])),
    "softmax": (one("Softmax", float32([[1000, 1000], [0, 0]])), np.full((2, 2), 0.5, float32)),
    "mean": (one("ReduceMean", np.full(1024, 100, float16), keepdims=1), float16([100])),
    "log": (one("Log", float32([-1, 0])), float32([nan, -inf])),
    "int64": (one("Identity", int64([9007199254740993])), int64([9007199254740993])),
    "float64": (one("Identity", float64([1e300])), float64([1e300])),
    "transpose": (one("Transpose", FOUR.reshape(2, 2)), float32([[1, 3], [2, 4]])),
    "slice": (one("Slice", int32([0, 1, 2]), [-1], [LOWEST_INT64], [0], [-1]), int32([2, 1, 0])),
    "scatter": (one("ScatterElements", int64([0, 0, 0]), [1], [2**40]), int64([0, 2**40, 0])),
    "masked row": (
        one("Attention", HEAD, HEAD, HEAD, bool_([[0, 0], [1, 0]])),
        float32([[[[0, 0], [1, 1]]]]),
    ),
}
REFUSALS = {
    **{f"gather {i}": (one("Gather", FOUR, [i]), 422, "range") for i in (4, -5, 2**30, 2**32)},
    "computed index": (
        (
            [node("Add", "i", "i", output="j"), node("Gather", "x", "j")],
            {"x": FOUR, "i": int64([2])},
        ),
        422,
        "range",
    ),
    "scatter": (one("ScatterND", FOUR, [[4]], FOUR[:1]), 422, "range"),
    "div": (one("Div", int32([1]), int32([0])), 422, "zero"),
    "mod": (one("Mod", int32([1]), int32([0])), 422, "zero"),
    "slice": (one("Slice", FOUR, [0], [2], [0], [0]), 422, "step"),
    "conv": (one("Conv", HEAD, HEAD, group=0), 422, "group"),
    "zeros": (one("ConstantOfShape", [2**20, 2**20]), 413, "max_run_bytes"),
    "broadcast": (
        (
            [ones("a", "column"), ones("b", "row"), node("Add", "a", "b")],
            {"one": FOUR[:1], "column": int64([10**6, 1]), "row": int64([1, 10**6])},
        ),
        413,
        "max_run_bytes",
    ),
    "rank": (one("Reshape", FOUR, [4] + [1] * 16), 413, "max_rank"),
    "axis": (one("Softmax", HEAD[0, 0], axis=3), 422, "axis"),
    "dtypes": (one("Add", FOUR, int32([1])), 422, "int32"),
    "misspelt op": (one("Sofmax", FOUR), 422, "did you mean 'softmax'"),
    "misspelt attribute": (one("Softmax", FOUR, axs=0), 422, "did you mean 'axis'"),
    "gap in a list of inputs": (
        ([node("Concat", "x", "", "x", axis=0)], {"x": FOUR}),
        422,
        "input",
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(service, name):
    program, expected = VALUES[name]
    for send in ENDPOINTS:
        actual = send(service, *program)
        assert not isinstance(actual, Refusal), (send, actual)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-4, err_msg=send.__name__, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, send.__name__, strict=True)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_their_cause_and_the_next_request_works(service, name):
    program, status, cause = REFUSALS[name]
    for send in ENDPOINTS:
        refusal = send(service, *program)
        assert isinstance(refusal, Refusal), send
        assert refusal.status == status, (send, refusal)
        assert cause in refusal.detail.lower(), (send, refusal)
        assert run(service, *one("Neg", FOUR)).tolist() == [-1, -2, -3, -4]


@pytest.mark.parametrize("send", ENDPOINTS)
def test_noise_is_fresh_for_each_request(service, send):
    draws = {send(service, *one("RandomNormalLike", FOUR)).tobytes() for _ in range(3)}
    assert len(draws) == 3


@pytest.mark.parametrize("send", ONNX_ENDPOINTS)
def test_a_cycle_is_refused(service, send):
    nodes = [node("Add", "x", "z"), node("Neg", "y", output="z")]
    assert "cycle" in send(service, nodes, {"x": FOUR}).detail


def test_an_opset_from_the_future_is_refused(service):
    model = make_model(*one("Neg", FOUR), ["y"], opset=999)
    with service.uploaded(model.SerializeToString()) as refusal:
        assert (refusal.status, "opset 999" in refusal.detail) == (422, True)
