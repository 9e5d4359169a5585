"""Plans: stretches of a graph, compiled for given shapes.

Most graphs are one plan. One whose shapes or branches depend on data is cut at those nodes, and
the values that decide them become part of the next plan's key.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.batching import Rows, stacked
from opmill_ops.fusion import fusing
from opmill_ops.graph import Graph
from opmill_ops.interpreter import Scope, fetch, trace_piece
from opmill_ops.modes import Using, on_device
from opmill_ops.trace import Bounds, Fault, Mode, Run, Trace, activate
from opmill_ops.values import Value, arrays_in, assemble, evaluate, layout_of

# A known value up to this size is part of the next plan's key; a larger one is just an input.
MAX_KEY_ELEMENTS = 64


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
        self._bounds: list[Bounds] = []
        self._run: Run | None = None
        # Without a cycle, MLX's cache entry goes as soon as the plan does, and on this thread.
        plan = weakref.proxy(self)
        self._traced: Callable[[list[mx.array]], list[mx.array]] = lambda a: plan._trace(a)
        self._function = self._traced

    def compile(self, scope: Scope, known: set[str], run: Run, *, fused: bool) -> None:
        """A `call` that keeps its trace for the later ones."""
        with fusing(fused), on_device(run.on_gpu):
            # MLX caches by the function's identity.
            self._function = mx.compile(partial(self._traced))
            self.call(scope, known, run)

    def call(self, scope: Scope, known: set[str], run: Run) -> None:
        """Advance the scope, and the names that are known in it, to `stop`."""
        for bounds in self._bounds:
            bounds.check(run)
        arrays = arrays_in([scope[name] for name in self._inputs])
        if run.key is not None:
            arrays.append(run.key)
        self._run = run
        try:
            with on_device(run.on_gpu):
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
            if self.graph is run.root:
                trace.hosted = {id(scope[n]): n for n in run.host_inputs if n in self._inputs}
            self.stop = trace_piece(self.graph, self.start, scope, trace)
            if self.stop == len(self.graph.nodes):
                names = [port.name for port in self.graph.outputs]
                scope = {name: fetch(self.graph, name, scope, trace) for name in names}
            evaluate(value for value in scope.values() if id(value) in trace.known)
            if size > 1:
                scope = {name: _for_each_request(value, trace) for name, value in scope.items()}
                run.faults = [
                    f._replace(failed=mx.broadcast_to(f.failed, (size,))) for f in run.faults
                ]
        self._settled = {n: v for n, v in scope.items() if id(v) in trace.known and fits_key(v)}
        computed = {name: value for name, value in scope.items() if name not in self._settled}
        self._outputs = {name: layout_of(value) for name, value in computed.items()}
        self._faults = [fault._replace(failed=mx.array(False)) for fault in run.faults]
        self.peak_bytes, self._bounds = run.peak_bytes, trace.bounds
        outputs = arrays_in(computed.values()) + [fault.failed for fault in run.faults]
        return outputs if run.key is None else [*outputs, run.key]


def _for_each_request(value: Value | Rows, trace: Trace) -> Value:
    """A known value is spread on the CPU, since it may be float64."""
    if id(value) not in trace.known:
        return stacked(value, trace.run.batch_size)
    with Using(mx.cpu):
        evaluate([view := stacked(value, trace.run.batch_size)])
    return view


def fits_key(value: Value) -> bool:
    return isinstance(value, mx.array) and value.size <= MAX_KEY_ELEMENTS
