"""The engine's end of the connections: one thread's sockets, and a way for others to wake it."""

import os
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from opmill.engine.channel import Codec, Message, widen
from opmill.engine.trouble import as_reply


class Peer:
    """A connection from a front end. Any thread may send on it."""

    def __init__(self, connection: socket.socket, codec: Codec) -> None:
        self.connection = connection
        self.codec = codec
        self._sending = threading.Lock()

    def send(self, messages: list[Message]) -> None:
        try:
            with self._sending, suppress(OSError):  # the next read finds out that it has gone
                self.connection.sendall(self.codec.encode(messages))
        except Exception as error:
            # Such as no memory for a large reply, which must not cost the others theirs.
            for message in messages:
                self.send([message if len(messages) > 1 else (message[0], as_reply(error, "cpu"))])

    def close(self) -> None:
        with self._sending:
            self.connection.close()


class Hub:
    """Subclasses say what messages mean; `poll` calls them on its own thread."""

    def __init__(self, listener: int) -> None:
        self._listener = socket.socket(fileno=listener)
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._posted: deque[Callable[[], None]] = deque()
        self._buffer = memoryview(bytearray(1 << 20))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._bell, selectors.EVENT_READ, self._run_posted)

    def joined(self, peer: Peer) -> None:
        """A front end has connected."""

    def left(self, peer: Peer) -> None:
        """A front end has gone."""

    def received(self, peer: Peer, call_id: int, body: object) -> None:
        raise NotImplementedError

    def post(self, action: Callable[[], None]) -> None:
        """From any thread: call `action` on the hub's."""
        self._posted.append(action)
        with suppress(BlockingIOError):  # it is ringing already
            self._clapper.send(b"\0")

    def poll(self, timeout: float | None) -> bool:
        """Handle what has come, and say if anything had."""
        events = self._selector.select(timeout)
        for key, _ in events:
            key.data()
        return bool(events)

    def wait(self, awake_seconds: float = 0) -> None:
        """Poll until something comes, at first without sleeping."""
        until = time.monotonic() + awake_seconds
        while not self.poll(0 if time.monotonic() < until else None):
            pass

    def _run_posted(self) -> None:
        self._bell.recv_into(self._buffer)
        while self._posted:
            self._posted.popleft()()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        try:
            widen(connection)
            _, arenas, _, _ = socket.recv_fds(connection, 1, 2)
        except OSError:  # it gave up while it waited for this engine
            connection.close()
            return
        peer = Peer(connection, Codec(arenas))
        for arena in arenas:
            os.close(arena)
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(peer))
        self.joined(peer)

    def _read(self, peer: Peer) -> None:
        """Finishes a frame once it has begun: a piece between evaluations would take too long."""
        while True:
            try:
                size = peer.connection.recv_into(self._buffer)
            except OSError:
                size = 0
            if not size:
                self._selector.unregister(peer.connection)
                peer.close()
                self.left(peer)
                return
            for call_id, body in peer.codec.decode(self._buffer[:size]):
                self.received(peer, call_id, body)
            if not peer.codec.partial:
                return
