import gc
import time
import weakref

import numpy as np
import pytest
from onnx import helper

from opmill_ops.backend import mx
from opmill_ops.errors import DeadlineExceeded, Invalid, LimitExceeded
from opmill_ops.interpreter import MAX_PLAN_NODES
from opmill_ops.limits import Limits
from opmill_ops.runner import Job, Runner
from tests.support import DEVICE, LIMITS, make_model, model_graph, pipeline_graph, run_op

node = helper.make_node
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(runner, graph, device=DEVICE, **inputs):
    return runner.run(Job(graph, inputs, device))


def test_what_repeats_is_compiled_once():
    runner, graph = Runner(LIMITS), pipeline_graph(["x"], ["neg", "abs"])
    results = [run(runner, graph, x=X + i) for i in range(4)]
    assert [result.compile_ms > 0 for result in results] == [False, True, False, False]
    assert (runner.stats.size, runner.stats.hits) == (1, 2)
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result.outputs["output"], X + i)


def test_a_plan_calls_no_kernel(monkeypatch):
    runner, graph = Runner(LIMITS, compile_at_once=True), pipeline_graph(["x"], ["neg"])
    run(runner, graph, x=X)
    monkeypatch.setattr(graph.nodes[0].op, "kernel", None)
    np.testing.assert_array_equal(run(runner, graph, x=X).outputs["output"], -X)


@pytest.mark.parametrize("number", [1 / 3, 0.1, 1e-30, 16777215.0])
def test_constants_keep_every_bit_in_a_plan(number):
    number = np.nextafter(np.float32(number), np.float32(1))
    ones = {"x": np.ones(5, np.float32)}
    nodes = [node("Abs", ["x"], ["a"]), node("Mul", ["a", "k"], ["y"])]
    graph = model_graph(make_model(nodes, ones, ["y"], {"k": number}))
    assert (run(Runner(LIMITS, compile_at_once=True), graph, **ones).outputs["y"] == number).all()


def test_shape_arithmetic_is_settled_in_one_plan_for_each_shape():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "swap"], ["swapped"]),
        node("Reshape", ["x", "swapped"], ["y"]),
    ]
    graph = model_graph(make_model(nodes, {"x": X}, ["y"], {"swap": [1, 0]}))
    runner = Runner(LIMITS, compile_at_once=True)
    assert run(runner, graph, x=X).outputs["y"].shape == (3, 2)
    assert run(runner, graph, x=X[:1]).outputs["y"].shape == (3, 1)
    assert runner.stats.size == 2


def test_a_shape_that_depends_on_data_is_never_frozen():
    steps = [
        {"op": "sum", "inputs": ["sizes"], "attrs": {"axes": [0]}, "outputs": ["shape"]},
        {"op": "reshape", "inputs": ["x", "shape"]},
        "neg",
    ]
    runner, graph = Runner(LIMITS), pipeline_graph(["x", "sizes"], steps)
    for rows in [1, 2, 3, 6] * 3:
        sizes = np.array([[rows, 0], [0, 6 // rows]])
        result = run(runner, graph, x=X, sizes=sizes)
        np.testing.assert_array_equal(result.outputs["output"], -X.reshape(rows, -1))
    assert runner.stats.hits


def test_the_cache_is_bounded_and_memory_levels_off():
    runner = Runner(Limits(max_plans=8), compile_at_once=True)
    graph = pipeline_graph(["x"], [{"op": "add", "inputs": ["x", 1]}])

    def memory_after(lengths):
        for length in lengths:
            run(runner, graph, "cpu", x=np.ones(length, np.float32))
        gc.collect()
        return mx.get_active_memory()

    before = memory_after(range(1, 100))
    assert memory_after(range(100, 5001)) <= before + 1024
    assert runner.stats.size == 8


def test_forgetting_a_graph_and_its_callers_frees_it():
    runner = Runner(LIMITS)
    inner = model_graph(make_model([node("Neg", ["x"], ["y"])], {"x": X}, ["y"]))
    models = {"m": inner}
    step = {"op": "model", "attrs": {"name": "m"}}
    outer = pipeline_graph(["x"], [step], models=lambda name, version: models[name])
    for graph in (inner, inner, outer, outer):
        run(runner, graph, x=X)
    runner.forget(inner)
    assert runner.stats.size == 1
    runner.forget(outer)
    alive = weakref.ref(inner)
    del inner, outer, graph, models["m"]
    assert alive() is None
    assert runner.stats.size == 0


def test_a_long_chain_is_cut_into_plans():
    count = 2 * MAX_PLAN_NODES + 1
    runner, graph = Runner(LIMITS, compile_at_once=True), pipeline_graph(["x"], ["neg"] * count)
    np.testing.assert_array_equal(run(runner, graph, "cpu", x=X).outputs["output"], -X)
    assert runner.stats.size == 3


@pytest.mark.parametrize("shape", [[2**20, 2**20], [2**30, 2**30, 16], [2**30, 2**30, 0]])
def test_too_large_a_result_is_refused_before_it_is_allocated(shape):
    with pytest.raises(LimitExceeded, match="max_run_bytes"):
        run_op("zeros", shape=shape, device="cpu")


def test_too_large_a_broadcast_is_refused():
    column = np.ones((10**6, 1), np.float32)
    with pytest.raises(LimitExceeded, match="max_run_bytes") as caught:
        run_op("add", column, column.T, device="cpu")
    assert caught.value.fields["step"] == 0


def test_the_budget_counts_what_is_alive_at_once():
    runner, x = Runner(Limits(max_run_bytes=10_000)), np.ones(1000, np.float32)
    assert run(runner, pipeline_graph(["x"], ["neg"] * 20), x=x).outputs["output"].sum() == 1000
    kept = [{"op": "neg", "outputs": [name]} for name in "abc"]
    with pytest.raises(LimitExceeded):
        run(runner, pipeline_graph(["x"], kept, list("abc")), x=x)


def test_a_guard_fires_in_a_compiled_plan_and_the_next_run_works():
    steps = [{"op": "add", "inputs": ["i", 1]}, {"op": "gather", "inputs": ["x", "_"]}]
    runner, graph = Runner(LIMITS, compile_at_once=True), pipeline_graph(["x", "i"], steps)
    for index in (1, -4, 2**30, 2**32 - 1):
        with pytest.raises(Invalid, match="out of range") as caught:
            run(runner, graph, x=X, i=np.array([index]))
        assert caught.value.fields["step"] == 1
        result = run(runner, graph, x=X, i=np.array([0]))
        np.testing.assert_array_equal(result.outputs["output"], X[1:])


def test_late_and_cancelled_jobs_do_not_run():
    graph = pipeline_graph(["x"], ["neg"])
    late = Job(graph, {"x": X}, DEVICE, deadline=time.monotonic() - 1)
    for job in (late, Job(graph, {"x": X}, DEVICE, cancelled=True)):
        with pytest.raises(DeadlineExceeded):
            Runner(LIMITS).run(job)


def test_float32_products_are_not_tf32():
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    assert np.abs(run_op("matmul", a, b) - a.astype(float) @ b.astype(float)).max() < 2e-4
