"""Check the axes that attributes name, and select entries along one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid

# MLX holds dimensions in 32 bits.
MAX_AXIS_LENGTH = 2**31 - 1
# A view keeps all of its source alive, so a small part of a source past this size is copied.
_MAX_VIEWED_BYTES = 1 << 22


def resolve_axis(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    if not -rank <= axis < rank:
        hint = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise Invalid(f"Axis {axis} is out of range for rank {rank}: {hint}.", "invalid_axis")
    return axis % rank


def resolve_axes(axes: Iterable[int] | None, rank: int) -> list[int]:
    """Distinct axes, counted from the front. None means all of them."""
    if axes is None:
        return list(range(rank))
    resolved = [resolve_axis(axis, rank) for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise Invalid("An axis is named twice: name each one once.", "invalid_axis")
    return resolved


def with_axis(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """The shape with these sizes in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(vector: mx.array, axis: int, rank: int) -> mx.array:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape(with_axis([1] * rank, axis, vector.size))


def check_length(length: int) -> int:
    """The length of a result's axis, which MLX would let wrap around."""
    if length > MAX_AXIS_LENGTH:
        detail = f"An axis would have {length:,} entries, and the most is {MAX_AXIS_LENGTH:,}."
        raise Invalid(detail, "invalid_shape")
    return length


def cut(x: mx.array, spans: Mapping[int, range]) -> mx.array:
    """The entries at these positions, which must exist, along each of these axes."""
    slices, backwards = [slice(None)] * x.ndim, False
    for axis, span in spans.items():
        if len(span) < 2:
            slices[axis] = slice(span[0], span[0] + 1) if span else slice(0, 0)
        else:
            # MLX works out a slice's length in 32 bits.
            check_length(len(span) * abs(span.step))
            stop = span[-1] + (1 if span.step > 0 else -1)
            slices[axis] = slice(span[0], stop if stop >= 0 else None, span.step)
            backwards |= span.step < 0
    part = x[tuple(slices)] if spans else x
    # Not all of MLX's GPU kernels follow negative strides.
    if backwards or x.nbytes > max(_MAX_VIEWED_BYTES, 8 * part.nbytes):
        return mx.contiguous(part)
    return part


def entry(x: mx.array, position: int, axis: int) -> mx.array:
    """One entry along an axis, without that axis."""
    return cut(x, {axis: range(position, position + 1)}).squeeze(axis)


def pick(x: mx.array, positions: np.ndarray[Any, Any], axis: int) -> mx.array:
    """`mx.take` for known positions, which must exist. Evenly spaced ones cost only a slice."""
    shape = with_axis(x.shape, axis, *positions.shape)
    if positions.size == 0:
        return mx.zeros(shape, x.dtype)
    flat = positions.reshape(-1)
    first, last = int(flat[0]), int(flat[-1])
    step = int(flat[1]) - first if flat.size > 1 else 1
    if last != first + step * (flat.size - 1) or (flat.size > 3 and (np.diff(flat) != step).any()):
        return take(x, mx.array(positions.astype(np.int32)), axis)
    if step:
        return cut(x, {axis: range(first, last + step, step)}).reshape(shape)
    single = cut(x, {axis: range(first, first + 1)})
    return mx.broadcast_to(single.reshape(with_axis(x.shape, axis, *[1] * positions.ndim)), shape)


def take(x: mx.array, positions: mx.array, axis: int) -> mx.array:
    """`mx.take` for positions that must exist, also from an empty tensor."""
    if x.size == 0 or positions.size == 0:
        return mx.zeros(with_axis(x.shape, axis, *positions.shape), x.dtype)
    return mx.take(x, positions, axis)
