"""A graph made ready to serve."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opmill_ops.device import Device
from opmill_ops.graph import Graph, Port
from opmill_ops.options import ModelOptions
from opmill_ops.passes.editor import Rewriter
from opmill_ops.passes.optimize import optimize
from opmill_ops.runner import Runner
from opmill_ops.tensors import HostValue

Tensors = Mapping[str, HostValue]


@dataclass(frozen=True)
class Model:
    graph: Graph

    def describe(self) -> dict[str, Any]:
        nodes = [node for graph in self.graph.walk() for node in graph.nodes]
        return {
            "inputs": [_describe_port(port) for port in self.graph.inputs],
            "outputs": [_describe_port(port) for port in self.graph.outputs],
            "ops": dict(sorted(Counter(node.op.name for node in nodes).items())),
            "fused": {},
            "off_gpu": [node.name for node in nodes if node.off_gpu],
            "weight_bytes": self.graph.nbytes,
        }

    def warm_up(self, runner: Runner, device: Device) -> None:
        pass

    def pad(self, inputs: Tensors) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        return inputs, lambda outputs: outputs


def prepare(graph: Graph, options: ModelOptions, runner: Runner) -> Model:
    rewriter = Rewriter(graph)
    # A pipeline's steps and constants are part of its interface, and stay as they were written.
    if all(node.step is None for node in graph.nodes):
        del graph
        optimize(rewriter, runner.limits)
    return Model(rewriter.settle())


def _describe_port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else port.dtype.name,
        "shape": None if port.shape is None else list(port.shape),
        "kind": port.kind,
        "optional": port.optional,
    }
