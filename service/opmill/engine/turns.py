"""The queue. There is no timer: a batch is whatever is waiting when its turn comes."""

from collections.abc import Callable, Hashable
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Turns(Generic[T]):
    """Lanes (models) take turns, and so do the kinds of work (shapes) within a lane."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, dict[Hashable, dict[T, None]]] = {}
        self.places: dict[T, tuple[Hashable, Hashable]] = {}

    def put(self, item: T, lane: Hashable, kind: Hashable) -> None:
        self._lanes.setdefault(lane, {}).setdefault(kind, {})[item] = None
        self.places[item] = (lane, kind)

    def discard(self, item: T) -> None:
        if (place := self.places.pop(item, None)) is None:
            return
        lane, kind = place
        kinds = self._lanes[lane]
        del kinds[kind][item]
        if not kinds[kind]:
            del kinds[kind]
            if not kinds:
                del self._lanes[lane]

    def take(self, how_many: Callable[[T, int], int]) -> list[T]:
        """The oldest items of the kind whose turn it is; `how_many(oldest, waiting)` of them."""
        if not self._lanes:
            return []
        lane = next(iter(self._lanes))
        kinds = self._lanes.pop(lane)
        kind = next(iter(kinds))
        waiting = kinds.pop(kind)
        taken = list(islice(waiting, how_many(next(iter(waiting)), len(waiting))))
        for item in taken:
            del waiting[item], self.places[item]
        if waiting:
            kinds[kind] = waiting
        if kinds:
            self._lanes[lane] = kinds
        return taken
