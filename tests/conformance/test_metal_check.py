import numpy as np
import pytest

from opmill_ops.backend import mx
from opmill_ops.conformance import check_case
from opmill_ops.interpreter import BoundGraph
from opmill_ops.op import Op
from opmill_ops.runner import Job, Result
from opmill_ops.trace import current
from tests.conformance.cases import cases
from tests.metal import MetalCheck, widest_fused_kernel
from tests.models.agreement import served_graph, zoo_params
from tests.models.zoo import ZOO
from tests.support import DEVICE, pipeline_graph

pytestmark = pytest.mark.skipif(DEVICE == "gpu", reason="it stands in for a GPU")

SCATTER = {"op": "ScatterElements", "inputs": ["x", "at", "update"]}
WORK = {
    "float64": ({"x": np.ones(3)}, "exp", np.exp(np.ones(3))),
    "8-byte": (
        {"x": np.zeros(3, np.int64), "at": np.array([1]), "update": np.array([2**40])},
        SCATTER,
        [0, 2**40, 0],
    ),
}


@pytest.mark.parametrize("kind", WORK)
def test_refused_work_leaves_the_gpu_and_would_be_noticed_if_it_stayed(kind, monkeypatch):
    inputs, step, expected = WORK[kind]
    check = MetalCheck(monkeypatch)
    result = check.runner.run(Job(pipeline_graph(inputs, [step]), inputs, "gpu"))
    np.testing.assert_allclose(result.outputs["output"], expected, rtol=1e-12)
    assert not check.refusals

    monkeypatch.setattr(Op, "leaves_gpu", lambda self, dtypes: False)
    check.runner.run(Job(pipeline_graph(inputs, [step]), inputs, "gpu"))
    assert any(kind in refusal for refusal in check.refusals)


def test_a_loop_that_leaves_the_gpu_takes_its_body_along(monkeypatch):
    """CUDA hangs if the two streams take turns within one evaluation."""
    (case,) = (case for case in cases() if case.name == "test_logcumsumexp_axis_1_expanded")
    check, call, in_body = MetalCheck(monkeypatch), BoundGraph.__call__, []

    def noted(body, *inputs):
        in_body.extend([current().run.on_gpu] if inputs else [])
        return call(body, *inputs)

    monkeypatch.setattr(BoundGraph, "__call__", noted)
    assert check_case(case, check.runner, "gpu") is None
    assert set(in_body) == {False}


def test_a_fused_kernels_buffers_are_counted(monkeypatch):
    MetalCheck(monkeypatch)
    arrays = [mx.array([float(index)]) for index in range(5)]
    assert widest_fused_kernel(lambda a: [a[0] * a[1] + a[2] * a[3] - a[4]], arrays) == 6


@pytest.mark.parametrize("model", zoo_params(ZOO))
def test_no_plan_of_a_real_model_has_work_that_metal_refuses(model, monkeypatch):
    graph, inputs = served_graph(model.path), model.inputs(model.sizes[0])
    check = MetalCheck(monkeypatch)
    check.runner.run(Job(graph, inputs, "gpu"))
    for result in check.runner.launch([Job(graph, inputs, "gpu") for _ in range(2)]).finish():
        assert isinstance(result, Result), result
    assert not check.refusals
    assert check.primitives > 20
