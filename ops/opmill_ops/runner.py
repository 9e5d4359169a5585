"""Run jobs: together where they can share a batch, and side by side where they can't."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.batching import batch_size
from opmill_ops.errors import Invalid, LimitExceeded, OpmillError
from opmill_ops.graph import Graph
from opmill_ops.jobs import Job, Result
from opmill_ops.launch import Launch
from opmill_ops.limits import Limits
from opmill_ops.plans import Builder, Plans
from opmill_ops.staging import staging_factory
from opmill_ops.trace import Run

__all__ = ["Job", "Launch", "Result", "Runner"]

# On a CPU, stacking inputs larger than this costs more than a batch saves.
MAX_CPU_BATCHED_BYTES = 1 << 17


@dataclass(slots=True)
class _History:
    """What runs of one batch key have shown."""

    peak_bytes: int
    # The largest batch that is worth trying.
    batch_limit: int


class Runner:
    """Owns the plans of one thread."""

    def __init__(
        self, limits: Limits, *, compile_at_once: bool = False, builder: Builder | None = None
    ) -> None:
        self.limits = limits
        self._plans = Plans(limits.max_plans, compile_at_once=compile_at_once, builder=builder)
        self._history: OrderedDict[Any, _History] = OrderedDict()
        self._new_staging = staging_factory()
        self.stats = self._plans.stats

    def run(self, job: Job) -> Result:
        (result,) = self.launch([job]).finish()
        if isinstance(result, OpmillError):
            raise result
        return result

    def launch(self, jobs: Sequence[Job]) -> Launch:
        """Start the jobs, and return without waiting for the device where the graphs allow."""
        launch = Launch(jobs, self._new_staging)
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.batch_key, []).append(job)
        for key, group in groups.items():
            while group:
                history = self._history.get(key)
                size = batch_size(min(len(group), history.batch_limit)) if history else 1
                if size == 1:
                    self._start_one(group[0], launch)
                elif history and not self._start_batch(group[:size], history, launch):
                    continue
                del group[:size]
        launch.submit()
        return launch

    def room_for(self, job: Job) -> int:
        """How many jobs like this one fit one launch's memory: 1 until one has run."""
        history = self._history.get(job.batch_key)
        return max(1, self.limits.max_run_bytes // max(1, history.peak_bytes)) if history else 1

    def forget(self, graph: Graph) -> None:
        """Drop the plans that the jobs of this graph left."""
        self._plans.forget(graph)
        for key in [key for key in self._history if key[0] is graph]:
            del self._history[key]

    def close(self) -> None:
        """Free MLX's state for this thread, which aborts the process if it is left to the exit."""
        self._plans = Plans(0)
        self._history.clear()
        mx.clear_streams()

    def _start_one(self, job: Job, launch: Launch) -> None:
        run = None
        try:
            # Jobs of one key have the same dtypes and shapes.
            if job.batch_key not in self._history:
                job.check_inputs(self.limits)
            run, scope = job.start(self.limits, self._plans, launch.staging(job).send)
            input_bytes = run.live_bytes
            launch.add([job], self._plans.execute(job.graph, scope, run, set()), run)
        except OpmillError as error:
            launch.fail(job, _first_fault(run) or error.with_traceback(None))
        else:
            self._note(job, run, input_bytes)

    def _note(self, job: Job, run: Run, input_bytes: int) -> None:
        key = job.batch_key
        if key in self._history:
            self._history.move_to_end(key)
        elif isinstance(key, tuple):
            worthwhile = input_bytes > 0 and (run.on_gpu or input_bytes <= MAX_CPU_BATCHED_BYTES)
            batches = worthwhile and bool(job.graph.nodes) and not job.graph.is_random
            limit = self.limits.max_run_bytes // run.peak_bytes if batches else 1
            self._history[key] = _History(run.peak_bytes, limit)
            if len(self._history) > self.limits.max_plans:
                self._history.popitem(last=False)

    def _start_batch(self, jobs: list[Job], history: _History, launch: Launch) -> bool:
        """False if these jobs can't share a plan. The history then says what to try next."""
        graph, inputs = jobs[0].graph, jobs[0].inputs
        run = Run(self.limits, jobs[0].device == "gpu", root=graph, batch_size=len(jobs))
        scope: dict[str, Any] = {
            port.name: launch.staging(jobs[0]).send_stacked([job.inputs[port.name] for job in jobs])  # type: ignore[misc]
            if port.name in inputs
            else None
            for port in graph.inputs
        }
        try:
            if self._plans.advance(graph, 0, scope, set(), run) == len(graph.nodes):
                launch.add(jobs, [scope[port.name] for port in graph.outputs], run)
                return True
            history.batch_limit = 1
        except LimitExceeded:
            history.batch_limit = len(jobs) // 2
        except Exception:
            # Each job has run alone before, so it is only the batch that MLX can't express.
            history.batch_limit = 1
        return False


def _first_fault(run: Run | None) -> Invalid | None:
    """An earlier guard's verdict, which is the real cause of an error that follows it."""
    try:
        if run:
            run.raise_faults()
    except Invalid as fault:
        return fault
    return None
