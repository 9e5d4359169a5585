"""Compiles CUDA kernels in a process of its own, so that no request waits for the compiler."""

import logging
import queue
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from opmill.engine.messages import Device
from opmill.process import Child
from opmill_ops.device import STACK_BYTES
from opmill_ops.limits import Limits
from opmill_ops.outline import Outline
from opmill_ops.rehearsal import rehearse

log = logging.getLogger(__name__)

# The process holds GPU memory, so it ends when it has had nothing to do for this long.
_IDLE_SECONDS = 60
_REHEARSAL_SECONDS = 1800
_MAX_WAITING = 1024


class KernelBuilder:
    """A plan whose rehearsal fails just stays unfused. `serve` needs a thread."""

    def __init__(self, limits: Limits, device: Device, scratch: Path) -> None:
        self._limits, self._device = limits, device
        self._scratch = scratch / "builder"
        self._orders: queue.Queue[tuple[Outline, Future[None]]] = queue.Queue(_MAX_WAITING)
        self._worker: tuple[Child, Connection] | None = None

    @property
    def pending(self) -> int:
        return self._orders.unfinished_tasks

    def __call__(self, outline: Outline) -> Future[None]:
        built: Future[None] = Future()
        with suppress(queue.Full):
            self._orders.put_nowait((outline, built))
        return built

    def serve(self) -> None:
        while True:
            try:
                outline, built = self._orders.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                self._stop()
                continue
            try:
                self._rehearse(outline)
                built.set_result(None)
            except (OSError, EOFError) as error:
                log.warning("A plan stays unfused, since its kernels did not compile: %r", error)
                built.set_exception(error)
                self._stop()
            self._orders.task_done()

    def _rehearse(self, outline: Outline) -> None:
        if self._worker is None:
            ours, theirs = socket.socketpair()
            with theirs:
                boot = (theirs.fileno(), self._limits, self._device)
                child = Child(f"{__name__}:main", boot, boot[:1], self._scratch)
            self._worker = child, Connection(ours.detach())
        connection = self._worker[1]
        connection.send(outline)
        if not connection.poll(_REHEARSAL_SECONDS):
            raise TimeoutError
        if failure := connection.recv():
            raise ChildProcessError(failure)

    def _stop(self) -> None:
        if self._worker:
            self._worker[0].end()
            self._worker[1].close()
            self._worker = None


def main(boot: tuple[int, Limits, Device]) -> None:
    descriptor, limits, device = boot
    connection = Connection(descriptor)

    def serve() -> None:
        with suppress(EOFError):
            while outline := connection.recv():
                try:
                    rehearse(outline, limits, device)
                except Exception as error:
                    connection.send(repr(error))
                else:
                    connection.send(None)

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
