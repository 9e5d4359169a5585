"""Starts the engine process, and starts it again when it dies or can't be stopped."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from opmill.engine.blame import LOADS, RUNS, Blame, Pulse
from opmill.engine.shared_memory import anonymous_file
from opmill.engine.wire import CONTROL, WORK, past_limit
from opmill.faults import Unavailable
from opmill.process import Child
from opmill.settings import Settings
from opmill.store.changes import sweep

log = logging.getLogger(__name__)

STARTED = "started"
_START_SECONDS = 120
_POLL_SECONDS = 0.1
# Time past a limit in which work that checks its own deadline can stop by itself.
_GRACE_SECONDS = 2.0


class Boot(NamedTuple):
    """All that a new engine is told. The last four are file descriptors."""

    settings: Settings
    scratch: Path
    restarts: int
    blame: Blame
    work: int
    control: int
    pulse: int
    report: int


class Supervisor:
    """Front ends connect to sockets in `address`. Those stay open across restarts, so a front end
    that has lost one engine just waits in line for the next."""

    address: Path

    def __init__(self, settings: Settings, target: str = "opmill.engine.main:main") -> None:
        self._settings = settings
        self._target = target
        self._blame = Blame()
        self._restarts = 0
        self._child: Child | None = None
        self._stopping = threading.Event()
        self._spawning = threading.Lock()

    def __enter__(self) -> Self:
        sweep(self._settings.models_dir)
        with ExitStack() as stack:
            self.address = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opmill-")))
            self._listeners = [stack.enter_context(self._listen(name)) for name in (WORK, CONTROL)]
            self._pulse_file = anonymous_file(Pulse.file_size(self._settings))
            stack.callback(os.close, self._pulse_file)
            self._pulses = [Pulse(self._pulse_file, thread) for thread in (RUNS, LOADS)]
            stack.callback(lambda: self._child.end() if self._child else None)
            self._start()
            watcher = threading.Thread(target=self._watch, name="supervisor", daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._stop)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._resources.close()

    def _listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.address / name))
        listener.listen(socket.SOMAXCONN)
        return listener

    def _stop(self) -> None:
        with self._spawning:
            self._stopping.set()
            if self._child:
                self._child.kill()

    def _start(self) -> None:
        """Returns once the engine takes requests."""
        for pulse in self._pulses:
            pulse.mark()
        ours, theirs = socket.socketpair()
        with ours, ours.makefile(encoding="utf-8") as report:
            with theirs, self._spawning:
                if self._stopping.is_set():
                    return
                work, control = (listener.fileno() for listener in self._listeners)
                fds = (work, control, self._pulse_file, theirs.fileno())
                boot = Boot(self._settings, self.address, self._restarts, self._blame, *fds)
                self._child = Child(self._target, boot, fds, self.address)
            ours.settimeout(_START_SECONDS)
            try:
                outcome = report.readline()
            except TimeoutError:
                outcome = f"it was still not up after {_START_SECONDS} seconds"
        if outcome != f"{STARTED}\n":
            self._child.end()
            reason = outcome.strip() or _cause(self._child.returncode)
            raise Unavailable(f"The engine could not start: {reason}")

    def _watch(self) -> None:
        while True:
            self._await_death()
            self._restarts += 1
            while not self._stopping.is_set():
                try:
                    self._start()
                    break
                except (Unavailable, OSError) as error:
                    if not self._stopping.is_set():
                        log.error("%s", error)
                    self._stopping.wait(0.5)
            if self._stopping.is_set():
                return

    def _await_death(self) -> None:
        assert self._child is not None
        overran = None
        while self._child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_POLL_SECONDS)
            # The engine may be writing as we read, so believe only what we see twice.
            if (overrun := self._overrun()) and overrun == overran:
                self._child.end()
                limit, ids = overrun
                log.error("The engine ran past %s, and is being restarted", limit)
                self._blame.record_overrun(ids, past_limit(limit, getattr(self._settings, limit)))
                return
            overran = overrun
        self._child.end()
        if not self._stopping.is_set():
            status = self._child.returncode
            log.error("The engine stopped (%s), and is being restarted", _cause(status))
            present = [call for pulse in self._pulses for call in pulse.read()[1]]
            self._blame.record_death(present, _cause(status), killed=status == -signal.SIGKILL)

    def _overrun(self) -> tuple[str, tuple[int, ...]] | None:
        for pulse, limit in zip(self._pulses, ("max_run_seconds", "max_load_seconds"), strict=True):
            since, ids = pulse.read()
            if ids and time.monotonic() > since + getattr(self._settings, limit) + _GRACE_SECONDS:
                return limit, ids
        return None


def _cause(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
