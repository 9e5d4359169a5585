"""How many kernels a GPU plan has. MLX's graph rewriting is the same on every device."""

import numpy as np
import pytest

from opmill_ops import invoke
from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES
from opmill_ops.fusion import fusing
from opmill_ops.interpreter import BoundGraph
from opmill_ops.trace import Mode, Run, Trace, activate
from opmill_ops.transfer import to_device
from tests.support import LIMITS, pipeline_graph

# These only point into their input.
VIEWS = ("AsStrided", "Broadcast")


@pytest.fixture
def kernels_of(monkeypatch, tmp_path):
    def as_on_a_gpu(op, arguments, attrs, trace):
        trace.on_gpu = True
        return False

    monkeypatch.setattr(invoke, "_leaves_gpu", as_on_a_gpu)

    def kernels(steps, dtype):
        graph = pipeline_graph(["x", "y"], steps)
        inputs = [to_device(np.ones((4, 8), DTYPES[dtype])) for _ in graph.inputs]
        trace = Trace(Run(LIMITS, on_gpu=False), Mode.TRACE)
        # The first `fusing` lets a CPU plan be compiled with no compiler. Nothing is evaluated.
        with activate(trace), fusing(False), fusing(True):
            outputs = mx.compile(BoundGraph(graph, {}).__call__)(*inputs)
        path = tmp_path / "plan.dot"
        mx.export_to_dot(str(path), *outputs)
        labels = [line.split('"')[1] for line in path.read_text().splitlines() if "label" in line]
        return [label for label in labels if label not in VIEWS]

    return kernels


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("silu_mul", {}),
        ("silu_mul", {"alpha": 2}),
        ("gelu_mul", {}),
        ("gelu_mul", {"approximate": "tanh"}),
        ("relu_mul", {}),
        ("sigmoid_mul", {}),
        ("relu_backward", {}),
    ],
)
def test_a_gated_activation_is_one_kernel(name, attrs, dtype, kernels_of):
    assert len(kernels_of([{"op": name, "inputs": ["x", "y"], "attrs": attrs}], dtype)) == 1


@pytest.mark.parametrize(
    "middle",
    [
        ["relu", "sigmoid", "exp", "sqrt", "tanh", "neg"],
        ["abs", "log", "silu", "leaky_relu", "sin", "erf"],
        ["relu", "gelu", "neg", "tanh", "abs"],
    ],
)
def test_a_chain_of_steps_is_one_kernel(middle, kernels_of):
    steps = [{"op": "mul", "inputs": ["x", 2]}, *middle, {"op": "add", "inputs": ["_", "y"]}]
    assert len(kernels_of(steps, "float32")) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax_is_one_kernel(dtype, kernels_of):
    assert kernels_of([{"op": "softmax", "inputs": ["x"]}], dtype) == ["Softmax"]
