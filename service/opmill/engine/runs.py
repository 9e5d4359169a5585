"""The thread that runs requests. It reads its own sockets, so a request changes thread nowhere."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from opmill.engine.blame import RUNS, Pulse
from opmill.engine.channel import Message
from opmill.engine.hub import Hub, Peer
from opmill.engine.loading import Loaded
from opmill.engine.messages import Device
from opmill.engine.models import Models
from opmill.engine.programs import Programs
from opmill.engine.supervisor import Boot
from opmill.engine.tickets import Ticket
from opmill.engine.trouble import as_reply
from opmill.engine.turns import Turns
from opmill.engine.wire import Order, Signal
from opmill_ops.batching import batch_size
from opmill_ops.device import release_memory, resolve_device
from opmill_ops.errors import OpmillError
from opmill_ops.plans import Builder
from opmill_ops.runner import Launch, Result, Runner
from opmill_ops.stepping import profile

# Other models wait while a batch runs, so slow runs make small batches.
_BATCH_MS = 500
# A lone client often asks again at once, and a core that has slept is slow to start. Under load the
# front ends need that core more.
_AWAKE_SECONDS = 0.002

_resolve_device = cache(resolve_device)


class _Flight(NamedTuple):
    tickets: list[Ticket]
    launch: Launch


class Runs(Hub):
    def __init__(self, boot: Boot, device: Device, models: Models, builder: Builder | None) -> None:
        super().__init__(boot.work)
        self.tickets: dict[int, Ticket] = {}
        self.queue: Turns[Ticket] = Turns()
        self.runner = Runner(boot.settings.limits, builder=builder)
        self.run_count = self.batch_count = self._last_batch_size = 0
        self._settings = boot.settings
        self._blame = boot.blame
        self._device = device
        self._models = models
        self._programs = Programs(self.runner)
        self._pulse = Pulse(boot.pulse, RUNS)
        self._flight: _Flight | None = None
        self._replies: dict[Peer, list[Message]] = {}
        self._has_garbage = False
        self._cancelled: OrderedDict[int, None] = OrderedDict()

    def serve(self) -> None:
        while True:
            if self._flight or self.queue.places or self._has_garbage:
                self.poll(0)
            else:
                self.wait(_AWAKE_SECONDS if self._last_batch_size == 1 else 0)
            self._flush()
            self._run(self.queue.take(self._how_many))
            if self._has_garbage:
                self._has_garbage = False
                release_memory()

    def release(self) -> None:
        """From the loader: give back the memory that it has let go."""

        def collect() -> None:
            self._programs.drop_evicted()
            self._has_garbage = True

        self.post(collect)

    def cancel(self, call_id: int) -> None:
        """From the control thread, which may hear of it before this one has read the order."""
        self._cancelled[call_id] = None
        if len(self._cancelled) > 2 * self._settings.max_queue_length:
            self._cancelled.popitem(last=False)
        if ticket := self.tickets.get(call_id):
            ticket.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """From the loader: keep this thread idle, so that a crash can have only one cause."""
        idle, resume = threading.Event(), threading.Event()

        def pause() -> None:
            self._land()
            idle.set()
            resume.wait()

        self.post(pause)
        idle.wait()
        try:
            yield
        finally:
            resume.set()

    def received(self, peer: Peer, call_id: int, body: object) -> None:
        if isinstance(body, Order):
            self.tickets[call_id] = ticket = Ticket(peer, call_id, body, self._settings)
            if call_id in self._cancelled:
                ticket.cancel()
            self._admit(ticket, None)
        elif body is Signal.CANCEL:
            self._drop(call_id)
        elif call_id in self.tickets:
            self._enqueue(self.tickets[call_id])
        else:
            self._replies.setdefault(peer, []).append((call_id, Signal.LOST))

    def left(self, peer: Peer) -> None:
        for ticket in [ticket for ticket in self.tickets.values() if ticket.peer is peer]:
            self._drop(ticket.id)

    def _drop(self, call_id: int) -> None:
        if ticket := self.tickets.pop(call_id, None):
            ticket.cancel()
            self.queue.discard(ticket)

    def _admit(self, ticket: Ticket, models: Sequence[Loaded] | None) -> None:
        """Queue an order, or first have the loader fetch its models and come back here."""
        order, program = ticket.order, ticket.order.program
        try:
            if self._blame.verdicts and (verdict := self._blame.verdict(ticket.id)):
                raise verdict
            models = models or ticket.gather(self._models.catalog, self._models.get)
            if models is None:
                self._models.submit(partial(self._fetch, ticket))
                return
            if (built := self._programs.get(program, models)) is None:
                self._mark([ticket])
                built = self._programs.build(program, models)
                self._mark()
            is_default = order.device in (None, "auto")
            ticket.prepare(built, self._device if is_default else _resolve_device(order.device))
        except Exception as error:
            self._answer(ticket, as_reply(error, self._device))
            self._mark()
        else:
            self._enqueue(ticket)

    def _fetch(self, ticket: Ticket) -> None:
        """Runs on the loader."""

        def resume() -> None:
            if ticket.id in self.tickets:
                self._admit(ticket, models)

        try:
            if ticket.id in self.tickets:
                self._models.catalog.refresh()
                models = ticket.gather(self._models.catalog, self._models.require)
                self.post(resume)
        except OpmillError as error:
            self.post(partial(self._answer, ticket, as_reply(error, self._device)))

    def _enqueue(self, ticket: Ticket) -> None:
        order = ticket.order
        lane = order.program.calls[0].name if order.program.calls else None
        if ticket.id in self._blame.suspects:
            self._models.submit(partial(self._try_suspect, ticket))
        elif ticket.alone or order.mode != "run":
            self.queue.put(ticket, lane, ticket)
        elif order.group is not None:
            self.queue.put(ticket, None, order.group)
        else:
            self.queue.put(ticket, lane, ticket.job.batch_key)

    def _try_suspect(self, ticket: Ticket) -> None:
        """Runs on the loader, only to keep it idle while the suspect has the engine to itself."""
        done = threading.Event()

        def run_alone() -> None:
            self._land()
            if ticket.id in self.tickets:
                self._run([ticket])
                self._land()
            done.set()

        self.post(run_alone)
        done.wait()

    def _how_many(self, oldest: Ticket, waiting: int) -> int:
        if waiting == 1 or oldest.order.group is not None:
            return min(waiting, self._settings.max_batch_requests)
        room = min(self._settings.max_batch_size, self.runner.room_for(oldest.job))
        affordable = _BATCH_MS / oldest.built.run_ms if oldest.built.run_ms else room
        return batch_size(int(min(waiting, room, affordable)))

    def _run(self, tickets: list[Ticket]) -> None:
        """Start these, and finish the batch before them."""
        flight = self._flight
        # Overlap only batches of one graph: another might compile or loop for long, and keep
        # finished answers waiting.
        if flight and not (tickets and tickets[0].built is flight.tickets[0].built):
            self._land()
        if not tickets:
            return
        now = time.monotonic()
        for ticket in tickets:
            ticket.begin(now)
        if tickets[0].order.mode != "run":
            self._land()
            self._step(tickets[0])
            return
        self._mark(tickets)
        try:
            started = _Flight(tickets, self.runner.launch([ticket.job for ticket in tickets]))
        except Exception as error:
            self._fail(tickets, error)
            self._land()
            return
        self._land(started)

    def _land(self, successor: _Flight | None = None) -> None:
        """Finish and answer the batch in flight, if there is one."""
        flight, self._flight = self._flight, successor
        if flight:
            self._mark(flight.tickets)
            try:
                outcomes = flight.launch.finish()
            except Exception as error:
                self._fail(flight.tickets, error)
            else:
                self.batch_count += 1
                self._last_batch_size = len(outcomes)
                for ticket, outcome in zip(flight.tickets, outcomes, strict=True):
                    self._conclude(ticket, outcome, among=len(outcomes))
        if flight or not successor:
            self._mark()
            self._flush()

    def _conclude(self, ticket: Ticket, outcome: Result | OpmillError, *, among: int) -> None:
        if isinstance(outcome, Result):
            self.run_count += 1
            ticket.built.run_ms = outcome.execute_ms / among
            self._answer(ticket, ticket.success(outcome))
        elif among > 1 and ticket.overran(outcome):
            self._run_again(ticket)  # another of the batch may have used up the time
        else:
            self._answer(ticket, ticket.failure(outcome))

    def _fail(self, tickets: list[Ticket], error: Exception) -> None:
        reply = as_reply(error, tickets[0].job.device)
        for ticket in tickets:
            if len(tickets) > 1:
                self._run_again(ticket)
            else:
                self._answer(ticket, ticket.failure(reply))

    def _run_again(self, ticket: Ticket) -> None:
        if ticket.id in self.tickets:
            ticket.alone = True
            self._enqueue(ticket)

    def _step(self, ticket: Ticket) -> None:
        """A profiled run, or a stream's next step."""
        self._mark([ticket])
        try:
            if ticket.order.mode == "profile":
                self._answer(ticket, ticket.success(*profile(ticket.job, self.runner.limits)))
            elif (step := ticket.next_step()) is None:
                self._answer(ticket, None)
            else:
                self._replies.setdefault(ticket.peer, []).append((ticket.id, step))
        except Exception as error:
            self._fail([ticket], error)
        self._mark()
        self._flush()

    def _mark(self, tickets: Sequence[Ticket] = ()) -> None:
        """Tell the supervisor of these and of the batch in flight."""
        flying = self._flight.tickets if self._flight else ()
        self._pulse.mark([ticket.id for ticket in (*tickets, *flying)])

    def _answer(self, ticket: Ticket, reply: object) -> None:
        if self.tickets.get(ticket.id) is ticket:
            del self.tickets[ticket.id]
            self._replies.setdefault(ticket.peer, []).append((ticket.id, reply))
        if hasattr(ticket, "built") and ticket.built.retired:
            self.runner.forget(ticket.built.graph)
            self._has_garbage |= any(model.evicted for model in ticket.built.models)

    def _flush(self) -> None:
        while self._replies:
            peer, messages = self._replies.popitem()
            peer.send(messages)
