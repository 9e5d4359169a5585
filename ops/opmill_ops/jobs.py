"""What a runner is asked, and what it answers."""

import math
import secrets
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.graph import Graph, Port
from opmill_ops.limits import Limits
from opmill_ops.tensors import HostValue, Quantized
from opmill_ops.trace import Run
from opmill_ops.transfer import to_device
from opmill_ops.values import Value, bytes_in

if TYPE_CHECKING:
    from opmill_ops.plans import Plans


@dataclass(eq=False)
class Job:
    graph: Graph
    inputs: Mapping[str, HostValue]
    device: Literal["gpu", "cpu"]
    seed: int | None = None
    # On the clock of `time.monotonic`.
    deadline: float = math.inf
    # Another thread may set it.
    cancelled: bool = False

    @cached_property
    def batch_key(self) -> Hashable:
        """Equal for jobs that can share a batch."""
        layouts = []
        for name, value in self.inputs.items():
            if not isinstance(value, np.ndarray):
                return object()
            layouts.append((name, value.dtype, value.shape))
        return self.graph, self.device, frozenset(layouts)

    def check_inputs(self, limits: Limits) -> None:
        names = [port.name for port in self.graph.inputs]
        for name in self.inputs.keys() - names:
            hint = suggest(name, names) or f" It takes {', '.join(map(quote, names[:20]))}."
            detail = f"The model has no input {quote(name)}.{hint}"
            raise Invalid(detail, "unknown_input", input=name[:80])
        for port in self.graph.inputs:
            _check_input(port, self.inputs.get(port.name), limits)

    def start(
        self, limits: Limits, plans: "Plans | None", send: Callable[[HostValue], Value] = to_device
    ) -> tuple[Run, dict[str, Value]]:
        """A new run, and its inputs on the device."""
        run = Run(
            limits, self.device == "gpu", plans, self.graph, self.deadline, lambda: self.cancelled
        )
        run.host_inputs = self.inputs
        run.check_deadline()
        if self.graph.is_random:
            seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
            run.key = mx.array([*divmod(seed, 2**32), 0, 0], mx.uint32)
        scope = {port.name: send(self.inputs.get(port.name)) for port in self.graph.inputs}
        run.live_bytes = bytes_in(scope.values())
        run.reserve(0)
        return run, scope


@dataclass(slots=True)
class Result:
    outputs: dict[str, HostValue]
    compile_ms: float
    execute_ms: float
    batch_size: int = 1


def _check_input(port: Port, value: HostValue, limits: Limits) -> None:
    def refuse(problem: str, code: str) -> Invalid:
        return Invalid(f"Input {quote(port.name)} {problem}.", code, input=port.name)

    if value is None:
        if port.optional:
            return
        raise refuse("is missing", "missing_input")
    if isinstance(value, list) != (port.kind == "sequence"):
        raise refuse(f"must be a {port.kind}", "wrong_input")
    for item in value if isinstance(value, list) else [value]:
        array = item.values if isinstance(item, Quantized) else item
        limits.check("max_rank", array.ndim, "An input has {} axes")
        if problem := port.mismatch(array.dtype, array.shape):
            raise refuse(problem, "wrong_input")
