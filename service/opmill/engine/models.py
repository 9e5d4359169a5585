"""The models in memory, and the thread that loads, warms up and evicts them."""

import itertools
import logging
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opmill.engine.blame import LOADS, Pulse
from opmill.engine.loading import Loaded, TrialRunner, load
from opmill.engine.messages import Device
from opmill.engine.supervisor import Boot
from opmill.engine.trouble import as_reply, check_device
from opmill.engine.wire import Survey, Unload
from opmill.host import host_memory
from opmill.store.catalog import Catalog, Revision, folder_bytes
from opmill_ops.device import total_memory
from opmill_ops.errors import NotFound, OpmillError, Unsupported
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.plans import Builder

if TYPE_CHECKING:
    from opmill.engine.runs import Runs

log = logging.getLogger(__name__)

WANTED, PRELOAD, WARM_UP = range(3)
_RETRY_SECONDS = 10
# Idle time after which a model goes that was replaced, deleted, never committed, or is the
# unrewritten copy of another.
_LINGER_SECONDS = 5


class _Failure(NamedTuple):
    revision: Revision
    error: OpmillError
    retry_at: float


class Models:
    """`get`, `survey` and `submit` are for any thread. The rest runs on the thread in `serve`."""

    runs: "Runs"

    def __init__(self, boot: Boot, device: Device, builder: Builder | None) -> None:
        self._builder = builder
        self.catalog = Catalog(boot.settings.models_dir)
        self.loaded: dict[int, Loaded] = {}
        self._settings = boot.settings
        self._blame = boot.blame
        self._device = device
        self._pulse = Pulse(boot.pulse, LOADS)
        self._budget = boot.settings.max_loaded_bytes or min(host_memory(), total_memory()) // 2
        self._failures: dict[int, _Failure] = {}
        self._tasks: queue.PriorityQueue[tuple[int, int, Callable[[], None]]]
        self._tasks = queue.PriorityQueue()
        self._serial = itertools.count()
        self._has_garbage = False

    @property
    def nbytes(self) -> int:
        return sum(model.nbytes for model in list(self.loaded.values()))

    def get(self, revision: Revision) -> Loaded | None:
        if (model := self.loaded.get(revision.key)) is not None:
            model.used = time.monotonic()
            if model.revision.version is None and revision.version is not None:
                model.revision = revision
                self._settle_in(model)
        return model

    def survey(self) -> Survey:
        failed = {key: failure.error for key, failure in self._failures.copy().items()}
        return {**failed, **{key: model.description for key, model in self.loaded.copy().items()}}

    def submit(self, task: Callable[[], None], priority: int = WANTED) -> None:
        self._tasks.put((priority, next(self._serial), task))

    def serve(self) -> None:
        self._runner = TrialRunner(self._settings.limits, self._builder)
        if self._settings.warm_up:
            with suppress(OpmillError):
                for name in self.catalog.names():
                    self.submit(partial(self._preload, name), PRELOAD)
        tidied = time.monotonic()
        while True:
            with suppress(queue.Empty):
                self._tasks.get(timeout=1)[2]()
            if time.monotonic() > tidied + 1:
                self._tidy()
                tidied = time.monotonic()
            # Only here does no frame of this thread hold what it has let go.
            if self._has_garbage and self._tasks.empty():
                self._has_garbage = False
                self.runs.release()

    def require(self, revision: Revision, *, retry: bool = False) -> Loaded:
        if (model := self.get(revision)) is not None:
            return model
        failure = self._failures.get(revision.key)
        if failure and not retry and time.monotonic() < failure.retry_at:
            raise copy(failure.error)
        needs = [self.require(need, retry=retry) for need in revision.needs]
        self._make_room(folder_bytes(revision.folder), needs)
        began = time.monotonic()
        try:
            with self._working(revision.key):
                model = load(revision, needs, self._runner, self._device)
        except OpmillError as error:
            error.at(model=revision.name)
            if revision.version is not None and not isinstance(error, NotFound):
                log.error("%s failed to load: %s", revision.folder, error.detail)
                # A copy, since the frames of one that is raised hold on to the model's file.
                retry_at = time.monotonic() + _RETRY_SECONDS
                self._failures[revision.key] = _Failure(revision, copy(error), retry_at)
            raise
        log.info("Loaded %s in %.2f s", revision.name, time.monotonic() - began)
        self._failures.pop(revision.key, None)
        self.loaded[revision.key] = model
        if revision.version is not None:
            self._settle_in(model)
        self._make_room(0, [model])
        return model

    def check(self, call_id: int, path: Path) -> list[dict[str, Any]]:
        try:
            with self._working(call_id):
                import_onnx(path, self._settings.limits)
        except Unsupported as error:
            return list(error.fields["problems"])
        return []

    def unload(self, which: Unload) -> None:
        self._evict(
            model
            for model in self.loaded.values()
            if model.revision.name == which.name and which.version in (None, model.revision.version)
        )

    @contextmanager
    def _working(self, task_id: int) -> Iterator[None]:
        if verdict := self._blame.verdict(task_id):
            raise verdict
        with self.runs.paused() if task_id in self._blame.suspects else nullcontext():
            self._pulse.mark([task_id])
            try:
                yield
            except Exception as error:
                raise as_reply(error, self._device) from None
            finally:
                self._pulse.mark()
                self._runner.forget_all()
                self._has_garbage = True

    def _settle_in(self, model: Loaded) -> None:
        model.follows_newest = self._is_stored(model.revision, None)
        if self._settings.warm_up and not model.revision.as_imported:
            self.submit(partial(self._warm_up, model.revision.key), WARM_UP)

    def _preload(self, name: str) -> None:
        with suppress(OpmillError):  # it shows in the list of models
            revision = self.catalog.resolve(name)
            fits = self.nbytes + folder_bytes(revision.folder) <= self._budget
            if fits and revision.key not in self._blame.suspects:
                self.require(revision)

    def _warm_up(self, key: int) -> None:
        task_id = key ^ 1  # made-up inputs that kill the engine say nothing against the model
        if (model := self.loaded.get(key)) and task_id not in self._blame.suspects:
            with suppress(OpmillError), self._working(task_id):
                model.model.warm_up(self._runner, self._device)
                check_device(self._device)

    def _make_room(self, nbytes: int, keep: Iterable[Loaded]) -> None:
        kept = set(keep)
        for model in reversed(list(self.loaded.values())):  # a caller comes after what it calls
            if model in kept:
                kept.update(model.needs)
        idle = sorted(set(self.loaded.values()) - kept, key=self._last_use, reverse=True)
        while idle and self.nbytes + nbytes > self._budget:
            self._evict([idle.pop()])

    def _last_use(self, model: Loaded) -> float:
        return max([model.used, *(m.used for m in self.loaded.values() if model in m.needs)])

    def _tidy(self) -> None:
        """Let go of what has left the store, perhaps through another replica."""
        idle_since = time.monotonic() - _LINGER_SECONDS
        self._evict(
            model
            for model in self.loaded.values()
            if not self._is_stored(
                model.revision, None if model.follows_newest else model.revision.version
            )
            and self._last_use(model) < idle_since
        )
        self._failures = {
            key: failure
            for key, failure in self._failures.items()
            if self._is_stored(failure.revision, failure.revision.version)
        }

    def _is_stored(self, revision: Revision, version: int | None) -> bool:
        try:
            return self.catalog.resolve(revision.name, version).key == revision.key
        except OpmillError:
            return False

    def _evict(self, models: Iterable[Loaded]) -> None:
        """The models that call them hold their weights too, and go with them."""
        doomed = set(models)
        for key, model in list(self.loaded.items()):
            if model in doomed or not doomed.isdisjoint(model.needs):
                doomed.add(model)
                model.evicted = True
                del self.loaded[key]
        if doomed:
            self._has_garbage = True
            self.runs.release()  # now too, since a load may be about to need the room
