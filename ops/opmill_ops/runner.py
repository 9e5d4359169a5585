"""Run jobs: together where they can share a batch, and side by side where they can't."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.batching import batch_size
from opmill_ops.errors import Invalid, LimitExceeded, OpmillError
from opmill_ops.graph import Graph
from opmill_ops.jobs import Job, Result
from opmill_ops.limits import Limits
from opmill_ops.plan import Plans
from opmill_ops.tensors import Quantized
from opmill_ops.trace import Fault, Run
from opmill_ops.transfer import stack_to_device, to_host
from opmill_ops.values import Value, arrays_in, bytes_in, map_arrays

__all__ = ["Job", "Launch", "Result", "Runner"]

# On a CPU, stacking inputs larger than this costs more than a batch saves.
MAX_CPU_BATCHED_BYTES = 1 << 17


@dataclass(slots=True)
class _Started:
    """The lazy outputs of one job, or of one batch."""

    jobs: Sequence[Job]
    outputs: list[Value]
    faults: list[Fault]
    verdicts: mx.array | None
    compile_seconds: float

    def read(self, execute_ms: float) -> list[Result | OpmillError]:
        size, compile_ms = len(self.jobs), self.compile_seconds * 1e3
        names = [port.name for port in self.jobs[0].graph.outputs]
        outputs = [to_host(value) for value in self.outputs]
        rows = [outputs] if size == 1 else [[_row(v, i) for v in outputs] for i in range(size)]
        results: list[Result | OpmillError] = [
            Result(dict(zip(names, row, strict=True)), compile_ms, execute_ms, size) for row in rows
        ]
        if self.verdicts is not None and (failed := to_host(self.verdicts)).any():
            for index, own in enumerate(failed.reshape(-1, size).T):
                if own.any():
                    results[index] = self.faults[own.argmax()].error()
        return results


def _row(value: Any, index: int) -> Any:
    if isinstance(value, Quantized):
        parts = (value.values, value.scale, value.zero_point)
        values, scale, zero_point = (part[index, ...] for part in parts)
        return Quantized(values, scale, zero_point, value.axis)
    if isinstance(value, list):
        return [_row(item, index) for item in value]
    return None if value is None else value[index, ...]


class Launch:
    """Jobs that the device is working on."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self._began = time.perf_counter()
        self._started: list[_Started] = []
        self._arrays: list[mx.array] = []
        self._results: dict[Job, Result | OpmillError] = {}
        self.held_bytes = 0

    def add(self, jobs: Sequence[Job], outputs: list[Value], run: Run) -> None:
        with mx.stream(mx.gpu if run.on_gpu else mx.cpu):
            outputs = [map_arrays(_contiguous, value) for value in outputs]
            verdicts = mx.stack([fault.failed for fault in run.faults]) if run.faults else None
        # All outputs of a launch are held at once.
        held_bytes = self.held_bytes + bytes_in(outputs)
        run.limits.check("max_run_bytes", held_bytes, "The outputs need {} bytes")
        self.held_bytes = held_bytes
        self._arrays += arrays_in([*outputs, verdicts])
        self._started.append(_Started(jobs, outputs, run.faults, verdicts, run.compile_seconds))

    def fail(self, job: Job, error: OpmillError) -> None:
        self._results[job] = error

    def submit(self) -> None:
        mx.async_eval(self._arrays)

    def finish(self) -> list[Result | OpmillError]:
        """Wait for the device. The results are in the order of the jobs."""
        mx.eval(self._arrays)
        compiling = sum([started.compile_seconds for started in self._started])
        execute_ms = (time.perf_counter() - self._began - compiling) * 1e3
        for started in self._started:
            self._results.update(zip(started.jobs, started.read(execute_ms), strict=True))
        return [self._results[job] for job in self._jobs]


def _contiguous(array: mx.array) -> mx.array:
    return mx.contiguous(array, stream=mx.cpu if array.dtype == mx.float64 else None)


@dataclass(slots=True)
class _History:
    """What runs of one batch key have shown."""

    peak_bytes: int
    # The largest batch that is worth trying.
    batch_limit: int


class Runner:
    """Owns the plans of one thread."""

    def __init__(self, limits: Limits, *, compile_at_once: bool = False) -> None:
        self.limits = limits
        self._plans = Plans(limits.max_plans, compile_at_once=compile_at_once)
        self._history: OrderedDict[Any, _History] = OrderedDict()
        self.stats = self._plans.stats

    def run(self, job: Job) -> Result:
        (result,) = self.launch([job]).finish()
        if isinstance(result, OpmillError):
            raise result
        return result

    def launch(self, jobs: Sequence[Job]) -> Launch:
        """Start the jobs, and return without waiting for the device where the graphs allow."""
        launch = Launch(jobs)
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
        """Drop the plans of a graph, and of the graphs that call it."""
        graphs = set(graph.walk())
        self._plans.forget(graphs)
        for key in [key for key in self._history if not graphs.isdisjoint(key[0].walk())]:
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
            run, scope = job.start(self.limits, self._plans)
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
        run = Run(self.limits, jobs[0].device == "gpu", batch_size=len(jobs))
        scope: dict[str, Any] = {
            port.name: stack_to_device([job.inputs[port.name] for job in jobs])  # type: ignore[misc]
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
