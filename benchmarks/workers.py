"""Named processes for in-process work, so that a crash or a hang costs only its own figures."""

import faulthandler
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")
TASK_SECONDS = 150


def _watched(task: Callable[..., T], *arguments: Any) -> T:
    faulthandler.enable()
    faulthandler.dump_traceback_later(TASK_SECONDS, exit=True)
    try:
        return task(*arguments)
    except Exception as error:
        if type(error).__module__.startswith("opmill"):
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


class Workers(ExitStack):
    """A process starts when it is first named, and keeps what its tasks have loaded."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[str, ProcessPoolExecutor] = {}

    def submit(self, worker: str, task: Callable[..., T], *arguments: Any) -> Future[T]:
        if worker not in self._pools:
            self._pools[worker] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.callback(self._pools[worker].shutdown, cancel_futures=True)
        return self._pools[worker].submit(_watched, task, *arguments)

    def call(self, worker: str, task: Callable[..., T], *arguments: Any) -> T:
        return self.submit(worker, task, *arguments).result()
