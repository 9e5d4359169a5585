import numpy as np
import pytest

from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.jobs import Job
from opmill_ops.stepping import profile, run_steps
from tests.support import DEVICE, LIMITS, pipeline_graph, run_graph, run_op, run_pipeline

X = np.float32([[1, -2]])


def test_steps_chain_and_name_their_results():
    steps = [
        {"op": "matmul", "inputs": ["x", "w"]},
        {"op": "leaky_relu", "attrs": {"alpha": 0.1}, "outputs": ["hidden"]},
        {"op": "mul", "inputs": ["_", 2]},
        "softmax",
    ]
    outputs = run_pipeline({"x": X, "w": np.eye(2, dtype=np.float32)}, steps, ["hidden", "output"])
    np.testing.assert_allclose(outputs["hidden"], [[1, -0.2]], rtol=1e-6)
    np.testing.assert_allclose(outputs["output"], [[0.9168273, 0.0831727]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float16", "bfloat16", "float64"])
def test_a_number_takes_the_dtype_beside_it(dtype):
    result = run_op("sub", 5, np.array([1, 2], dtype))
    assert (result.dtype, result.tolist()) == (dtype, [4, 3])


def test_a_number_keeps_its_precision():
    assert run_op("add", np.int64([0]), 9007199254740993).item() == 9007199254740993
    assert run_op("mul", np.float64([1]), 1e300).item() == 1e300


@pytest.mark.parametrize(
    ("dtype", "number"), [("uint8", 300), ("int32", 1.5), ("float32", 1e39), ("float16", -1e9)]
)
def test_a_number_that_does_not_fit_is_refused(dtype, number):
    with pytest.raises(Invalid, match=f"fit {dtype}"):
        run_op("add", np.ones(1, dtype), number)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("sofmax", "Did you mean 'softmax'"),
        ({"op": "leaky_relu", "attrs": {"alpah": 1}}, "Did you mean 'alpha'"),
        ({"op": "leaky_relu", "attrs": {"alpha": "much"}}, "Attribute 'alpha'"),
        ({"op": "relu", "inputs": ["xx"]}, "Did you mean 'x'"),
        ({"op": "relu", "outputs": ["x"]}, "taken"),
        ({"op": "relu", "outputs": ["a", "b"]}, "1 result"),
        ({"op": "relu", "inputs": ["x", "x"]}, "but got 2"),
        ("add", "but got 1"),
        ("reshape", "needs the attribute 'shape'"),
        ({"op": "softmax", "attrs": {"axis": 3}}, "[Aa]xis"),
        ({"op": "model", "attrs": {"name": "m", "body": 1}}, "must be a graph"),
    ],
)
def test_a_mistake_names_its_step_and_cause(step, message):
    with pytest.raises(Invalid, match=message) as caught:
        run_pipeline({"x": X}, ["neg", step])
    assert caught.value.fields["step"] == 1


def test_dtypes_are_never_mixed_silently():
    with pytest.raises(Invalid, match="float32 and int32"):
        run_op("add", X, np.int32([1]))


def test_a_name_like_our_own_is_free_to_use():
    steps = ["neg", {"op": "add", "inputs": ["_", "step_0"]}]
    assert not run_pipeline({"step_0": X}, steps)["output"].any()


def test_a_step_calls_a_model_by_position_or_by_name():
    inner = pipeline_graph(["a", "b"], [{"op": "sub", "inputs": ["a", "b"]}])
    call, inputs = {"op": "model", "attrs": {"name": "m"}}, {"b": X, "a": 3 * X}
    for step, expected in ((call, 2 * X), (call | {"inputs": ["b", "a"]}, -2 * X)):
        graph = pipeline_graph(inputs, [step], models=lambda name, version: inner)
        np.testing.assert_array_equal(run_graph(graph, inputs)["output"], expected)


def test_models_that_call_models_count_all_their_nodes():
    graphs = [pipeline_graph(["x"], ["neg"])]
    steps = [{"op": "model", "attrs": {"name": "m"}}] * 10
    with pytest.raises(LimitExceeded, match="max_nodes"):
        for _ in range(9):
            graphs.append(pipeline_graph(["x"], steps, models=lambda name, version: graphs[-1]))


def test_steps_come_one_at_a_time_until_one_fails():
    graph = pipeline_graph(["x"], ["neg", {"op": "gather", "inputs": ["_", 7]}])
    steps = run_steps(Job(graph, {"x": X}, DEVICE), LIMITS)
    assert [value.tolist() for value in next(steps).read().values()] == [[[-1, 2]]]
    with pytest.raises(Invalid, match="out of range"):
        next(steps)


def test_a_profile_has_each_step_and_says_where_it_ran():
    graph = pipeline_graph(["x"], ["neg", {"op": "cast", "attrs": {"to": "float64"}}])
    result, report = profile(Job(graph, {"x": X}, DEVICE), LIMITS)
    assert result.outputs["output"].tolist() == [[-1, 2]]
    assert [(row["op"], row["device"]) for row in report["steps"]] == [
        ("neg", DEVICE),
        ("cast", "cpu"),
    ]
    assert report["steps"][1]["outputs"] == {"output": {"dtype": "float64", "shape": [1, 2]}}
    assert report["fused"] is False
