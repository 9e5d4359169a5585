"""Read elements at the positions that another tensor gives."""

from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import along, cut, entry, pick, resolve_axis, take
from opmill_ops.op import op
from opmill_ops.params import Index, Movable, Size
from opmill_ops.trace import current, guard_index, guard_lookup, is_known, read, require, variable
from opmill_ops.transfer import array_to_device


@op("Gather", aliases=("take",))
def gather(x: Movable, indices: Index, /, *, axis: int = 0) -> mx.array:
    """Take the entries at `indices` along an axis. Negative indices count from the end."""
    axis = resolve_axis(axis, x.ndim)
    length = x.shape[axis]
    if not is_known(indices):
        return take(x, guard_lookup(indices, length), axis)
    if indices.ndim == 0 and -length <= (position := int(read(indices))) < length:
        return entry(x, position % length, axis)
    guard_index(indices, length)
    return pick(x, read(indices).astype("int64") % max(length, 1), axis)


@op("GatherElements", aliases=("take_along_axis",))
def gather_elements(x: Movable, indices: Index, /, *, axis: int = 0) -> mx.array:
    """For each element of `indices`, take the one at its place, but at that index along `axis`."""
    axis = resolve_axis(axis, x.ndim)
    check_element_indices(x.shape, indices.shape, axis)
    if indices.size == 0:
        return mx.zeros(indices.shape, x.dtype)
    x = cut(x, {other: range(size) for other, size in enumerate(indices.shape) if other != axis})
    return mx.take_along_axis(x, guard_index(indices, x.shape[axis]), axis)


@op("GatherND")
def gather_nd(x: Movable, indices: Index, /, *, batch_dims: Size = 0) -> mx.array:
    """Take the slices whose coordinates lie along the last axis of `indices`.

    The two tensors share their first `batch_dims` axes, which the coordinates leave out.
    """
    if batch_dims >= indices.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        detail = "`indices` must begin with the data's first `batch_dims` axes, and have more."
        raise Invalid(detail, "invalid_shape")
    batches = [
        along(mx.arange(size), axis, indices.ndim - 1)
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    where = (*batches, *coordinates(indices, x.shape[batch_dims:]))
    if x.size == 0 or indices.size == 0:
        return mx.zeros(indices.shape[:-1] + x.shape[len(where) :], x.dtype)
    return x[where]


@op("ReverseSequence")
def reverse_sequence(
    x: Movable, sequence_lens: Index, /, *, batch_axis: int = 1, time_axis: int = 0
) -> mx.array:
    """Reverse the first `sequence_lens[i]` time steps of each sequence `i` in a batch."""
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        detail = "The input needs two axes, and `batch_axis` and `time_axis` must be 0 and 1."
        raise Invalid(detail, "invalid_axis")
    if sequence_lens.shape != (x.shape[batch_axis],):
        raise Invalid("`sequence_lens` needs one length for each sequence.", "invalid_shape")
    steps, lengths = x.shape[time_axis], sequence_lens.astype(mx.int64)
    fits = mx.logical_and(lengths >= 0, lengths <= variable(steps, mx.int64))
    require(fits, f"`sequence_lens` must be 0 to {steps}.", "index_out_of_range")
    if x.size == 0:
        return x
    lengths = along(mx.where(fits, lengths, 0), batch_axis, x.ndim)
    times = along(mx.arange(steps), time_axis, x.ndim)
    sources = mx.where(times < lengths, lengths - 1 - times, times)
    return mx.take_along_axis(x, mx.stop_gradient(sources), time_axis)


def check_element_indices(data: Sequence[int], indices: Sequence[int], axis: int) -> None:
    """Hold the shape of indices that each address one element against that of their data."""
    if len(indices) != len(data) or any(
        size > data[other] for other, size in enumerate(indices) if other != axis
    ):
        raise Invalid(
            f"Indices of shape {list(indices)} don't fit data of shape {list(data)}: they need "
            f"its rank, and may be longer only along axis {axis}.",
            "invalid_shape",
        )


def coordinates(indices: mx.array, shape: Sequence[int]) -> list[mx.array]:
    """Guarded indices for the first axes of `shape`, from along the last axis of `indices`."""
    if indices.ndim == 0 or not 1 <= indices.shape[-1] <= len(shape):
        detail = f"The last axis of `indices` must hold 1 to {len(shape)} coordinates."
        raise Invalid(detail, "invalid_shape")
    axes = range(indices.shape[-1])
    if is_known(indices):
        # Known columns are checked once, and cost the plan nothing.
        columns = [array_to_device(read(indices)[..., axis]) for axis in axes]
        for column in columns:
            current().learn(column)
    else:
        columns = [entry(indices, axis, indices.ndim - 1) for axis in axes]
    return [guard_index(column, size) for column, size in zip(columns, shape, strict=False)]
