"""Gradients through the ops that move elements, against finite differences."""

import numpy as np
import pytest

from opmill_ops.gradients import with_gradients
from tests.ops.kernels.movement import refused
from tests.ops.kernels.test_control_flow import X, summing_loop
from tests.support import model_graph, pipeline_graph, run_graph

RNG = np.random.default_rng(0)
# Distinct and far apart, so that a small step changes no order.
VALUES = RNG.permutation(19).astype(np.float32) - 9.5
INPUTS = {"x": VALUES[:12].reshape(3, 4), "u": VALUES[12:18].reshape(3, 2), "c": VALUES[18, ...]}
ELEMENTS = {"indices": [[0, 3], [1, 2], [-1, 0]], "axis": 1}
REPEATED = {"indices": [[0, 0], [1, 2], [-1, 3]], "axis": 1}


def gradients_and_loss(name, sources, attrs):
    """The loss weighs each element of the op's result differently."""
    steps = [{"op": name, "inputs": sources, "attrs": attrs}]
    shape = run_graph(pipeline_graph(INPUTS, steps), INPUTS)["output"].shape
    weights = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 5 + 1
    steps.append({"op": "mul", "inputs": ["_", "w"]})
    graph = pipeline_graph(INPUTS, steps, constants={"w": weights})
    wrt = [source for source in sources if source]
    _, *gradients = run_graph(with_gradients(graph, "output", wrt), INPUTS).values()

    def loss(**changed):
        return run_graph(graph, INPUTS | changed)["output"].sum(dtype=np.float64)

    return dict(zip(wrt, gradients, strict=True)), loss


@pytest.mark.parametrize(
    ("name", "sources", "attrs"),
    [
        ("reshape", ["x"], {"shape": [2, -1]}),
        ("flip", ["x"], {}),
        ("slice", ["x"], {"starts": [2, 3], "ends": [-9, 0], "steps": [-2, -2]}),
        ("slice", ["x"], {"starts": 1, "ends": 1}),
        ("expand", ["x"], {"shape": [2, 1, 1]}),
        ("tile", ["x"], {"repeats": [2, 3]}),
        ("concat", ["x", "u"], {"axis": -1}),
        ("pad", ["x", None, "c"], {"pads": [1, -1, 0, 2]}),
        ("pad", ["x"], {"pads": [2, 9, 1, 0], "mode": "reflect"}),
        ("pad", ["x"], {"pads": [2, 0, 1, 3], "mode": "edge"}),
        ("trilu", ["x"], {"k": 1}),
        ("gather", ["x"], REPEATED),
        ("gather", ["x"], {"indices": [1, 1, 1]}),
        ("gather_elements", ["x"], REPEATED),
        ("gather_nd", ["x"], {"indices": [[0, 1], [2, 2], [0, 1]]}),
        ("reverse_sequence", ["x"], {"sequence_lens": [3, 2, 0, 1]}),
        ("compress", ["x"], {"condition": [True, False, True, True], "axis": 1}),
        ("scatter_elements", ["x", None, "u"], ELEMENTS),
        *[
            ("scatter_elements", ["x", None, "u"], REPEATED | {"reduction": reduction})
            for reduction in ("add", "max", "min", "mean")
        ],
        ("scatter_nd", ["x", None, "u"], {"indices": [[[i, 0], [i, 2]] for i in range(3)]}),
        ("tensor_scatter", ["x", "u"], {"write_indices": [0, 2, 1], "axis": 1}),
        ("sort", ["x"], {"descending": True}),
        ("topk", ["x"], {"k": 1}),
        ("topk", ["x"], {"k": 2, "axis": 0, "largest": False}),
    ],
)
def test_gradients_agree_with_finite_differences(name, sources, attrs):
    gradients, loss = gradients_and_loss(name, sources, attrs)
    for source, gradient in gradients.items():
        x = INPUTS[source]
        steps = np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape) / 4
        slopes = [4 * (loss(**{source: np.asarray(x + step)}) - loss()) for step in steps]
        np.testing.assert_allclose(gradient, np.reshape(slopes, x.shape), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "sources", "attrs"),
    [
        ("scatter_elements", ["x", None, "u"], ELEMENTS | {"reduction": "mul"}),
        ("unique", ["x"], {}),
    ],
)
def test_an_op_with_no_gradient_says_so(name, sources, attrs):
    with refused("gradient"):
        gradients_and_loss(name, sources, attrs)


@pytest.mark.parametrize("count", [3, 300])
def test_a_gradient_passes_through_a_loop(count):
    graph = with_gradients(model_graph(summing_loop(count)), "ys", ["x"])
    *_, gradient = run_graph(graph, {"x": X}).values()
    assert (gradient == sum(range(2, count + 2))).all()
