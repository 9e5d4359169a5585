"""Pace a loop's turns, and collect what they emit."""

import time
from collections.abc import Sequence
from typing import Self

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import DType
from opmill_ops.errors import Invalid, quote
from opmill_ops.graph import Port
from opmill_ops.kernels.axes import resolve_axis
from opmill_ops.kernels.branches import stream_for
from opmill_ops.kernels.slicing import flip
from opmill_ops.params import Body
from opmill_ops.trace import Trace, activate, checkpoint, current, needs_data
from opmill_ops.values import Narrow, Value, bytes_in, dtype_of, mx_dtype, type_name, typed

# A longer loop runs outside the plan, and its body is a plan of its own.
MAX_UNROLLED_TURNS = 32
# Light turns are evaluated together, as many as the device gets through in about this time.
_WAIT_SECONDS = 0.002
_MAX_TURNS_AT_ONCE = 64
# What MLX and Python spend on a tensor besides its elements.
_BYTES_PER_TENSOR = 1024
# Emitted tensors are joined in blocks, since Metal limits the number of live buffers.
_TURNS_PER_BLOCK = 256


class Turns:
    """Keeps a loop within the run's deadline and memory budget."""

    def __init__(self, count: float) -> None:
        if count > MAX_UNROLLED_TURNS:
            needs_data()
        self._run = current().run
        self._live_bytes = self._run.live_bytes
        self._unevaluated: list[Value] = []
        self._stride = self._until_wait = 1
        self._taken = 0
        self._interpreting = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._run.live_bytes = self._live_bytes

    def call(self, body: Body, *inputs: Value) -> list[Value]:
        """Take a turn.

        A body whose shapes keep changing needs a plan for each turn, and would push all others
        out of the cache. Its later turns are interpreted.
        """
        run, plans = self._run, self._run.plans
        self._taken += 1
        if self._taken <= MAX_UNROLLED_TURNS:
            return body(*inputs)
        if plans and not self._interpreting:
            misses = plans.stats.misses
            results = body(*inputs)
            self._interpreting = plans.stats.misses > misses
            return results
        run.plans = None
        try:
            # With a trace of its own, what the turn folds is freed after it.
            with activate(Trace(run, current().mode, dict(current().known))):
                return body(*inputs)
        finally:
            run.plans = plans

    def keep(self, value: Value) -> None:
        """Count a value that lasts as long as the loop."""
        self._run.live_bytes += bytes_in([value]) * self._run.batch_size + _BYTES_PER_TENSOR
        self._run.reserve(0)
        self._unevaluated.append(value)

    def replace(self, count: int, joined: Value) -> None:
        """Note that so many of the kept tensors have become one."""
        self._run.live_bytes -= (count - 1) * _BYTES_PER_TENSOR
        self._unevaluated.append(joined)

    def end(self, carried: Sequence[Value] = ()) -> None:
        """End a turn, which hands these values to the next."""
        self._run.check_deadline()
        self._until_wait -= 1
        if self._until_wait == 0:
            began = time.perf_counter()
            checkpoint(*carried, *self._unevaluated)
            self._unevaluated.clear()
            quick = time.perf_counter() - began < _WAIT_SECONDS
            stride = 2 * self._stride if quick else self._stride // 2
            self._stride = self._until_wait = max(1, min(stride, _MAX_TURNS_AT_ONCE))


class ScanOutput:
    """One tensor from each turn, to be stacked."""

    def __init__(self, port: Port, turns: Turns) -> None:
        self._port, self._turns = port, turns
        self._form: tuple[DType, tuple[int, ...]] | None = None
        self._blocks: list[mx.array] = []
        self._loose: list[mx.array] = []

    def add(self, value: Value) -> None:
        tensor = as_tensor(value)
        array = tensor.values if isinstance(tensor, Narrow) else tensor
        form = dtype_of(tensor), array.shape
        if self._form not in (None, form):
            detail = f"Output {quote(self._port.name)} must have one dtype and shape in all turns."
            raise Invalid(detail, "invalid_shape")
        self._form = form
        self._turns.keep(array)
        self._loose.append(array)
        if len(self._loose) == _TURNS_PER_BLOCK:
            self._close_block()

    def stacked(self, axis: int = 0, *, reverse: bool = False) -> Value:
        dtype, shape = self._form or self._declared_form()
        if self._loose:
            self._close_block()
        blocks = self._blocks or [mx.array(np.zeros((0, *shape)), mx_dtype(dtype))]
        with stream_for(blocks[0]):
            joined = mx.concatenate(blocks)
            joined = flip(joined, axes=[0]) if reverse else joined
            return typed(mx.moveaxis(joined, 0, resolve_axis(axis, joined.ndim)), dtype)

    def _close_block(self) -> None:
        # A body may emit float64 although its loop, by its inputs, stayed on the GPU.
        with stream_for(self._loose[0]):
            self._blocks.append(mx.stack(self._loose))
        self._turns.replace(len(self._loose), self._blocks[-1])
        self._loose = []

    def _declared_form(self) -> tuple[DType, tuple[int, ...]]:
        """With no turn to show it, the body's declaration decides. An open size is 0."""
        port = self._port
        if port.dtype is None:
            detail = f"The loop made no turn, so its body must declare {quote(port.name)}'s dtype."
            raise Invalid(detail, "invalid_value")
        return port.dtype, tuple(size if isinstance(size, int) else 0 for size in port.shape or ())


def as_tensor(value: Value) -> mx.array | Narrow:
    if not isinstance(value, mx.array | Narrow):
        raise Invalid(f"A loop can only scan tensors, not {type_name(value)}.", "wrong_dtype")
    return value
