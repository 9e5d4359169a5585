"""What the command line asks of a suite."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    models: list[str] | None
    peers: list[str] | None
    tables: list[str] | None
    seconds: float | None
    device: str
    workers: int
    exporter: str
    tiny: bool

    def chosen_models(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.models is None or name in self.models]

    def wants_peer(self, name: str) -> bool:
        return self.peers is None or name in self.peers

    def wants_table(self, name: str) -> bool:
        return self.tables is None or name in self.tables

    def duration(self, default: float) -> float:
        """Seconds to time each figure for."""
        return self.seconds or (min(default, 1) if self.tiny else default)
