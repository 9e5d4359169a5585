"""Turn nodes into lazy MLX work, settling what the shapes alone decide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.batching import Rows, apply_to_rows
from opmill_ops.binding import read_host_inputs
from opmill_ops.errors import Invalid, OpmillError
from opmill_ops.graph import Graph, Node
from opmill_ops.invoke import invoke
from opmill_ops.modes import Using, give_way
from opmill_ops.trace import Mode, NeedsData, Trace, current, needs_data
from opmill_ops.values import Value, arrays_in, bytes_in, evaluate, extent

# Larger values are computed on each run, so that a plan holds next to no memory.
MAX_FOLDED_ELEMENTS = 1 << 14
# MLX recurses over a plan's graph, so a longer one is cut.
MAX_PLAN_NODES = 2_000

# Values by name. In a batch, those that differ between requests are Rows.
Scope = dict[str, Any]


@dataclass(frozen=True)
class BoundGraph:
    """What a kernel gets for a `Body` attribute."""

    graph: Graph
    captured: Mapping[str, Value]

    def __call__(self, *inputs: Value) -> list[Value]:
        graph, trace = self.graph, current()
        if len(inputs) != len(graph.inputs):
            raise Invalid(f"The subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}.")
        scope = {port.name: value for port, value in zip(graph.inputs, inputs, strict=True)}
        scope |= self.captured
        live_bytes, place, on_gpu = trace.run.live_bytes, trace.place, trace.on_gpu
        try:
            if trace.mode is Mode.EAGER and trace.run.plans:
                known = {name for name in self.captured if id(scope[name]) in trace.known}
                return trace.run.plans.execute(graph, scope, trace.run, known)
            for position in range(len(graph.nodes)):
                if trace.nodes_run > 2 * MAX_PLAN_NODES:
                    needs_data()
                step(graph, position, scope, trace)
            return [fetch(graph, port.name, scope, trace) for port in graph.outputs]
        finally:
            trace.run.live_bytes, trace.place, trace.on_gpu = live_bytes, place, on_gpu


def trace_piece(graph: Graph, start: int, scope: Scope, trace: Trace) -> int:
    """Trace nodes from `start`, and return the position of the first that can't join them."""
    run = trace.run
    for position in range(start, len(graph.nodes)):
        if trace.nodes_run >= MAX_PLAN_NODES:
            return position
        fault_count, key = len(run.faults), run.key
        try:
            step(graph, position, scope, trace)
        except NeedsData:
            del run.faults[fault_count:]
            run.key = key
            return position
    return len(graph.nodes)


def fetch(graph: Graph, name: str, scope: Scope, trace: Trace) -> Any:
    return scope[name] if name in scope else trace.learn(graph.constants[name])


def step(graph: Graph, position: int, scope: Scope, trace: Trace) -> Sequence[Value]:
    """Run one node, put its results in the scope and drop what has expired."""
    node, run = graph.nodes[position], trace.run
    run.check_deadline()
    values = {name: fetch(graph, name, scope, trace) for name in node.reads}
    try:
        results = run_node(node, values, trace)
    except OpmillError as error:
        raise error.at(**node.place) from error.__cause__
    if run.on_gpu and not trace.on_gpu and trace.mode is Mode.EAGER and not node.op.forwards:
        # See `off_gpu`. Only now are the results known to fit the budget.
        kept = (value for name, value in zip(node.outputs, results, strict=True) if name)
        evaluate([*kept, *(fault.failed for fault in run.faults)])
    for name, value in zip(node.outputs, results, strict=True):
        if name:
            scope[name] = value
            run.live_bytes += bytes_in([value])
    for name in graph.expiring[position]:
        run.live_bytes = max(0, run.live_bytes - bytes_in([scope.pop(name, None)]))
    return results


def run_node(node: Node, values: Scope, trace: Trace) -> Sequence[Value]:
    """The node's results, held against the run's limits."""
    give_way()
    trace.nodes_run += 1
    trace.place = node.place
    if trace.mode is Mode.FOLD:
        return _within_limits(node, _apply(node, values, trace), trace)
    if not all(id(values[name]) in trace.known for name in node.host.values()):
        needs_data()
    if (folded := _fold(node, values, trace)) is not None:
        return [trace.learn(value) for value in folded]
    # A plan must hold what was folded as data, and not as work to repeat.
    evaluate(value for value in values.values() if id(value) in trace.known)
    if not node.op.forwards and any(isinstance(value, Rows) for value in values.values()):
        return _within_limits(node, apply_to_rows(node, values, trace, _apply), trace)
    return _within_limits(node, _apply(node, values, trace), trace)


def _fold(node: Node, values: Scope, trace: Trace) -> Sequence[Value] | None:
    """The node's results, if they are small and the same for any data of these shapes."""
    if node.op.shape_only:
        values = {name: v.first() if isinstance(v, Rows) else v for name, v in values.items()}
    elif (
        node.is_random
        or node.subgraphs
        or not all(id(value) in trace.known for value in values.values())
        or not _is_small(values.values())
    ):
        return None
    mode, trace.mode = trace.mode, Mode.FOLD
    try:
        with Using(mx.cpu):
            results = _within_limits(node, _apply(node, values, trace), trace)
    finally:
        trace.mode = mode
    return results if _is_small(results) else None


def _is_small(values: Any) -> bool:
    return all(extent(array.shape) <= MAX_FOLDED_ELEMENTS for array in arrays_in(values))


def _apply(node: Node, values: Scope, trace: Trace) -> Sequence[Value]:
    attrs = {**node.keywords, **read_host_inputs(node, values)}
    for name, graph in node.subgraphs.items():
        attrs[name] = BoundGraph(graph, {name: values[name] for name in graph.captures})
    arguments = [values[source] if isinstance(source, str) else source for source in node.inputs]
    results = invoke(node.op, arguments, attrs, trace)
    if len(results) < len(node.outputs):
        raise Invalid(
            f"{node.op.name} has {len(results)} result(s) here, not {len(node.outputs)}.",
            "wrong_outputs",
        )
    return results[: len(node.outputs)]


def _within_limits(node: Node, results: Sequence[Value], trace: Trace) -> Sequence[Value]:
    kept = [value for name, value in zip(node.outputs, results, strict=True) if name]
    run = trace.run
    for array in arrays_in(kept):
        if array.ndim > run.limits.max_rank:
            run.limits.check("max_rank", array.ndim, "A result has {} axes")
    run.reserve(bytes_in(kept))
    return results
