"""Run a graph as a series of plans, and keep those that repeat."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.graph import Graph
from opmill_ops.interpreter import Scope, step
from opmill_ops.outline import Outline, outline
from opmill_ops.plan import Plan, fits_key
from opmill_ops.trace import Mode, Run, Trace, activate
from opmill_ops.transfer import to_host
from opmill_ops.values import Value, evaluate, layout_of

# Keys that came once are remembered for longer than plans, since they cost next to nothing.
SIGHTINGS_PER_PLAN = 16
# A rehearsal takes the GPU for a moment, which a rare shape isn't worth.
RUNS_BEFORE_FUSING = 4

# Has an outline rehearsed elsewhere.
Builder = Callable[[Outline], Future[None]]


@dataclass
class PlanStats:
    hits: int = 0
    misses: int = 0
    size: int = 0


@dataclass(slots=True)
class _Entry:
    plan: Plan
    # Runs until its fused kernels are asked for, and then the builder's promise. None once it is
    # as fast as it will get.
    fusion: int | Future[None] | None


class Plans:
    """A bounded cache of plans, for one thread. A key is compiled when it comes a second time.

    With a `builder`, a GPU plan runs unfused until that has compiled its kernels.
    """

    def __init__(
        self, capacity: int, *, compile_at_once: bool = False, builder: Builder | None = None
    ) -> None:
        self.stats = PlanStats()
        self._capacity = capacity
        self._compile_at_once = compile_at_once
        self._builder = builder
        self._plans: OrderedDict[Any, _Entry] = OrderedDict()
        # For each key that came before: whether any node could be traced from there.
        self._sightings: OrderedDict[Any, bool] = OrderedDict()

    def execute(self, graph: Graph, scope: Scope, run: Run, known: set[str]) -> list[Value]:
        """The graph's outputs, lazy as far as they can be. `known` names inputs that are fixed."""
        known = {name for name in known if fits_key(scope[name])}
        position, end = 0, len(graph.nodes)
        while position < end:
            if position:
                evaluate(scope.values(), wait=False)
            host = graph.nodes[position].host.values()
            known.update(name for name in host if fits_key(scope.get(name)))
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
        if entry := self._plans.get(key):
            self._plans.move_to_end(key)
            self.stats.hits += 1
            if entry.fusion is not None and self._can_fuse(entry, scope, known, run):
                entry.fusion = None
                _compile(entry.plan, scope, known, run, fused=True)
            else:
                entry.plan.call(scope, known, run)
            return entry.plan.stop
        traceable = self._sightings.get(key)
        if traceable is False:
            return start
        self.stats.misses += 1
        plan, entry = Plan(graph, start, scope, known), None
        if traceable or self._compile_at_once or run.batch_size > 1:
            entry = self._new_entry(plan, scope, known, run)
        else:
            plan.call(scope, known, run)
        if entry and plan.stop > start:
            _remember(self._plans, key, entry, self._capacity)
            self.stats.size = len(self._plans)
        else:
            _remember(self._sightings, key, plan.stop > start, self._capacity * SIGHTINGS_PER_PLAN)
        return plan.stop

    def _new_entry(self, plan: Plan, scope: Scope, known: set[str], run: Run) -> _Entry:
        entry = _Entry(plan, None)
        arguments = dict(scope), set(known), replace(run)
        _compile(plan, scope, known, run, fused=run.on_gpu and not self._builder)
        if run.on_gpu and self._builder and plan.stop > plan.start:
            entry.fusion = 0 if self._compile_at_once else RUNS_BEFORE_FUSING
            self._can_fuse(entry, *arguments)
        return entry

    def _can_fuse(self, entry: _Entry, scope: Scope, known: set[str], run: Run) -> bool:
        if isinstance(entry.fusion, Future):
            return entry.fusion.done() and not entry.fusion.exception()
        if entry.fusion:
            entry.fusion -= 1
        elif self._builder:
            plan = entry.plan
            entry.fusion = self._builder(outline(plan.graph, plan.start, scope, known, run))
        return False

    def forget(self, root: Graph) -> None:
        """Drop what the jobs of this graph left."""
        for cache in (self._plans, self._sightings):
            for key in [key for key in cache if key[0] is root]:
                del cache[key]
        self.stats.size = len(self._plans)


def _compile(plan: Plan, scope: Scope, known: set[str], run: Run, *, fused: bool) -> None:
    began = time.perf_counter()
    plan.compile(scope, known, run, fused=fused)
    run.compile_seconds += time.perf_counter() - began


def _run_eagerly(graph: Graph, position: int, scope: Scope, known: set[str], run: Run) -> None:
    with activate(Trace(run, Mode.EAGER)) as trace:
        for name in known:
            trace.learn(scope[name])
        step(graph, position, scope, trace)
    known.intersection_update(scope)


def _contents(array: mx.array) -> Hashable:
    return bytes(to_host(array).tobytes())


def _remember(cache: OrderedDict[Any, Any], key: Any, entry: Any, capacity: int) -> None:
    cache[key] = entry
    if len(cache) > capacity:
        cache.popitem(last=False)
