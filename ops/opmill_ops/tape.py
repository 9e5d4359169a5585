"""Run a graph under MLX's autodiff, and refuse where a gradient would mean nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NoReturn

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.graph import Graph
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.branches import differentiating, stream_for
from opmill_ops.modes import Using
from opmill_ops.op import Op
from opmill_ops.trace import Mode, current, reserve
from opmill_ops.values import arrays_in, bytes_in, map_arrays

Place = dict[str, Any]


def no_gradient(place: Place) -> Invalid:
    return Invalid(
        f"{place['op']} has no gradient, and lies between `wrt` and `of`. "
        "Choose values that are both before it, or both after it.",
        "no_gradient",
        **place,
    )


@dataclass
class Tape:
    """What one pass forward and back has seen."""

    gradients: dict[str, mx.array] = field(default_factory=dict)
    # The nodes that turned floats into a mask or integers, through which nothing flows back.
    dead_ends: list[Place] = field(default_factory=list)
    _handle: mx.array = field(default_factory=lambda: mx.array(0.0))
    _nodes: int = 0
    _bytes: int = 0
    _has_float64: bool = False

    def differentiate(self, forward: Callable[[], mx.array]) -> dict[str, mx.array]:
        """The gradient of the sum of `forward()`, at each tap that it reaches."""

        def summed(handle: mx.array) -> mx.array:
            self._handle = handle
            result = forward()
            if self._has_float64 or result.dtype == mx.float64:
                # Some rules for the way back use the default stream, and not their node's.
                stack.enter_context(Using(mx.cpu))
            return result.sum().astype(mx.float32)

        token = _tape.set(self)
        try:
            with differentiating(), ExitStack() as stack:
                mx.vjp(summed, [self._handle], [mx.array(1.0)])
            return dict(self.gradients)
        finally:
            _tape.reset(token)
            # The taps lead here from MLX's graph, in a cycle that Python can't collect.
            self.gradients.clear()

    def tap(self, name: str, x: mx.array) -> mx.array:
        """`x`, with the gradient that comes back to it kept under this name.

        MLX differentiates only by a function's arguments, so `x` is made to depend on one.
        """

        def keep(grad: mx.array) -> tuple[mx.array, ...]:
            self.gradients[name] = grad
            return grad, mx.array(0.0)

        return _with_rule(keep, x, self._handle)

    def record(self, op: Op, inputs: list[mx.array], results: tuple[Any, ...]) -> tuple[Any, ...]:
        trace = current()
        place = trace.place
        self._has_float64 |= any(x.dtype == mx.float64 for x in inputs)
        self._nodes += 1
        trace.run.limits.check("max_nodes", self._nodes, "The gradient runs through {} nodes")
        # Each result is kept for the way back, where its gradient joins it.
        self._bytes += 2 * bytes_in(results)
        reserve([self._bytes], 1)

        def refuse(_: mx.array) -> NoReturn:
            raise no_gradient(place)

        def mark(result: mx.array) -> mx.array:
            # Masks and positions only choose among floats; codes and the like stand for them.
            if not op.differentiable and result.dtype not in (mx.bool_, mx.int64):
                return _with_rule(refuse, result, *inputs)
            if is_float(result) or not any(map(is_float, inputs)):
                return result
            self.dead_ends.append(place)
            return mx.stop_gradient(result)

        return tuple(map_arrays(mark, result) for result in results)


_tape: ContextVar[Tape] = ContextVar("tape")


def _with_rule(
    rule: Callable[[mx.array], tuple[mx.array, ...]], x: mx.array, *others: mx.array
) -> mx.array:
    """`x` as a function of itself and the others, with a rule for their gradients."""
    function: Any = mx.custom_function(lambda first, *_: first)
    function.vjp(lambda _, grad, __: rule(grad))
    with stream_for(x):
        result: mx.array = function(x, *others)
    return result


def recording(graph: Graph) -> Graph:
    """The graph with ops that report to the tape, in its subgraphs too."""

    @cache
    def rewrite(graph: Graph) -> Graph:
        nodes = (
            replace(
                node,
                op=recording_op(node.op),
                attrs={**node.attrs, **{key: rewrite(g) for key, g in node.subgraphs.items()}},
            )
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    try:
        return rewrite(graph)
    finally:
        rewrite.cache_clear()


@cache
def recording_op(op: Op) -> Op:
    if op.forwards or op.shape_only:
        return op

    def wrap(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*tensors: Any, **attrs: Any) -> Any:
            results = kernel(*tensors, **attrs)
            if current().mode is Mode.FOLD:
                return results
            results = results if isinstance(results, tuple) else (results,)
            return _tape.get().record(op, arrays_in(tensors), results)

        return recorded

    twin = copy(op)
    twin.kernel, twin.quantized = wrap(op.kernel), op.quantized and wrap(op.quantized)
    return twin
