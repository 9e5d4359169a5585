"""The one way from a front end to the engine and the store."""

import asyncio
import math
import pickle
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, cast

from opmill.engine.link import Link
from opmill.engine.management import Management
from opmill.engine.messages import RunRequest, RunResult, Statistics, StreamedStep
from opmill.engine.supervisor import Supervisor
from opmill.engine.wire import (
    CONTROL,
    WORK,
    Order,
    Program,
    Signal,
    bytes_in,
    past_limit,
    timed_out,
)
from opmill.faults import Overloaded
from opmill.settings import Settings
from opmill.store.manifest import Reference
from opmill.store.pipelines import called_models
from opmill_ops.errors import DeadlineExceeded, NotFound, OpmillError

# The event loop's timers count whole milliseconds, and so can be early.
_TIMER_SLACK = 0.01


class Engine(Management):
    """Use it as `async with Engine(settings) as engine`. Its methods raise OpmillError, and
    cancelling their caller drops or stops the work."""

    def __init__(self, settings: Settings, address: Path | None = None) -> None:
        """With no `address` it starts and supervises an engine process of its own."""
        super().__init__(settings)
        self._address = address
        self._resources = AsyncExitStack()
        self._is_open = False
        self._streams = 0
        self._statistics = Statistics(*[0] * len(Statistics._fields))
        self._queue_length = math.ceil(settings.max_queue_length / settings.workers)
        self._queue_bytes = math.ceil(settings.max_queue_bytes / settings.workers)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if (address := self._address) is None:
                supervisor = Supervisor(self.settings)
                await asyncio.to_thread(stack.enter_context, supervisor)
                address = supervisor.address
            self.runtime_dir = address
            self._link = Link(address)
            stack.push_async_callback(self._link.close)
            self._statistics = await self._link.call(CONTROL, Signal.STATISTICS)
            await self._link.ready.wait()
            self._resources = stack.pop_all()
        self._is_open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._is_open = False
        await self._resources.aclose()

    @property
    def ready(self) -> bool:
        return self._is_open and self._link.ready.is_set()

    def newest_key(self, name: str) -> int:
        """Changes whenever the model's newest version does. It loads nothing."""
        return self._catalog.resolve(name).key

    def check_room(self, nbytes: int = 0, count: int = 1) -> None:
        """Raise Overloaded if the queue is full. An empty queue takes whatever the limits allow."""
        link = self._link
        if link.calls and len(link.calls) + count > self._queue_length:
            raise self._full("max_queue_length")
        if link.nbytes and link.nbytes + nbytes > self._queue_bytes:
            raise self._full("max_queue_bytes")

    async def run(self, request: RunRequest) -> RunResult:
        order, nbytes = self._order(request, "profile" if request.profile else "run")
        self.check_room(nbytes)
        return await self._result(request, self._link.call(WORK, order, nbytes, order.deadline))

    async def batch(self, requests: Sequence[RunRequest]) -> list[RunResult | OpmillError]:
        """Evaluate the runs together. One that fails, fails alone."""
        group = self._link.new_id()
        orders = [
            self._order(each, "profile" if each.profile else "run", group) for each in requests
        ]
        self.check_room(sum(nbytes for _, nbytes in orders), len(orders))
        calls = [self._link.call(WORK, order, nbytes, order.deadline) for order, nbytes in orders]
        results = await asyncio.gather(
            *(
                self._result(request, call) if request.follows_newest else call
                for request, call in zip(requests, calls, strict=True)
            ),
            return_exceptions=True,
        )
        return cast("list[RunResult | OpmillError]", results)

    async def stream(self, request: RunRequest) -> AsyncGenerator[StreamedStep, None]:
        """Use with `contextlib.aclosing`. A bad pipeline raises at the first `anext`.

        The engine stays at most one step ahead of the caller.
        """
        link, settings = self._link, self.settings
        order, nbytes = self._order(request, "stream")
        self.check_room(nbytes)
        if self._streams * settings.workers >= settings.max_streams:
            raise self._full("max_streams")
        if order.seed is None:
            # A restart runs the stream again up to where it was, which needs the same noise.
            order = order._replace(seed=secrets.randbits(63))
        deadline = min(order.deadline, order.sent + settings.max_run_seconds)
        call = link.call(WORK, order)
        self._streams += 1
        link.nbytes += nbytes
        # A client that has stopped reading must not keep its tensors in the engine for ever.
        expiry = link.expire_at(deadline, call.id)
        try:
            while (step := await call) is not None:
                if step is Signal.LOST:
                    if time.monotonic() >= deadline - _TIMER_SLACK:
                        raise timed_out()
                    call = link.call(WORK, order, call_id=call.id)
                else:
                    order = order._replace(skip=order.skip + 1)
                    call = link.call(WORK, Signal.NEXT, call_id=call.id)
                    yield step
        except DeadlineExceeded:
            if deadline < order.deadline:
                raise past_limit("max_run_seconds", settings.max_run_seconds) from None
            raise
        finally:
            expiry.cancel()
            self._streams -= 1
            link.nbytes -= nbytes
            call.cancel()
            link.abandon(call.id)

    async def device_info(self) -> dict[str, Any]:
        """`describe_device()`, with "device": the default for requests."""
        info: dict[str, Any] = await self._link.call(CONTROL, Signal.DEVICE)
        return info

    async def statistics(self) -> Statistics:
        """Never waits for a restart: while the engine is down it gives the last figures."""
        if self.ready:
            with suppress(OpmillError):
                deadline = time.monotonic() + 1
                self._statistics = await self._link.call(CONTROL, Signal.STATISTICS, 0, deadline)
        return self._statistics

    async def _result(self, request: RunRequest, call: Awaitable[RunResult]) -> RunResult:
        try:
            return await call
        except NotFound:
            if not request.follows_newest:
                raise
        return await self.run(replace(request, version=None, follows_newest=False))

    def _order(
        self,
        request: RunRequest,
        mode: Literal["run", "profile", "stream"],
        group: int | None = None,
    ) -> tuple[Order, int]:
        """The order, and the bytes that it holds while it waits."""
        inputs = dict(request.inputs)
        nbytes = bytes_in(inputs)
        outputs = tuple(request.outputs) if request.outputs else None
        if request.model is None:
            steps = pickle.dumps([step.__dict__ for step in request.steps])
            nbytes += len(steps)
            calls = called_models(request.steps)
            program = Program(calls, steps, tuple(inputs), outputs, request.gradients)
        else:
            calls = (Reference(request.model, request.version),)
            program = Program(calls, None, (), outputs, request.gradients)
        now = time.monotonic()
        deadline = math.inf if request.timeout_ms is None else now + request.timeout_ms / 1e3
        order = Order(program, inputs, request.device, request.seed, now, deadline, mode, group)
        return order, nbytes

    def _full(self, limit: str) -> Overloaded:
        return Overloaded(
            f"The server is busy: {limit} is {getattr(self.settings, limit):,}. Try again shortly.",
            limit=limit,
        )
