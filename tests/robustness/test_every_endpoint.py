"""Small programs that other systems get wrong, through every way of running one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy import bool_, float16, float32, float64, inf, int32, int64, nan

from opmill_ops.dtypes import DTYPES
from tests.robustness import endpoints
from tests.robustness.answers import Refusal
from tests.robustness.endpoints import CALLS, V1_CALLS, everywhere, node, result_of
from tests.robustness.service import Service
from tests.service.engine.support import endless_loop
from tests.service.server import running_server
from tests.support import make_model

LOWEST_INT32, LOWEST_INT64 = -(2**31), -(2**63)
FOUR, HEAD = float32([1, 2, 3, 4]), np.ones((1, 1, 2, 2), float32)
BFLOAT16 = DTYPES["bfloat16"]
# Those that have a program's inputs sent with each request.
OPEN_FORMS = (endpoints.pipeline, endpoints.saved_pipeline, endpoints.onnx_model)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """On a GPU if there is one. A warm-up of the endless loop would take seconds."""
    with running_server(tmp_path_factory.mktemp("default"), warm_up=False) as server:
        yield (started := Service(server))
        assert started.metric("engine_restarts_total") == 0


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
    "float16 activation": (one("Gelu", float16([-2.5, 3])), float16([-0.0155242, 2.9959503])),
    "bfloat16 activation": (
        one("Mish", np.array([-2.5, 3], BFLOAT16)),
        np.array([-0.1968162, 2.986535], BFLOAT16),
    ),
    "mean of large values": (one("ReduceMean", float32([3e38] * 4), keepdims=1), float32([3e38])),
    "large norm": (one("ReduceL2", float32([3e30, 4e30]), keepdims=1), float32([5e30])),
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
PIPELINE_VALUES = {
    "gelu_backward": (one("gelu_backward", float32([1]), float32([1])), float32([1.083315])),
    "relu_backward": (one("relu_backward", float32([-1]), float32([inf])), float32([0])),
    "log_sigmoid": (one("log_sigmoid", float32([-90, 20])), float32([-90, -2.0611537e-9])),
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


def assert_equal(actual, expected, way, tolerance=1e-5):
    assert not isinstance(actual, Refusal), (way, actual)
    if expected.dtype == float32:
        np.testing.assert_allclose(actual, expected, tolerance, err_msg=way, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, way, strict=True)


@pytest.mark.parametrize("name", VALUES | PIPELINE_VALUES)
def test_values(service, name):
    program, expected = (VALUES | PIPELINE_VALUES)[name]
    forms = endpoints.FORMS if name in VALUES else endpoints.PIPELINE_FORMS
    for way, actual in everywhere(service, *program, forms):
        assert_equal(actual, expected, way)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_their_cause_and_the_next_request_works(service, name):
    program, status, cause = REFUSALS[name]
    for way, refusal in everywhere(service, *program):
        assert isinstance(refusal, Refusal), way
        assert refusal.status == status, (way, refusal)
        assert cause in refusal.detail.lower(), (way, refusal)
        assert service.run({"steps": ["neg"]}, {"x": FOUR})["output"].tolist() == [-1, -2, -3, -4]


def test_a_long_sum_loses_no_terms(service):
    nodes = [ones("tenths", "shape"), node("ReduceSum", "tenths", keepdims=1)]
    inputs = {"one": float32([0.1]), "shape": int64([10**7])}
    for way, actual in everywhere(service, nodes, inputs, OPEN_FORMS[::2]):
        assert_equal(actual, float32([1e6]), way)


def test_a_float32_product_is_computed_in_float32(service):
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), float32)
    for way, actual in everywhere(service, *one("MatMul", a, b), OPEN_FORMS):
        assert np.abs(actual - a.astype(float64) @ b).max() < 2e-4, way


def test_softmax_at_opset_11_is_over_all_trailing_axes(service):
    nodes, inputs = one("Softmax", np.zeros((1, 2, 2), float32))
    with service.uploaded(make_model(nodes, inputs, ["y"], opset=11).SerializeToString()) as model:
        for call in CALLS:
            actual = result_of(call(service, model, inputs))
            assert_equal(actual, np.full((1, 2, 2), 0.25, float32), call.__name__)


def test_noise_is_fresh_for_each_request(service):
    draws = [y.tobytes() for _, y in everywhere(service, *one("RandomNormalLike", FOUR))]
    assert len({*draws}) == len(draws) > 10


@pytest.mark.parametrize("form", OPEN_FORMS)
def test_noise_is_fresh_within_a_batch_and_the_same_with_a_seed(service, form):
    nodes, inputs = one("RandomNormalLike", FOUR)
    with form(service, nodes, inputs) as program:
        seeded = program | {"seed": 7}
        draws = {call(service, seeded, inputs)["y"].tobytes() for call in V1_CALLS * 2}
        assert len(draws) == 1
        assert len({each["y"].tobytes() for each in service.batch(program, [inputs] * 10)}) == 10


@pytest.mark.parametrize("form", OPEN_FORMS)
def test_a_gradient_ignores_the_branch_not_taken(service, form):
    nodes, inputs = one("Elu", float32([100]))
    with form(service, nodes, inputs) as program:
        asking = program | {"gradients": {"of": "y", "wrt": ["x0"]}}
        for call in (endpoints.run, endpoints.batch, endpoints.model_step):
            assert call(service, asking, inputs)["gradient of x0"].tolist() == [1]


@pytest.mark.parametrize("form", OPEN_FORMS)
def test_clients_at_once_never_sum_each_others_data(service, form):
    def client(value):
        own, inputs = Service(service.server), {"x0": float32([[value]])}
        calls = CALLS if "model" in program else V1_CALLS
        return {call(own, program, inputs)["y"].item() for call in calls * 3}

    with form(service, *one("ReduceSum", float32([[0]]))) as program, ThreadPoolExecutor(4) as pool:
        assert [*pool.map(client, [1, 2, 3, 4])] == [{1}, {2}, {3}, {4}]


def test_an_endless_loop_ends_with_its_timeout(service):
    with service.uploaded(endless_loop()) as model:
        for call in V1_CALLS:
            assert call(service, model | {"timeout_ms": 30}, {"x": FOUR}).status == 504
            assert service.run({"steps": ["abs"]}, {"x": FOUR})["output"].tolist() == [1, 2, 3, 4]


def test_a_cycle_is_refused(service):
    nodes = [node("Add", "x", "z"), node("Neg", "y", output="z")]
    for _, refusal in everywhere(service, nodes, {"x": FOUR}, endpoints.ONNX_FORMS):
        assert "cycle" in refusal.detail


def test_an_opset_from_the_future_is_refused(service):
    model = make_model(*one("Neg", FOUR), ["y"], opset=999)
    with service.uploaded(model.SerializeToString()) as refusal:
        assert (refusal.status, "opset 999" in refusal.detail) == (422, True)
