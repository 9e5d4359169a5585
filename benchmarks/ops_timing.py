"""Check and time one op beside its peer, in a worker process."""

from typing import Any

import numpy as np

from benchmarks.library import Library
from benchmarks.ops_cases import case
from benchmarks.ops_peers import PLAIN_MLX, onnx_runtime_node, plain_mlx
from benchmarks.report import Figures
from benchmarks.timing import FLOAT32_TOLERANCE, WARM_UP_RUNS, check, elapsed_ms, median_of
from opmill_ops.graph import Graph, Port
from opmill_ops.limits import Limits
from opmill_ops.pipeline import build_pipeline
from opmill_ops.registry import OPS
from opmill_ops.steps import Step
from tests.ops.examples import first_tensor


def _graph(inputs: dict[str, Any], step: dict[str, Any]) -> Graph:
    def stored_model(name: str, version: int | None) -> Graph:
        return _graph(inputs, {"op": "add", "inputs": list(inputs)})

    ports = [
        Port(name, kind="sequence" if isinstance(value, list) else "tensor")
        for name, value in inputs.items()
    ]
    return build_pipeline(ports, [Step.model_validate(step)], models=stored_model, limits=Limits())


def _numbers(result: Any) -> Any:
    """Of a sequence, its first tensor. An empty result counts as one zero."""
    array = np.asarray(first_tensor([*result, 0] if isinstance(result, list) else result), float)
    return array if array.size else np.zeros(())


def measure(library: Library, name: str, size: str, seconds: float) -> Figures:
    """An op with no peer is checked against itself, run outside a plan."""
    op = OPS[name]
    inputs, step = case(op, size)
    graph = _graph(inputs, step)

    def ours() -> Any:
        return library.first_output(graph, inputs)

    if name in PLAIN_MLX:
        peer_name, peer = "MLX", plain_mlx(op, inputs, step, library.describe()["used"])
    else:
        peer_name, peer = "ONNX Runtime", onnx_runtime_node(op, inputs, step)
    expected = _numbers(peer() if peer else library.step_through(graph, inputs).outputs["output"])
    # Random draws share only their shape.
    tolerance = np.inf if op.random is True else FLOAT32_TOLERANCE
    error = max(check(_numbers(ours()), expected, tolerance) for _ in range(WARM_UP_RUNS))
    figures = {"opmill ms": median_of(lambda: elapsed_ms(ours), seconds)["best ms"], "error": error}
    if peer is None:
        return figures
    peer_ms = median_of(lambda: elapsed_ms(peer), seconds)["best ms"]
    return {
        "ratio": figures["opmill ms"] / peer_ms,
        **figures,
        "peer ms": peer_ms,
        "peer": peer_name,
    }
