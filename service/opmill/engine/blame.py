"""Which request killed the engine?

Each engine thread writes the ids that it is working on into shared memory. After a death, those
ids are suspects: the next engine runs each with nothing beside it. One that is then alone at
another death is convicted, and is answered with an error instead of being run.
"""

import mmap
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from opmill.settings import Settings
from opmill_ops.errors import Invalid, OpmillError

RUNS, LOADS = 0, 1

# SIGKILL may be the system's answer to a request's memory, but more often is unrelated.
_KILLS_TO_CONVICT = 4
_REMEMBERED = 4096
# A model's load has the same id each time, and deserves another try some time later.
_VERDICT_SECONDS = 60
_HEAD = struct.Struct("dQ")


class Pulse:
    """One thread's record of what it is working on, and since when."""

    def __init__(self, descriptor: int, thread: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._offset = thread * len(self._memory) // 2

    @staticmethod
    def file_size(settings: Settings) -> int:
        most_ids = 2 * max(settings.max_batch_size, settings.max_batch_requests)
        return 2 * (_HEAD.size + 8 * most_ids)

    def mark(self, ids: Sequence[int] = ()) -> None:
        count = len(ids)
        struct.pack_into(f"dQ{count}Q", self._memory, self._offset, time.monotonic(), count, *ids)

    def read(self) -> tuple[float, tuple[int, ...]]:
        since, count = _HEAD.unpack_from(self._memory, self._offset)
        return since, struct.unpack_from(f"{count}Q", self._memory, self._offset + _HEAD.size)


@dataclass
class Blame:
    suspects: dict[int, int] = field(default_factory=dict)
    """For each, the deaths in a row at which it was alone."""
    verdicts: dict[int, tuple[OpmillError, float]] = field(default_factory=dict)

    def verdict(self, suspect: int) -> OpmillError | None:
        error, until = self.verdicts.get(suspect, (None, 0.0))
        return error if time.monotonic() < until else None

    def record_death(self, present: Sequence[int], cause: str, *, killed: bool) -> None:
        alone = present[0] if len(present) == 1 else None
        if alone is not None:
            deaths = self.suspects.get(alone, 0) + 1
            if deaths >= _KILLS_TO_CONVICT if killed else alone in self.suspects:
                detail = (
                    f"This request stopped the engine each time that it ran ({cause}). If it needs"
                    " a great deal of memory, make it smaller; otherwise please report it."
                )
                self._convict(alone, Invalid(detail, "engine_crashed"))
        self._suspect(present)
        if alone is not None:
            self.suspects[alone] = deaths

    def record_overrun(self, present: Sequence[int], error: OpmillError) -> None:
        if len(present) == 1:
            self._convict(present[0], error)
        self._suspect(present)

    def _suspect(self, present: Sequence[int]) -> None:
        earlier = [other for other in self.suspects if other not in present][-_REMEMBERED:]
        self.suspects = dict.fromkeys([*earlier, *present], 0)
        self.verdicts = {key: value for key, value in self.verdicts.items() if self.verdict(key)}

    def _convict(self, suspect: int, error: OpmillError) -> None:
        self.verdicts[suspect] = (error, time.monotonic() + _VERDICT_SECONDS)
