"""A front end's connections to the engine, and the calls that it has not answered yet.

Inference is pure, so when the engine dies those calls are simply sent to the next one.
"""

import asyncio
import itertools
import math
import os
import secrets
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opmill.engine.channel import Codec, Message, widen
from opmill.engine.shared_memory import ARENA_BYTES, anonymous_file
from opmill.engine.wire import CONTROL, WORK, Signal, timed_out
from opmill.faults import Unavailable
from opmill_ops.errors import OpmillError

_PATIENCE_SECONDS = 60
_CATCH_UP_SECONDS = 10
# A last resort, for deaths that the supervisor can't pin on any call.
_MAX_RESENDS = 25


class Call(asyncio.Future[Any]):
    """A reply to come. Cancelling it stops the work."""

    link: "Link"
    id: int
    route: str
    body: object
    nbytes: int
    resent = 0
    timer: asyncio.TimerHandle | None = None

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.link.abandon(self.id)
        return super().cancel(msg)


class _Connection(asyncio.Protocol):
    def __init__(self, link: "Link", codec: Codec, lost: asyncio.Future[None]) -> None:
        self._link, self._codec, self._lost = link, codec, lost
        self._outbox: dict[int, object] = {}
        self._paused = False

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._lost.done():
            self._lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._link.deliver(self._codec.decode(data))

    def send(self, call_id: int, body: object) -> None:
        """All that one turn of the event loop sends goes out together. A later message for
        the same call replaces one that has not gone yet."""
        if not self._outbox:
            self._link.loop.call_soon(self._flush)
        self._outbox[call_id] = body

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush()

    def _flush(self) -> None:
        if self._outbox and not self._paused and not self.transport.is_closing():
            messages = list(self._outbox.items())
            self._outbox.clear()
            self.transport.write(self._codec.encode(messages))


class Link:
    def __init__(self, address: Path) -> None:
        self.loop = asyncio.get_running_loop()
        self.ready = asyncio.Event()
        self.calls: dict[int, Call] = {}
        self.nbytes = 0
        self._address = address
        # The supervisor and the engine tell calls apart by id, whichever front end made them.
        self._ids = itertools.count(secrets.randbits(62) + 1)
        self._connections: dict[str, _Connection] = {}
        self._hello: asyncio.Future[None] = self.loop.create_future()
        self._keeper = self.loop.create_task(self._stay_connected())

    def new_id(self) -> int:
        return next(self._ids)

    def call(
        self,
        route: str,
        body: object,
        nbytes: int = 0,
        deadline: float = math.inf,
        call_id: int | None = None,
    ) -> Call:
        call = Call(loop=self.loop)
        call.link, call.route, call.body, call.nbytes = self, route, body, nbytes
        call.id = call_id or next(self._ids)
        if deadline != math.inf:
            call.timer = self.expire_at(deadline, call.id)
        self.calls[call.id] = call
        self.nbytes += nbytes
        if self._connections:
            self._connections[route].send(call.id, body)
        return call

    def expire_at(self, deadline: float, call_id: int) -> asyncio.TimerHandle:
        return self.loop.call_later(deadline - time.monotonic(), self._expire, call_id)

    def notify(self, body: object) -> None:
        """Send what needs no answer, and may be lost."""
        if self._connections:
            self._connections[CONTROL].send(self.new_id(), body)

    def deliver(self, messages: list[Message]) -> None:
        for call_id, reply in messages:
            if (call := self._settle(call_id)) is None:
                if reply is Signal.HELLO:
                    self._hello.set_result(None)
            elif isinstance(reply, OpmillError):
                call.set_exception(reply)
            else:
                call.set_result(reply)

    def abandon(self, call_id: int) -> None:
        self._settle(call_id)
        for connection in self._connections.values():
            connection.send(call_id, Signal.CANCEL)

    async def close(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._fail_all("The server is shutting down. Try again.")

    def _settle(self, call_id: int) -> Call | None:
        if (call := self.calls.pop(call_id, None)) is not None:
            self.nbytes -= call.nbytes
            call.body = None
            if call.timer:
                call.timer.cancel()
        return call

    def _expire(self, call_id: int) -> None:
        self.deliver([(call_id, timed_out())])
        self.abandon(call_id)

    def _fail_all(self, detail: str) -> None:
        self.deliver([(call_id, Unavailable(detail)) for call_id in self.calls])

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._serve_one_engine()
            except OSError:
                self._fail_all("The engine can't be reached. Try again.")
                await asyncio.sleep(0.5)

    async def _serve_one_engine(self) -> None:
        lost: asyncio.Future[None] = self.loop.create_future()
        self._hello = self.loop.create_future()
        connections: dict[str, _Connection] = {}
        try:
            connections[CONTROL] = await self._connect(CONTROL, lost)
            while not await _first_of([self._hello, lost], _PATIENCE_SECONDS):
                self._fail_all("The engine has stopped and does not start again. Try again later.")
            connections[WORK] = await self._connect(WORK, lost)
            self._connections = connections
            self._resend()
            # Not ready until the calls that the last engine left have had their turn.
            backlog = asyncio.gather(*self.calls.values(), return_exceptions=True)
            await _first_of([backlog, lost], _CATCH_UP_SECONDS)
            del backlog
            if not lost.done():
                self.ready.set()
            await lost
        finally:
            self.ready.clear()
            self._connections = {}
            for connection in connections.values():
                connection.transport.abort()

    def _resend(self) -> None:
        for call in list(self.calls.values()):
            call.resent += 1
            if call.resent > _MAX_RESENDS:
                self.deliver(
                    [(call.id, Unavailable("The engine keeps stopping. Try again later."))]
                )
            else:
                self._connections[call.route].send(call.id, call.body)

    async def _connect(self, route: str, lost: asyncio.Future[None]) -> _Connection:
        connection = socket.socket(socket.AF_UNIX)
        arenas = [anonymous_file(ARENA_BYTES) for _ in range(2 if route == WORK else 0)]
        try:
            widen(connection)
            connection.setblocking(False)
            await self.loop.sock_connect(connection, str(self._address / route))
            socket.send_fds(connection, [b"\0"], arenas[::-1])
            protocol = _Connection(self, Codec(arenas), lost)
            await self.loop.create_unix_connection(lambda: protocol, sock=connection)
        except BaseException:
            connection.close()
            raise
        finally:
            for arena in arenas:
                os.close(arena)
        return protocol


async def _first_of(futures: Sequence[asyncio.Future[Any]], seconds: float) -> bool:
    done, _ = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)
