"""A graph made ready to serve."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opmill_ops.device import Device, resolve_device
from opmill_ops.graph import Graph, Port
from opmill_ops.options import ModelOptions
from opmill_ops.padding import Padding, Tensors, Trim, untrimmed
from opmill_ops.padding_check import verified_padding
from opmill_ops.passes.editor import Rewriter
from opmill_ops.passes.optimize import optimize
from opmill_ops.precision import reduce_precision
from opmill_ops.runner import Runner
from opmill_ops.samples import Trials, made_up_inputs

WARM_UP_SECONDS = 5
# A GPU needs other kernels for one row than for several, and for a batch of requests. A shape is
# compiled when it comes a second time.
_WARM_UP_ROWS = (1, 2)
_WARM_UP_LAUNCHES = (1, 1, 2)


@dataclass(frozen=True)
class Model:
    graph: Graph
    # How often each rewrite applied.
    fused: Mapping[str, int]
    precision: Mapping[str, Any] | None
    padding: Padding | None

    def describe(self) -> dict[str, Any]:
        nodes = [node for graph in self.graph.walk() for node in graph.nodes]
        return {
            "inputs": [_describe_port(port) for port in self.graph.inputs],
            "outputs": [_describe_port(port) for port in self.graph.outputs],
            "ops": dict(sorted(Counter(node.op.name for node in nodes).items())),
            "fused": dict(sorted(self.fused.items())),
            "off_gpu": list(dict.fromkeys(node.name for node in nodes if node.off_gpu)),
            "weight_bytes": self.graph.nbytes,
            "precision": self.precision,
            "pad": self.padding and self.padding.describe(),
        }

    def warm_up(self, runner: Runner, device: Device) -> None:
        """Run made-up inputs, so that no request waits for kernels to compile."""
        trials = Trials(runner, device, WARM_UP_SECONDS)
        # A CPU has no kernels to compile, and one run is enough to load what a model needs.
        steps = len(_WARM_UP_LAUNCHES) if device == "gpu" else 1
        try:
            for rows in _WARM_UP_ROWS[:steps]:
                inputs = made_up_inputs(self.graph, batch=rows)
                for count in _WARM_UP_LAUNCHES[:steps]:
                    jobs = [trials.job(self.graph, inputs) for _ in range(count)]
                    for result in runner.launch(jobs).finish():
                        if isinstance(result, Exception):
                            raise result
        except Exception as error:
            logging.getLogger(__name__).debug("A warm-up ended early: %s", error)

    def pad(self, inputs: Tensors) -> tuple[Tensors, Trim]:
        """The inputs to run, and what makes the request's outputs of theirs."""
        return self.padding.pad(inputs) if self.padding else (inputs, untrimmed)


def prepare(
    graph: Graph, options: ModelOptions, runner: Runner, device: Device | None = None
) -> Model:
    """Rewrite a graph and apply its options, which are checked on `device`.

    Weights that are replaced are freed on the way, unless the caller still holds `graph`.
    """
    # A pipeline's steps and constants are part of its interface, and stay as they were written.
    is_pipeline = any(node.step is not None for node in graph.nodes)
    rewriter, trials = Rewriter(graph), Trials(runner, device or resolve_device("auto"))
    del graph
    if not is_pipeline:
        optimize(rewriter, runner.limits)
    # Padding is checked first, since a lower precision's rounding could hide what it changes.
    padding = verified_padding(rewriter.settle(), options.pad, trials) if options.pad else None
    precision = reduce_precision(rewriter, options.precision, trials) if options.precision else None
    return Model(rewriter.settle(), rewriter.fused, precision, padding)


def _describe_port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else port.dtype.name,
        "shape": None if port.shape is None else list(port.shape),
        "kind": port.kind,
        "optional": port.optional,
    }
