import threading
from concurrent.futures import Future

import numpy as np
import pytest

from opmill.engine.kernel_builder import KernelBuilder
from opmill_ops import fusion, plan
from opmill_ops.backend import mx
from opmill_ops.gradients import with_gradients
from opmill_ops.outline import Outline
from opmill_ops.plans import RUNS_BEFORE_FUSING
from opmill_ops.runner import Job, Runner
from tests.support import DEVICE, LIMITS, pipeline_graph

TABLE = np.arange(100_000, dtype=np.float32).reshape(-1, 10)
LOOKUP = [{"op": "gather", "inputs": ["table", "ids"]}, "neg", "abs"]


@pytest.fixture
def fusions(monkeypatch):
    """Whether each plan was compiled to be fused. Without a GPU, the CPU stands in for one."""
    asked = []
    if DEVICE == "cpu":
        monkeypatch.setattr(mx, "gpu", mx.cpu)

    def fusing(fused):
        asked.append(fused)
        return fusion.fusing(fused and DEVICE == "gpu")

    monkeypatch.setattr(plan, "fusing", fusing)
    return asked


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = KernelBuilder(LIMITS, DEVICE, tmp_path_factory.mktemp("scratch"))
    threading.Thread(target=builder.serve, daemon=True).start()
    return builder


def test_a_plan_runs_unfused_until_its_kernels_are_built(fusions):
    outlines, built = [], Future()
    runner = Runner(LIMITS, builder=lambda outline: outlines.append(outline) or built)
    graph = pipeline_graph(["ids"], LOOKUP, constants={"table": TABLE})

    def run(times):
        for row in range(times):
            result = runner.run(Job(graph, {"ids": np.array([row, -1])}, "gpu"))
            np.testing.assert_array_equal(result.outputs["output"], TABLE[[row, -1]])

    run(RUNS_BEFORE_FUSING + 5)
    assert fusions == [False]
    (outline,) = outlines
    assert len(outline.graph) < TABLE.nbytes / 10
    built.set_result(None)
    run(3)
    assert fusions == [False, True]


def test_another_process_rehearses_plans_batches_and_gradients(fusions, builder):
    promises = []

    def build(outline):
        promises.append(builder(outline))
        return promises[-1]

    runner = Runner(LIMITS, compile_at_once=True, builder=build)
    lookup = pipeline_graph(["ids"], LOOKUP, constants={"table": TABLE})
    slope = with_gradients(pipeline_graph(["x"], ["abs"]), "output", ["x"])
    runner.launch([Job(lookup, {"ids": np.array([1, 2])}, "gpu") for _ in range(3)]).finish()
    runner.run(Job(slope, {"x": TABLE}, "gpu"))
    assert [promise.result(timeout=200) for promise in promises] == [None] * 3


def test_a_failed_rehearsal_says_why(builder):
    with pytest.raises(ChildProcessError, match="Unpickling"):
        builder(Outline(b"junk", 0, b"", b"", [], 1)).result(timeout=60)
