"""What a front end and the engine say to each other.

Each front end has two connections. Orders go over `WORK`, straight to the thread that runs them.
Everything else goes over `CONTROL`, which answers even while that thread is in an evaluation.
"""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from opmill.engine.messages import Declared, Gradients
from opmill.store.catalog import Revision
from opmill.store.manifest import Reference
from opmill_ops.errors import DeadlineExceeded, OpmillError
from opmill_ops.tensors import HostValue, Quantized

WORK = "work"
CONTROL = "control"


class Signal(enum.Enum):
    HELLO = enum.auto()  # from the engine, once it is up
    CANCEL = enum.auto()  # over both connections: one stops running work, the other waiting work
    NEXT = enum.auto()  # asks for a stream's next step
    LOST = enum.auto()  # answers NEXT when the stream died with an earlier engine
    STATISTICS = enum.auto()
    DEVICE = enum.auto()
    SURVEY = enum.auto()


class Program(NamedTuple):
    """What to run, as a cheap key. With no `steps` it is the one model in `calls`."""

    calls: tuple[Reference, ...]
    steps: bytes | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] | None
    gradients: Gradients | None


class Order(NamedTuple):
    """Times are `time.monotonic()`, which all processes share."""

    program: Program
    inputs: dict[str, HostValue]
    device: str | None
    seed: int | None
    sent: float
    deadline: float
    mode: Literal["run", "profile", "stream"]
    group: int | None = None
    """Equal for the orders of one batch request."""
    skip: int = 0
    """Steps that a stream's client already has."""


class Load(NamedTuple):
    revision: Revision
    retry: bool = False
    """Try again although it failed a moment ago."""


class Unload(NamedTuple):
    name: str
    version: int | None = None
    """None is all of them."""


class Check(NamedTuple):
    path: Path


class Description(NamedTuple):
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    details: dict[str, Any]


Survey = dict[int, Description | OpmillError]
"""By revision key, the models that are loaded or that failed to load."""


def bytes_in(tensors: Mapping[str, HostValue]) -> int:
    total = 0
    for value in tensors.values():
        if isinstance(value, Quantized):
            total += value.values.nbytes + value.scale.nbytes + value.zero_point.nbytes
        elif isinstance(value, list):
            total += sum(item.nbytes for item in value)
        elif value is not None:
            total += value.nbytes
    return total


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("The request did not finish within its timeout.", limit="timeout_ms")


def past_limit(limit: str, seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"It took longer than {limit}, which is {seconds:g}.", limit=limit)
