"""Run a graph one node at a time, unfused, for streams and profiles."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.device import Device
from opmill_ops.graph import Node
from opmill_ops.interpreter import step
from opmill_ops.jobs import Job, Result
from opmill_ops.limits import Limits
from opmill_ops.tensors import HostValue
from opmill_ops.trace import Mode, Trace, activate
from opmill_ops.transfer import to_host
from opmill_ops.values import Narrow, Value, arrays_in, evaluate, type_name

UNFUSED = "Each node ran alone and was waited for. A plan fuses them, and is faster than their sum."


@dataclass(frozen=True)
class StepResult:
    node: Node
    values: dict[str, Value]
    device: Device
    ms: float

    def read(self) -> dict[str, HostValue]:
        return {name: to_host(value) for name, value in self.values.items()}

    @property
    def specs(self) -> dict[str, tuple[str, list[int]]]:
        """Each result's dtype and shape; for a sequence, those of its first item."""
        return {
            name: (type_name(value if isinstance(value, Narrow) else arrays[0]), [*arrays[0].shape])
            for name, value in self.values.items()
            if (arrays := arrays_in([value]))
        }


def run_steps(job: Job, limits: Limits) -> Iterator[StepResult]:
    """Each node's results as it finishes. Other work may use the thread in between."""
    job.check_inputs(limits)
    run, scope = job.start(limits, plans=None)
    for position, node in enumerate(job.graph.nodes):
        began = time.perf_counter()
        with activate(Trace(run, Mode.EAGER)) as trace:
            results = step(job.graph, position, scope, trace)
            values = {name: v for name, v in zip(node.outputs, results, strict=True) if name}
            evaluate(values.values())
            run.raise_faults()
        ms = (time.perf_counter() - began) * 1e3
        on_gpu = run.on_gpu if node.op.forwards else trace.on_gpu
        yield StepResult(node, values, "gpu" if on_gpu else "cpu", ms)


def profile(job: Job, limits: Limits) -> tuple[Result, dict[str, Any]]:
    """The job's result, and the time, shapes and device of each of its nodes."""
    graph = job.graph
    names = [port.name for port in graph.outputs]
    outputs = {name: job.inputs.get(name) for name in names}
    outputs |= {name: to_host(graph.constants[name]) for name in names if name in graph.constants}
    rows: list[dict[str, Any]] = []
    resident = mx.get_active_memory()
    mx.reset_peak_memory()
    for done in run_steps(job, limits):
        outputs |= {name: to_host(v) for name, v in done.values.items() if name in outputs}
        specs = {
            name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in done.specs.items()
        }
        rows.append(done.node.place | {"outputs": specs, "device": done.device, "ms": done.ms})
    report = {
        "fused": False,
        "note": UNFUSED,
        "peak_memory_bytes": max(0, mx.get_peak_memory() - resident),
        "steps": rows,
    }
    return Result(outputs, 0, sum(row["ms"] for row in rows)), report
