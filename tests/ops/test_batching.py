import numpy as np
import pytest

from opmill_ops.batching import batch_size
from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.limits import Limits
from opmill_ops.runner import Job, Runner
from tests.support import DEVICE, LIMITS, pipeline_graph, run_batch, run_graph


def test_a_batch_never_waits_for_more():
    assert [batch_size(waiting) for waiting in (1, 5, 31, 32, 1000)] == [1, 4, 24, 32, 64]


def test_a_sum_over_all_axes_keeps_clients_apart():
    requests = [{"x": np.float32([[value]])} for value in (1, 2)]
    results = run_batch(pipeline_graph(["x"], ["sum"]), requests)
    assert [(r.outputs["output"], r.batch_size) for r in results] == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    "steps",
    [
        [{"op": "softmax", "attrs": {"axis": 0}}],
        [{"op": "flip", "attrs": {"axes": [0]}}, "transpose"],
        [{"op": "matmul", "inputs": ["x", "x"]}],
        [{"op": "mean", "attrs": {"axes": [0]}}, {"op": "matmul", "inputs": ["_", "x"]}],
        [{"op": "ones", "attrs": {"shape": [3, 3]}}, {"op": "matmul", "inputs": ["x", "_"]}],
        [{"op": "ones", "attrs": {"shape": [3]}}],
        ["shape", {"op": "reshape", "inputs": ["x", "_"]}],
    ],
)
def test_a_batch_gives_each_request_its_own_answer(steps):
    graph = pipeline_graph(["x"], steps)
    requests = [{"x": x} for x in np.random.default_rng(0).standard_normal((3, 3, 3), np.float32)]
    for inputs, result in zip(requests, run_batch(graph, requests), strict=True):
        alone = run_graph(graph, inputs)["output"]
        assert result.batch_size == 3
        np.testing.assert_allclose(result.outputs["output"], alone, atol=1e-6, strict=True)


def test_a_fault_fails_its_request_alone():
    graph = pipeline_graph(["x", "i"], [{"op": "gather", "inputs": ["x", "i"]}])
    requests = [{"x": np.arange(4.0, dtype=np.float32), "i": np.array(i)} for i in (1, 4, -1, -5)]
    first, second, third, fourth = run_batch(graph, requests)
    assert (first.outputs["output"], third.outputs["output"], first.batch_size) == (1, 3, 4)
    assert isinstance(second, Invalid) and isinstance(fourth, Invalid)


def test_shapes_that_depend_on_data_run_side_by_side():
    requests = [{"x": np.float32(x)} for x in ([1, 0, 0], [1, 0, 1])]
    results = run_batch(pipeline_graph(["x"], ["abs", "NonZero"]), requests)
    assert [result.outputs["output"].tolist() for result in results] == [[[0]], [[0, 2]]]


def test_one_launch_takes_different_graphs_and_keeps_their_order():
    graphs = [pipeline_graph(["x"], [step]) for step in ("neg", "abs")]
    jobs = [Job(graphs[i % 2], {"x": np.float32([-i])}, DEVICE) for i in range(11)]
    jobs[4] = Job(graphs[0], {"y": np.float32([0])}, DEVICE)
    results = Runner(LIMITS).launch(jobs).finish()
    assert isinstance(results.pop(4), Invalid)
    assert [r.outputs["output"].item() for r in results] == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]


def test_the_outputs_of_a_launch_share_the_budget():
    runner, graph = Runner(Limits(max_run_bytes=10_000)), pipeline_graph(["x"], ["neg"])
    jobs = [Job(graph, {"x": np.ones(1000, np.float32)}, DEVICE) for _ in range(3)]
    *fitting, last = runner.launch(jobs).finish()
    assert [result.outputs["output"].sum() for result in fitting] == [-1000, -1000]
    assert isinstance(last, LimitExceeded)
    assert runner.room_for(jobs[0]) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (5, 7), (300, 11)])
def test_every_dtype_crosses_unchanged_and_results_outlive_later_runs(dtype, shape):
    graph, rng = pipeline_graph(["x"], ["transpose"]), np.random.default_rng(0)
    requests = [{"x": np.asarray(rng.integers(0, 2, shape) + 0.0).astype(dtype)} for _ in range(4)]
    if dtype == "float8_e8m0fnu":
        requests = [{"x": np.asarray(2.0 ** rng.integers(0, 4, shape), dtype)} for _ in range(4)]
    outputs = [result.outputs["output"] for result in run_batch(graph, requests[:2])]
    outputs += [run_graph(graph, inputs)["output"] for inputs in requests[2:]]
    for inputs, output in zip(requests, outputs, strict=True):
        assert output.flags.c_contiguous and output.dtype == dtype
        assert output.tobytes() == inputs["x"].T.tobytes()
