"""Add gradients to a graph: it becomes one node, which is compiled and batched like any other."""

from collections.abc import Sequence
from dataclasses import replace

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.graph import Graph, Node, Port
from opmill_ops.interpreter import MAX_PLAN_NODES, BoundGraph, fetch, step
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.branches import stream_for
from opmill_ops.op import Op
from opmill_ops.tape import Place, Tape, no_gradient, recording
from opmill_ops.trace import current, needs_data
from opmill_ops.values import Value, type_name

GRADIENT_PREFIX = "gradient of "


class _WholeGraph(Node):
    @property
    def place(self) -> Place:
        """Errors name the step or node within, since users know nothing of this one."""
        return {}


def with_gradients(graph: Graph, of: str, wrt: Sequence[str]) -> Graph:
    """After the graph's outputs come the gradients of the sum of `of`, one for each of `wrt`."""
    wrt = list(dict.fromkeys(wrt))
    _check_names(graph, of, wrt)
    given = {port.name for port in graph.inputs}
    kept = list(dict.fromkeys(port.name for port in graph.outputs if port.name not in given))
    body = recording(replace(graph.select([*kept, of, *wrt]), inputs=()))
    added = [GRADIENT_PREFIX + name for name in wrt]
    attrs = {"body": body, "kept": kept, "of": of, "wrt": wrt}
    node = _WholeGraph(_GRADIENTS, (), (*kept, *added), attrs, name=_GRADIENTS.name)
    return Graph(graph.inputs, (*graph.outputs, *map(Port, added)), (node,))


def _check_names(graph: Graph, of: str, wrt: list[str]) -> None:
    if not wrt:
        raise Invalid("Name at least one value in `wrt`.", "invalid_gradient")
    for name in (of, *wrt):
        if name not in graph.defined:
            hint = suggest(name, graph.defined) or " Name an input or a result."
            detail = f"There is no value {quote(name)} for a gradient.{hint}"
            raise Invalid(detail, "unknown_value", value=name[:80])
    for port in (*graph.inputs, *graph.outputs):
        if port.name.startswith(GRADIENT_PREFIX):
            detail = f"Names that begin with {GRADIENT_PREFIX!r} are for gradients: rename it."
            raise Invalid(detail, "duplicate_name", value=port.name[:80])


def gradients(*, body: BoundGraph, kept: list[str], of: str, wrt: list[str]) -> tuple[Value, ...]:
    graph, scope, trace, tape = body.graph, dict(body.captured), current(), Tape()
    wanted = set(wrt)

    def tap(names: Sequence[str]) -> None:
        for name in filter(wanted.__contains__, names):
            scope[name] = tape.tap(name, _floats(graph, name, fetch(graph, name, scope, trace)))

    def forward() -> mx.array:
        tap([*scope, *graph.constants])
        for position, node in enumerate(graph.nodes):
            if trace.nodes_run > MAX_PLAN_NODES:
                needs_data()
            step(graph, position, scope, trace)
            tap(node.outputs)
        return _floats(graph, of, fetch(graph, of, scope, trace))

    # A cached plan for a subgraph would bypass the tape.
    run = trace.run
    plans, live_bytes, run.plans = run.plans, run.live_bytes, None
    try:
        found = tape.differentiate(forward)
    except ValueError as error:
        detail = f"MLX has no gradient for an operation between `wrt` and `of`: {error}"
        raise Invalid(detail, "no_gradient") from error
    finally:
        run.plans, run.live_bytes = plans, live_bytes
    for name in wanted - found.keys():
        for node in _between(graph, name, of):
            if node.place in tape.dead_ends:
                raise no_gradient(node.place)
        with stream_for(value := _floats(graph, name, scope[name])):
            found[name] = mx.zeros_like(value)
    return (*(fetch(graph, name, scope, trace) for name in kept), *(found[name] for name in wrt))


_GRADIENTS = Op(gradients, onnx=(), pipeline=False)


def _floats(graph: Graph, name: str, value: Value) -> mx.array:
    if isinstance(value, mx.array) and is_float(value):
        return value
    error = Invalid(
        f"{quote(name)} is {type_name(value)}, which has no gradient. Name a float tensor.",
        "no_gradient",
        value=name[:80],
    )
    raise error.at(**next((node.place for node in graph.nodes if name in node.outputs), {}))


def _between(graph: Graph, start: str, end: str) -> list[Node]:
    reached, nodes = {start}, []
    for node in replace(graph, outputs=(Port(end),)).pruned().nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes
