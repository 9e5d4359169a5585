"""Plans: stretches of a graph, compiled for given shapes.

Most graphs are one plan. One whose shapes or branches depend on data is cut at those nodes, and
the values that decide them become part of the next plan's key.
"""

import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.batching import Rows, stacked
from opmill_ops.fusion import fusing
from opmill_ops.graph import Graph
from opmill_ops.interpreter import Scope, fetch, step, trace_piece
from opmill_ops.trace import Fault, Mode, Run, Trace, activate
from opmill_ops.transfer import to_host
from opmill_ops.values import Value, arrays_in, assemble, layout_of

# A known value up to this size is part of the next plan's key; a larger one is just an input.
MAX_KEY_ELEMENTS = 64
# Keys that came once are remembered for longer than plans, since they cost next to nothing.
SIGHTINGS_PER_PLAN = 16


class Plan:
    """The nodes from `start` up to `stop`, as a pure function of the values that are not known."""

    def __init__(self, graph: Graph, start: int, scope: Scope, known: set[str]) -> None:
        self.graph, self.start, self.stop = graph, start, start
        self.peak_bytes = 0
        self._given = {name: scope[name] for name in known}
        self._inputs = {name: layout_of(v) for name, v in scope.items() if name not in known}
        self._outputs: dict[str, Any] = {}
        self._settled: Scope = {}
        self._faults: list[Fault] = []
        self._run: Run | None = None
        # Without a cycle, MLX's cache entry goes as soon as the plan does, and on this thread.
        plan = weakref.proxy(self)
        self._function: Callable[[list[mx.array]], list[mx.array]] = lambda a: plan._trace(a)

    def compile(self, scope: Scope, known: set[str], run: Run) -> None:
        """A first `call` that keeps the trace for the later ones."""
        with fusing(run.on_gpu), mx.stream(mx.gpu if run.on_gpu else mx.cpu):
            self._function = mx.compile(self._function)
            self.call(scope, known, run)

    def call(self, scope: Scope, known: set[str], run: Run) -> None:
        """Advance the scope, and the names that are known in it, to `stop`."""
        arrays = arrays_in([scope[name] for name in self._inputs])
        if run.key is not None:
            arrays.append(run.key)
        self._run = run
        try:
            with mx.stream(mx.gpu if run.on_gpu else mx.cpu):
                results = iter(self._function(arrays))
        finally:
            self._run = None
        scope.clear()
        scope.update(self._settled)
        known.clear()
        known.update(self._settled)
        for name, layout in self._outputs.items():
            scope[name] = assemble(layout, results)
        run.faults += [fault._replace(failed=next(results)) for fault in self._faults]
        run.key = next(results, None)
        run.peak_bytes = max(run.peak_bytes, self.peak_bytes)

    def _trace(self, arrays: list[mx.array]) -> list[mx.array]:
        assert self._run is not None
        rest, size = iter(arrays), self._run.batch_size
        scope: Scope = {name: assemble(layout, rest) for name, layout in self._inputs.items()}
        if size > 1:
            scope = {name: Rows(value) for name, value in scope.items()}
        run = replace(self._run, faults=[], key=next(rest, None))
        with activate(Trace(run, Mode.TRACE)) as trace:
            scope |= {name: trace.learn(value) for name, value in self._given.items()}
            self.stop = trace_piece(self.graph, self.start, scope, trace)
            if self.stop == len(self.graph.nodes):
                names = [port.name for port in self.graph.outputs]
                scope = {name: fetch(self.graph, name, scope, trace) for name in names}
            mx.eval(arrays_in(value for value in scope.values() if id(value) in trace.known))
            if size > 1:
                scope = {name: stacked(value, size) for name, value in scope.items()}
                run.faults = [
                    f._replace(failed=mx.broadcast_to(f.failed, (size,))) for f in run.faults
                ]
        self._settled = {n: v for n, v in scope.items() if id(v) in trace.known and _fits_key(v)}
        computed = {name: value for name, value in scope.items() if name not in self._settled}
        self._outputs = {name: layout_of(value) for name, value in computed.items()}
        self._faults = [fault._replace(failed=mx.array(False)) for fault in run.faults]
        self.peak_bytes = run.peak_bytes
        outputs = arrays_in(computed.values()) + [fault.failed for fault in run.faults]
        return outputs if run.key is None else [*outputs, run.key]


@dataclass
class PlanStats:
    hits: int = 0
    misses: int = 0
    size: int = 0


class Plans:
    """A bounded cache of plans, for one thread. A key is compiled when it comes a second time."""

    def __init__(self, capacity: int, *, compile_at_once: bool = False) -> None:
        self.stats = PlanStats()
        self._capacity = capacity
        self._compile_at_once = compile_at_once
        self._plans: OrderedDict[Any, Plan] = OrderedDict()
        # For each key that came before: whether any node could be traced from there.
        self._sightings: OrderedDict[Any, bool] = OrderedDict()

    def execute(self, graph: Graph, scope: Scope, run: Run, known: set[str]) -> list[Value]:
        """The graph's outputs, lazy as far as they can be. `known` names inputs that are fixed."""
        known = {name for name in known if _fits_key(scope[name])}
        position, end = 0, len(graph.nodes)
        while position < end:
            if position:
                mx.async_eval(arrays_in(scope.values()))
            host = graph.nodes[position].host.values()
            known.update(name for name in host if _fits_key(scope.get(name)))
            stop = self.advance(graph, position, scope, known, run)
            if stop == position:
                _run_eagerly(graph, position, scope, known, run)
                stop += 1
            position = stop
        return [
            scope[p.name] if p.name in scope else graph.constants[p.name] for p in graph.outputs
        ]

    def advance(self, graph: Graph, start: int, scope: Scope, known: set[str], run: Run) -> int:
        """Run the plan that begins at `start`, and return where it stops."""
        inputs = tuple(
            [(n, layout_of(v), _contents(v) if n in known else None) for n, v in scope.items()]
        )
        key = (run.root, graph, start, run.on_gpu, run.batch_size, inputs)
        if plan := self._plans.get(key):
            self._plans.move_to_end(key)
            self.stats.hits += 1
            plan.call(scope, known, run)
            return plan.stop
        traceable = self._sightings.get(key)
        if traceable is False:
            return start
        self.stats.misses += 1
        compiled = bool(traceable) or self._compile_at_once or run.batch_size > 1
        began = time.perf_counter()
        plan = Plan(graph, start, scope, known)
        (plan.compile if compiled else plan.call)(scope, known, run)
        if compiled and plan.stop > start:
            run.compile_seconds += time.perf_counter() - began
            _remember(self._plans, key, plan, self._capacity)
            self.stats.size = len(self._plans)
        else:
            _remember(self._sightings, key, plan.stop > start, self._capacity * SIGHTINGS_PER_PLAN)
        return plan.stop

    def forget(self, root: Graph) -> None:
        """Drop what the jobs of this graph left."""
        for cache in (self._plans, self._sightings):
            for key in [key for key in cache if key[0] is root]:
                del cache[key]
        self.stats.size = len(self._plans)


def _run_eagerly(graph: Graph, position: int, scope: Scope, known: set[str], run: Run) -> None:
    with activate(Trace(run, Mode.EAGER)) as trace:
        for name in known:
            trace.learn(scope[name])
        step(graph, position, scope, trace)
    known.intersection_update(scope)


def _fits_key(value: Value) -> bool:
    return isinstance(value, mx.array) and value.size <= MAX_KEY_ELEMENTS


def _contents(array: mx.array) -> Hashable:
    return bytes(to_host(array).tobytes())


def _remember(cache: OrderedDict[Any, Any], key: Any, entry: Any, capacity: int) -> None:
    cache[key] = entry
    if len(cache) > capacity:
        cache.popitem(last=False)
