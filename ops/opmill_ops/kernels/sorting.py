"""Put elements in order. Equal ones keep theirs, and NaN is the largest."""

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import cut, resolve_axis, with_axis
from opmill_ops.kernels.slicing import flip
from opmill_ops.op import op
from opmill_ops.params import Size, Tensor
from opmill_ops.trace import on_gpu, reserve, variable


@op()
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False) -> mx.array:
    """Sort along an axis. NaN counts as the largest value."""
    axis = resolve_axis(axis, x.ndim)
    if x.size == 0:
        return x
    ascending = mx.sort(_sortable(x), axis).astype(x.dtype)
    return flip(ascending, axes=[axis]) if descending else ascending


@op(differentiable=False)
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False) -> mx.array:
    """The int64 indices that sort an axis. Of equal values, the earlier comes first."""
    axis = resolve_axis(axis, x.ndim)
    return _leading(x, x.shape[axis], axis, descending)


@op("TopK", aliases=("top_k",), results=2)
def topk(
    x: Tensor, /, *, k: Size, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[mx.array, mx.array]:
    """The `k` largest or smallest values along an axis, and their int64 indices.

    They are always sorted. Of equal values, the earlier comes first.
    """
    axis = resolve_axis(axis, x.ndim)
    if k > x.shape[axis]:
        raise Invalid(f"`k` is {k}, but the axis has {x.shape[axis]} entries.", "invalid_attribute")
    indices = _leading(x, k, axis, largest)
    if indices.size == 0:
        return mx.zeros(indices.shape, x.dtype), indices
    return mx.take_along_axis(x, indices, axis), indices


def _leading(x: mx.array, count: int, axis: int, descending: bool) -> mx.array:
    """The indices of the first `count` elements in sorted order."""
    if count == 0 or x.size == 0:
        return mx.zeros(with_axis(x.shape, axis, count), mx.int64)
    reserve(x.shape, x.itemsize + 4)
    x, length = mx.stop_gradient(x), x.shape[axis]
    if not descending:
        return _ranked(_sortable(x), range(count), axis).astype(mx.int64)
    # Mirrored twice, a stable sort descends and keeps ties in order. Negating would misplace NaN.
    order = _ranked(_sortable(flip(x, axes=[axis])), range(length - count, length), axis)
    return variable(length - 1, mx.int64) - flip(order, axes=[axis]).astype(mx.int64)


def _ranked(x: mx.array, ranks: range, axis: int) -> mx.array:
    """The indices with these ranks, which are the lowest or the highest, in a stable sort."""
    # A GPU partitions by sorting. The CPU's partition is linear, and breaks ties by index.
    if on_gpu() or 4 * len(ranks) > x.shape[axis]:
        return cut(mx.argsort(x, axis), {axis: ranks})
    boundary = ranks.start or ranks[-1]
    chosen = mx.sort(cut(mx.argpartition(x, boundary, axis), {axis: ranks}), axis)
    return mx.take_along_axis(chosen, mx.argsort(mx.take_along_axis(x, chosen, axis), axis), axis)


def _sortable(x: mx.array) -> mx.array:
    """Metal has no sort for bools."""
    return x.astype(mx.uint8) if x.dtype == mx.bool_ else x
