"""Graphs for the programs that clients repeat. Plans are keyed by graph, so each is built once."""

import pickle
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opmill.engine.loading import Loaded, finder
from opmill.engine.wire import Program
from opmill_ops.gradients import with_gradients
from opmill_ops.graph import Graph, Port
from opmill_ops.pipeline import build_pipeline
from opmill_ops.runner import Runner
from opmill_ops.steps import Step

# Bounds the memory of long pipelines, whose graphs are some tens of times their pickled size.
_MAX_SOURCE_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class Built:
    graph: Graph
    models: Sequence[Loaded]
    source_bytes: int
    run_ms: float = 0
    """The last batch's time, for each of its runs."""
    retired: bool = False
    """It has left the cache, so the plans of runs that were still queued must be dropped too."""


class Programs:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cache: OrderedDict[tuple[object, ...], Built] = OrderedDict()
        self._source_bytes = 0

    def get(self, program: Program, models: Sequence[Loaded]) -> Built | None:
        if (built := self._cache.get(key := (program, *models))) is not None:
            self._cache.move_to_end(key)
        return built

    def build(self, program: Program, models: Sequence[Loaded]) -> Built:
        built = Built(self._graph(program, models), models, len(program.steps or b""))
        if any(model.evicted for model in models):
            built.retired = True
            return built
        self._cache[(program, *models)] = built
        self._source_bytes += built.source_bytes
        while len(self._cache) > 1 and (
            len(self._cache) > self._runner.limits.max_plans
            or self._source_bytes > _MAX_SOURCE_BYTES
        ):
            self._retire(next(iter(self._cache)))
        return built

    def drop_evicted(self) -> None:
        for key, built in list(self._cache.items()):
            if any(model.evicted for model in built.models):
                self._retire(key)

    def _retire(self, key: tuple[object, ...]) -> None:
        built = self._cache.pop(key)
        built.retired = True
        self._source_bytes -= built.source_bytes
        self._runner.forget(built.graph)

    def _graph(self, program: Program, models: Sequence[Loaded]) -> Graph:
        if program.steps is None:
            graph = models[0].model.graph
            if program.outputs:
                chosen = graph.select(program.outputs)
                # The value to differentiate may need nodes that the chosen outputs don't.
                graph = replace(graph, outputs=chosen.outputs) if program.gradients else chosen
        else:
            graph = build_pipeline(
                [Port(name) for name in program.inputs],
                [Step.model_construct(**fields) for fields in pickle.loads(program.steps)],
                program.outputs,
                models=finder(program.calls, models),
                limits=self._runner.limits,
            )
        return with_gradients(graph, *program.gradients) if program.gradients else graph
