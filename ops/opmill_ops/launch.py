"""Work that has been handed to the device, and the reading of its results."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.errors import OpmillError
from opmill_ops.jobs import Job, Result
from opmill_ops.modes import on_device
from opmill_ops.staging import Staging
from opmill_ops.tensors import Quantized
from opmill_ops.trace import Fault, Run
from opmill_ops.values import Value, bytes_in, evaluate


@dataclass(slots=True)
class _Started:
    """The lazy outputs of one job, or of one batch."""

    jobs: Sequence[Job]
    outputs: list[Callable[[], Any]]
    faults: list[Fault]
    verdicts: Callable[[], Any] | None
    compile_seconds: float

    def read(self, execute_ms: float) -> list[Result | OpmillError]:
        size, compile_ms = len(self.jobs), self.compile_seconds * 1e3
        names = [port.name for port in self.jobs[0].graph.outputs]
        outputs = [read() for read in self.outputs]
        rows = [outputs] if size == 1 else [[_row(v, i) for v in outputs] for i in range(size)]
        results: list[Result | OpmillError] = [
            Result(dict(zip(names, row, strict=True)), compile_ms, execute_ms, size) for row in rows
        ]
        if self.verdicts is not None and (failed := self.verdicts()).any():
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

    def __init__(self, jobs: Sequence[Job], new_staging: Callable[[bool], Staging]) -> None:
        self._jobs = jobs
        self._began = time.perf_counter()
        self._new_staging = new_staging
        self._stagings: dict[str, Staging] = {}
        self._started: list[_Started] = []
        self._results: dict[Job, Result | OpmillError] = {}
        self._held_bytes = 0

    def staging(self, job: Job) -> Staging:
        if job.device not in self._stagings:
            self._stagings[job.device] = self._new_staging(job.device == "gpu")
        return self._stagings[job.device]

    def add(self, jobs: Sequence[Job], outputs: list[Value], run: Run) -> None:
        # All outputs of a launch are held at once.
        held_bytes = self._held_bytes + bytes_in(outputs)
        run.limits.check("max_run_bytes", held_bytes, "The outputs need {} bytes")
        self._held_bytes = held_bytes
        fetch, verdicts = self.staging(jobs[0]).fetch, None
        if run.faults:
            with on_device(run.on_gpu):
                verdicts = fetch(mx.stack([fault.failed for fault in run.faults]))
        readers = [fetch(value) for value in outputs]
        self._started.append(_Started(jobs, readers, run.faults, verdicts, run.compile_seconds))

    def fail(self, job: Job, error: OpmillError) -> None:
        self._results[job] = error

    @property
    def _pending(self) -> list[mx.array]:
        return [array for staging in self._stagings.values() for array in staging.pending]

    def submit(self) -> None:
        evaluate(self._pending, wait=False)

    def finish(self) -> list[Result | OpmillError]:
        """Wait for the device. The results are in the order of the jobs."""
        evaluate(self._pending)
        compiling = sum([started.compile_seconds for started in self._started])
        execute_ms = (time.perf_counter() - self._began - compiling) * 1e3
        for started in self._started:
            self._results.update(zip(started.jobs, started.read(execute_ms), strict=True))
        return [self._results[job] for job in self._jobs]
