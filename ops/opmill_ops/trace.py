"""The state of a run, and what a kernel may ask of it.

A kernel runs in one of three modes. In a TRACE its inputs may stand for any data of their shape,
so it can't read them: `needs_data` ends the plan before its node, which then runs EAGERly. A node
whose inputs are all known is FOLDed on the CPU.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from opmill_ops.backend import mx
from opmill_ops.errors import DeadlineExceeded, Invalid
from opmill_ops.limits import Limits
from opmill_ops.modes import on_device, wait_for
from opmill_ops.transfer import to_host
from opmill_ops.values import Narrow, Value, evaluate, extent

if TYPE_CHECKING:
    from opmill_ops.plans import Plans


class Mode(Enum):
    TRACE = "trace"
    EAGER = "eager"
    FOLD = "fold"


class NeedsData(Exception):
    """This node can't be part of a plan."""


class Fault(NamedTuple):
    """A guard's verdict, which is read once the device has finished."""

    failed: mx.array
    detail: str
    code: str
    place: dict[str, Any]

    def error(self) -> Invalid:
        return Invalid(self.detail, self.code, **self.place)


class Bounds(NamedTuple):
    """The range of the indices in one of the request's inputs, checked before each run."""

    input: str
    low: int
    size: int
    place: dict[str, Any]

    def check(self, run: "Run") -> None:
        try:
            _check_range(run.host_inputs[self.input], self.low, self.size)
        except Invalid as error:
            raise error.at(input=self.input, **self.place) from None


@dataclass(slots=True)
class Run:
    """What the pieces of one job, or of one batch, share."""

    limits: Limits
    on_gpu: bool
    # Without plans, subgraphs are interpreted.
    plans: "Plans | None" = None
    # The job's graph, to which the plans of its subgraphs belong too.
    root: object = None
    deadline: float = math.inf
    is_cancelled: Callable[[], bool] = bool
    batch_size: int = 1
    key: mx.array | None = None
    host_inputs: Mapping[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    live_bytes: int = 0
    peak_bytes: int = 0
    compile_seconds: float = 0

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline or self.is_cancelled():
            raise DeadlineExceeded("The run did not finish in time.")

    def reserve(self, nbytes: int) -> None:
        needed = self.live_bytes + nbytes
        if needed > self.peak_bytes:
            self.limits.check("max_run_bytes", needed, "The run needs {} bytes")
            self.peak_bytes = needed

    def raise_faults(self) -> None:
        """Wait for the guards so far, and raise the first that failed."""
        faults, self.faults = self.faults, []
        wait_for([fault.failed for fault in faults])
        for fault in faults:
            if fault.failed.item():
                raise fault.error()


@dataclass(slots=True)
class Trace:
    run: Run
    mode: Mode
    # Values that are the same for any data of these shapes, by their ids.
    known: dict[int, Value] = field(default_factory=dict)
    # The names of the values that are the request's own inputs, by their ids.
    hosted: dict[int, str] = field(default_factory=dict)
    bounds: list[Bounds] = field(default_factory=list)
    nodes_run: int = 0
    on_gpu: bool = False
    place: dict[str, Any] = field(default_factory=dict)

    def learn(self, value: Value) -> Value:
        self.known[id(value)] = value
        if isinstance(value, Narrow):
            self.known[id(value.values)] = value.values
        return value


class _Active(threading.local):
    trace: Trace


_active = _Active()


@contextmanager
def activate(trace: Trace) -> Iterator[Trace]:
    outer = getattr(_active, "trace", trace)
    _active.trace = trace
    try:
        with on_device(trace.run.on_gpu):
            yield trace
    finally:
        if outer is trace:
            del _active.trace
        else:
            _active.trace = outer


def current() -> Trace:
    return _active.trace


def on_gpu() -> bool:
    """Whether this kernel's work goes to a GPU."""
    return current().on_gpu


def on_cuda() -> bool:
    return on_gpu() and mx.cuda.is_available()


def is_known(value: Value) -> bool:
    """Whether this argument of the kernel can be read without cutting the plan."""
    trace = current()
    return trace.mode is Mode.FOLD or id(value) in trace.known


def needs_data() -> None:
    """Run this node outside any plan, where it may evaluate its inputs."""
    if current().mode is Mode.TRACE:
        raise NeedsData


@contextmanager
def off_gpu(inputs: Sequence[Value]) -> Iterator[None]:
    """Do the rest of this node's work, its subgraphs' too, on the CPU.

    On CUDA, MLX can hang when each stream waits for the other. So the inputs are finished first,
    and the interpreter finishes the results before it goes on.
    """
    trace = current()
    if was_on_gpu := trace.run.on_gpu and trace.mode is not Mode.FOLD:
        # Outside the plan, so that MLX doesn't try to fuse a CPU kernel.
        needs_data()
        evaluate(inputs)
        trace.on_gpu = trace.run.on_gpu = False
    try:
        with on_device(False):
            yield
    finally:
        trace.run.on_gpu |= was_on_gpu


def read(array: mx.array) -> Any:
    """The array in NumPy. Unless it is known, this cuts the plan."""
    if not is_known(array):
        needs_data()
    return to_host(array)


def require(holds: mx.array, detail: str, code: str = "invalid_value") -> None:
    """Fail the request unless `holds` is all true.

    The verdict comes after the work, so the kernel must be safe on such data all the same.
    """
    if holds.size == 0:
        return
    trace = current()
    fault = Fault(~mx.all(holds), detail, code, trace.place)
    if trace.mode is not Mode.FOLD:
        trace.run.faults.append(fault)
    elif fault.failed.item():
        raise fault.error()


def guard_index(indices: mx.array, size: int, *, negative: bool = True) -> mx.array:
    """Indices that are safe on an axis of `size`, with negative ones counted from its end.

    MLX checks none: one out of range would read or write foreign memory.
    """
    low = -size if negative else 0
    if indices.size == 0:
        return indices.astype(mx.int32)
    if size == 0:
        raise Invalid("An index is out of range: the axis is empty.", "index_out_of_range")
    if is_known(indices):
        host = to_host(indices)
        _check_range(host, low, size)
        return mx.array((host.astype("int64") % size).astype("int32" if size < 2**31 else "int64"))
    wide = indices if indices.dtype == mx.uint64 else indices.astype(mx.int64)
    bound = variable(size, wide.dtype)
    if negative and wide.dtype == mx.int64:
        wide = mx.where(wide < 0, wide + bound, wide)
    inside = mx.logical_and(wide >= 0, wide < bound)
    require(inside, _out_of_range(low, size), "index_out_of_range")
    return mx.stop_gradient(
        mx.where(inside, wide, 0).astype(mx.int32 if size < 2**31 else mx.int64)
    )


def guard_lookup(indices: mx.array, size: int, *, negative: bool = True) -> mx.array:
    """`guard_index` for `mx.take`, which counts negative indices from the end by itself.

    Token ids and the like come straight from the request, so they cost the device nothing.
    """
    trace = current()
    name = trace.hosted.get(id(indices))
    if name is None or indices.dtype not in (mx.int32, mx.int64) or not (size and indices.size):
        return guard_index(indices, size, negative=negative)
    bounds = Bounds(name, -size if negative else 0, size, trace.place)
    bounds.check(trace.run)
    trace.bounds.append(bounds)
    return indices


def _check_range(indices: Any, low: int, size: int) -> None:
    if int(indices.min()) < low or int(indices.max()) >= size:
        raise Invalid(_out_of_range(low, size), "index_out_of_range")


def _out_of_range(low: int, size: int) -> str:
    return f"An index is out of range: the axis has {size} entries, so use {low} to {size - 1}."


def variable(value: float, dtype: mx.Dtype) -> mx.array:
    """A scalar that differs between plans, such as a length.

    MLX writes a plain scalar into the source of a fused kernel, and so compiles another kernel for
    each value. It loads this one from memory.
    """
    if not on_gpu():
        return mx.array(value, dtype)
    # CUDA would keep an array of up to 8 bytes in host memory.
    return mx.as_strided(mx.array([value] * 9, dtype), (), ())


def reserve(shape: Sequence[int], itemsize: int = 4) -> None:
    """Hold scratch memory against the run's budget. Results are counted without this."""
    run = current().run
    run.reserve(extent(shape) * itemsize * run.batch_size)


def random_key(seed: int | None = None) -> mx.array:
    """A fresh key, from the request's seed or else from a node's own."""
    run = current().run
    assert run.key is not None, "declare the op with random=True"
    # One chain of keys starts from the request's seed, and one is the same for all requests.
    chains = list(mx.split(run.key, 2))
    own = seed is not None
    chains[own], key = mx.split(mx.random.split(chains[own]).flatten(), 2)
    run.key = mx.concatenate(chains)
    return key if seed is None else key + mx.random.key(seed)


def checkpoint(*values: Value) -> None:
    """End a turn of a loop: keep the deadline and, outside a plan, let the device catch up."""
    trace = current()
    trace.run.check_deadline()
    if trace.mode is not Mode.TRACE:
        evaluate(values)
        trace.run.raise_faults()
