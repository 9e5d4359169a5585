"""The engine process. Its main thread never evaluates: it answers the control connections."""

import faulthandler
import gc
import logging
import os
import signal
import socket
import stat
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from opmill.engine.hub import Hub, Peer
from opmill.engine.kernel_builder import KernelBuilder
from opmill.engine.messages import Device, Statistics
from opmill.engine.models import Models
from opmill.engine.runs import Runs
from opmill.engine.supervisor import STARTED, Boot
from opmill.engine.trouble import as_reply, give_up
from opmill.engine.wire import Check, Load, Signal, Unload
from opmill.host import host_memory
from opmill.logs import configure_logging
from opmill_ops.backend import mx
from opmill_ops.device import (
    COMPILES_SLOWLY,
    STACK_BYTES,
    configure,
    describe_device,
    resolve_device,
)
from opmill_ops.errors import OpmillError

log = logging.getLogger(__name__)


class Control(Hub):
    def __init__(
        self, boot: Boot, device: Device, models: Models, runs: Runs, kernels: KernelBuilder
    ) -> None:
        super().__init__(boot.control)
        self._restarts = boot.restarts
        self._device = device
        self._models = models
        self._runs = runs
        self._kernels = kernels
        self._wanted: set[int] = set()

    def joined(self, peer: Peer) -> None:
        peer.send([(0, Signal.HELLO)])

    def received(self, peer: Peer, call_id: int, body: object) -> None:
        models = self._models
        reply: object
        match body:
            case Signal.CANCEL:
                self._wanted.discard(call_id)
                self._runs.cancel(call_id)
                return
            case Signal.STATISTICS:
                reply = self._statistics()
            case Signal.DEVICE:
                reply = {
                    **describe_device(),
                    "device": self._device,
                    "plans_compiling": self._kernels.pending,
                }
            case Signal.SURVEY:
                reply = models.survey()
            case Load(revision) if model := models.get(revision):
                reply = model.description
            case Load(revision, retry):
                self._delegate(
                    peer, call_id, lambda: models.require(revision, retry=retry).description
                )
                return
            case Check(path):
                self._delegate(peer, call_id, partial(models.check, call_id, path))
                return
            case Unload() as which:
                self._delegate(peer, call_id, partial(models.unload, which))
                return
        peer.send([(call_id, reply)])

    def _delegate(self, peer: Peer, call_id: int, work: Callable[[], object]) -> None:
        """Have the loader answer, unless the caller has left by then."""

        def task() -> None:
            if call_id in self._wanted:
                try:
                    reply = work()
                except Exception as error:
                    reply = as_reply(error, self._device)
                self._wanted.discard(call_id)
                peer.send([(call_id, reply)])

        self._wanted.add(call_id)
        self._models.submit(task)

    def _statistics(self) -> Statistics:
        runs, plans = self._runs, self._runs.runner.stats
        return Statistics(
            pid=os.getpid(),
            restarts=self._restarts,
            queue_depth=len(runs.tickets),
            runs=runs.run_count,
            batches=runs.batch_count,
            plan_hits=plans.hits,
            plan_misses=plans.misses,
            plans=plans.size,
            loaded_models=len(self._models.loaded),
            loaded_bytes=self._models.nbytes,
            device_active_bytes=mx.get_active_memory(),
            device_cache_bytes=mx.get_cache_memory(),
            device_peak_bytes=mx.get_peak_memory(),
        )


def main(boot: Boot) -> None:
    # A service manager signals every process at once, and the front ends need us while they drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    configure_logging(boot.settings)
    with socket.socket(fileno=boot.report) as report:
        try:
            configure(_private_folder(boot.settings.cache_dir) or boot.scratch, host_memory())
            device = resolve_device(boot.settings.device)
        except OpmillError as error:
            report.sendall(f"{error.detail}\n".encode())
            return
        kernels = KernelBuilder(boot.settings.limits, "gpu", boot.scratch)
        builder = kernels if COMPILES_SLOWLY else None
        models = Models(boot, device, builder)
        models.runs = runs = Runs(boot, device, models, builder)
        control = Control(boot, device, models, runs, kernels)
        gc.freeze()
        # Requests wait this long for the interpreter whenever a model is loading.
        sys.setswitchinterval(0.0005)
        threading.stack_size(STACK_BYTES)
        for name, serve in {
            "runs": runs.serve,
            "loads": models.serve,
            "kernels": kernels.serve,
        }.items():
            threading.Thread(target=_vital, args=[serve], name=name).start()
        threading.stack_size(0)
        report.sendall(f"{STARTED}\n".encode())
    while True:
        _vital(control.wait)


def _vital(work: Callable[[], None]) -> None:
    try:
        work()
    except BaseException:
        log.exception("An engine thread failed")
        give_up("Its state is unknown")


def _private_folder(folder: Path) -> Path | None:
    """MLX loads cached kernels unchecked, so nobody else may be able to write them."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        shared = status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not shared and os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    log.warning("Kernels are not kept: this user, and no other, must be able to write %s", folder)
    return None
