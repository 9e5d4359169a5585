"""An order on its way through the engine, and the replies that it leads to."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from opmill.engine.hub import Peer
from opmill.engine.loading import Loaded
from opmill.engine.messages import Device, RunResult, StreamedStep
from opmill.engine.programs import Built
from opmill.engine.wire import Order, bytes_in, past_limit, timed_out
from opmill.settings import Settings
from opmill.store.catalog import Catalog, Revision
from opmill_ops.errors import DeadlineExceeded, LimitExceeded, OpmillError
from opmill_ops.gradients import GRADIENT_PREFIX
from opmill_ops.padding import Tensors
from opmill_ops.runner import Job, Result
from opmill_ops.stepping import StepResult, run_steps


class Ticket:
    job: Job
    built: Built
    began: float
    alone = False
    """It shared a batch that failed, and now runs with no others."""
    _cancelled = False
    _version: int | None = None
    _trim: Callable[[Tensors], Tensors] | None = None
    _steps: Iterator[tuple[int, StepResult]] | None = None

    def __init__(self, peer: Peer, call_id: int, order: Order, settings: Settings) -> None:
        self.peer = peer
        self.id = call_id
        self.order = order
        self._settings = settings

    def gather(
        self, catalog: Catalog, find: Callable[[Revision], Loaded | None]
    ) -> list[Loaded] | None:
        """The models that the order needs, or None if `find` lacks one."""
        program, models = self.order.program, []
        for call in program.calls:
            revision = catalog.resolve(*call)
            model = find(revision)
            if model and program.steps is None:
                self._version = revision.version
                if model.is_reached_into(program):
                    model = find(revision.unrewritten())
            if model is None:
                return None
            models.append(model)
        return models

    def prepare(self, built: Built, device: Device) -> None:
        order, program = self.order, self.order.program
        inputs: Tensors = order.inputs
        if program.steps is None:
            loaded = built.models[0]
            # Padding was checked for the model's own outputs, and for nothing else.
            if order.mode == "run" and not (program.gradients or loaded.is_reached_into(program)):
                inputs, self._trim = loaded.model.pad(inputs)
        self.built = built
        self.job = Job(built.graph, inputs, device, order.seed, order.deadline)

    def begin(self, now: float) -> None:
        self.began = now
        self.job.deadline = min(self.order.deadline, now + self._settings.max_run_seconds)
        if self._cancelled:
            self.job.cancelled = True

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        if hasattr(self, "job"):
            self.job.cancelled = True

    def overran(self, outcome: object) -> bool:
        """Whether it met the server's limit, rather than its client's."""
        return (
            isinstance(outcome, DeadlineExceeded)
            and not self._cancelled
            and self.job.deadline < self.order.deadline
        )

    def failure(self, error: OpmillError) -> OpmillError:
        if self.overran(error):
            return past_limit("max_run_seconds", self._settings.max_run_seconds).at(**error.fields)
        return timed_out() if isinstance(error, DeadlineExceeded) else error

    def success(
        self, result: Result, profile: dict[str, Any] | None = None
    ) -> RunResult | OpmillError:
        if refusal := self._too_large(result.outputs):
            return refusal
        outputs = dict(self._trim(result.outputs)) if self._trim else result.outputs
        gradients = None
        if wanted := self.order.program.gradients:
            gradients = {
                name: outputs.pop(GRADIENT_PREFIX + name) for name in dict.fromkeys(wanted.wrt)
            }
        return RunResult(
            outputs,
            gradients,
            profile,
            self.job.device,
            self._version,
            result.batch_size,
            (self.began - self.order.sent) * 1e3,
            result.compile_ms,
            result.execute_ms,
        )

    def next_step(self) -> StreamedStep | None:
        if self._steps is None:
            steps = run_steps(self.job, self._settings.limits)
            self._steps = islice(enumerate(steps), self.order.skip, None)
        for index, step in self._steps:
            if refusal := self._too_large(outputs := step.read()):
                raise refusal.at(**step.node.place)
            return StreamedStep(index, step.node.op.name, outputs, step.device, step.ms)
        return None

    def _too_large(self, outputs: Tensors) -> LimitExceeded | None:
        """Refused here, before they are copied to a front end that would only refuse them."""
        if (size := bytes_in(outputs)) <= (allowed := self._settings.max_reply_bytes):
            return None
        return LimitExceeded(
            f"The outputs have {size:,} bytes, and max_reply_bytes is {allowed:,}.",
            limit="max_reply_bytes",
        )
