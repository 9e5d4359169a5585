"""Every op's gradient against finite differences, or its refusal."""

import numpy as np
import pytest

from opmill_ops.errors import Invalid
from opmill_ops.gradients import GRADIENT_PREFIX, with_gradients
from opmill_ops.registry import OPS
from tests.ops.examples import example, first_tensor, group_of
from tests.support import pipeline_graph, run_batch, run_graph, run_pipeline

TAKING_FLOATS = [
    op
    for op in OPS.values()
    if any("float32" in param.dtypes for param in op.tensors)
    and not any(param.takes.raw for param in op.tensors)
    and op.family != "sequences"
]
# Their inputs are whole numbers held in floats.
STEPPED = {("one_hot", "x0"), ("max_roi_pool", "x1")}


def weighted(op, dtype, seed=0):
    """The example, its result weighted unevenly, since the plain sum of a softmax is constant."""
    groups = [param for param in op.tensors if {"float32", dtype} <= set(param.dtypes)]
    inputs, step = example(op, {group_of(param): dtype for param in groups}, seed)
    wrt = [n for n, x in inputs.items() if x.dtype.kind == "f" and (op.name, n) not in STEPPED]
    result = first_tensor(run_pipeline(inputs, [step])["output"])
    inputs["weights"] = np.random.default_rng(1).uniform(1, 2, result.shape).astype(result.dtype)
    steps = [step, {"op": "mul", "inputs": ["_", "weights"]}]
    return pipeline_graph(inputs, steps if result.dtype.kind == "f" else [step]), inputs, wrt


def slope(graph, inputs, name, direction):
    step = 1e-6 if inputs[name].dtype == np.float64 else 1e-2

    def total(sign):
        moved = np.asarray(inputs[name] + sign * step * direction, inputs[name].dtype)
        outputs = run_graph(graph, inputs | {name: moved}, seed=0, device="cpu")
        return outputs["output"].sum(dtype=np.float64)

    return (total(1) - total(-1)) / (2 * step)


@pytest.mark.parametrize("op", TAKING_FLOATS, ids=str)
def test_gradient(op):
    graph, inputs, wrt = weighted(op, "float64")
    if not wrt:
        pytest.skip("The example has no float input.")
    differentiated = with_gradients(graph, "output", wrt)
    if not op.differentiable or inputs["weights"].dtype.kind != "f":
        with pytest.raises(Invalid, match="no gradient") as refusal:
            run_graph(differentiated, inputs)
        assert (refusal.value.fields["step"], refusal.value.fields["op"]) == (0, op.name)
        return
    precise = run_graph(differentiated, inputs, seed=0, device="cpu")
    rng = np.random.default_rng(2)
    for name in wrt:
        gradient = precise[GRADIENT_PREFIX + name]
        assert (gradient.dtype, gradient.shape) == (inputs[name].dtype, inputs[name].shape)
        tolerance = 1e-5 if gradient.dtype == np.float64 else 1e-2
        for direction in rng.normal(size=(2, *gradient.shape)):
            expected = pytest.approx(slope(graph, inputs, name, direction), tolerance, tolerance)
            assert (gradient * direction).sum() == expected, name
    if not graph.is_random:
        assert_float32_agrees(op, differentiated)


def assert_float32_agrees(op, graph):
    """Alone on the default device, and in a batch on the CPU, where a plan needs no compiler."""
    requests = [weighted(op, "float32", seed)[1] for seed in range(3)]
    results = [run_graph(graph, requests[0])]
    results += [result.outputs for result in run_batch(graph, requests[1:], "cpu")]
    for seed, outputs in enumerate(results):
        precise = run_graph(graph, weighted(op, "float64", seed)[1], device="cpu")
        for name, expected in precise.items():
            np.testing.assert_allclose(outputs[name], expected, 1e-3, 1e-4, err_msg=name)
