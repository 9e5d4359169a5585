"""Write elements at the positions that another tensor gives."""

from typing import Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.axes import along, cut, resolve_axis, with_axis
from opmill_ops.kernels.branches import is_differentiating
from opmill_ops.kernels.gather import check_element_indices, coordinates
from opmill_ops.op import op
from opmill_ops.params import Index, Movable, Tensor
from opmill_ops.trace import guard_index, off_gpu, reserve, variable

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
Where: TypeAlias = tuple[mx.array, ...]

# Neither Metal nor CUDA scatters these.
_EIGHT_BYTES = ("int64", "uint64")
_METHODS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@op("ScatterElements", "Scatter", aliases=("put_along_axis",), cpu_for=_EIGHT_BYTES)
def scatter_elements(
    x: Tensor, indices: Index, updates: Tensor, /, *, axis: int = 0, reduction: Reduction = "none"
) -> mx.array:
    """Put each update at its own place, but at its index along `axis`.

    A `reduction` combines all updates of an element with its old value.
    """
    axis = resolve_axis(axis, x.ndim)
    check_element_indices(x.shape, indices.shape, axis)
    _check_updates(updates, indices.shape)
    positions = guard_index(indices, x.shape[axis])
    whole_rows = with_axis(x.shape, axis) == with_axis(indices.shape, axis)
    if reduction == "none" and whole_rows and updates.size:
        return mx.put_along_axis(x, positions, updates, axis)
    where = [along(mx.arange(size), other, x.ndim) for other, size in enumerate(indices.shape)]
    where[axis] = positions
    return _scatter(x, tuple(where), updates, reduction)


@op("ScatterND", cpu_for=_EIGHT_BYTES)
def scatter_nd(
    x: Tensor, indices: Index, updates: Tensor, /, *, reduction: Reduction = "none"
) -> mx.array:
    """Put updates in the slices whose coordinates lie along the last axis of `indices`.

    A `reduction` combines all updates of an element with its old value.
    """
    if indices.shape[-1:] == (0,):
        # No coordinates address the whole tensor.
        origins = mx.zeros((*indices.shape[:-1], 1), mx.int32)
        return scatter_nd(x[None], origins, updates, reduction=reduction).squeeze(0)
    where = tuple(coordinates(indices, x.shape))
    _check_updates(updates, indices.shape[:-1] + x.shape[len(where) :])
    return _scatter(x, where, updates, reduction)


@op("TensorScatter", cpu_for=_EIGHT_BYTES)
def tensor_scatter(
    cache: Movable,
    update: Movable,
    write_indices: Index | None = None,
    /,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> mx.array:
    """Write new steps into a cache along `axis`, from an index for each item of the batch."""
    axis = resolve_axis(axis, cache.ndim)
    if axis == 0:
        raise Invalid("Axis 0 is the batch: name the sequence's axis.", "invalid_axis")
    capacity = cache.shape[axis]
    steps = min(update.shape[axis], capacity) if update.ndim == cache.ndim else capacity
    _check_updates(update, with_axis(cache.shape, axis, steps))
    if write_indices is None or update.size == 0:
        return mx.concatenate([update, cut(cache, {axis: range(steps, capacity)})], axis)
    if write_indices.shape != cache.shape[:1]:
        raise Invalid("`write_indices` needs one index for each item.", "invalid_shape")
    offsets = along(mx.arange(steps, dtype=mx.int64), axis, cache.ndim)
    if mode == "linear":
        starts = guard_index(write_indices, capacity - steps + 1, negative=False)
        positions = along(starts, 0, cache.ndim) + offsets
    else:
        modulus = variable(capacity, mx.int64)
        starts = write_indices.astype(mx.int64) % modulus
        positions = (along(starts, 0, cache.ndim) + offsets) % modulus
    return mx.put_along_axis(cache, mx.stop_gradient(positions), update, axis)


def _check_updates(updates: mx.array, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        detail = f"The updates must have shape {list(shape)}, not {list(updates.shape)}."
        raise Invalid(detail, "invalid_shape")


def _scatter(x: mx.array, where: Where, updates: mx.array, reduction: Reduction) -> mx.array:
    if reduction == "mean" and x.dtype == mx.bool_:
        raise Invalid("There is no mean of bools. Cast them first.", "wrong_dtype")
    if reduction == "mul" and is_differentiating() and is_float(x):
        raise Invalid("A scatter with the reduction `mul` has no gradient.", "no_gradient")
    if updates.size == 0:
        return x
    if reduction == "none":
        result = mx.array(x)
        result[where] = updates
        return result
    if x.dtype in (mx.float16, mx.bfloat16):
        wide = _scatter(x.astype(mx.float32), where, updates.astype(mx.float32), reduction)
        return wide.astype(x.dtype)
    if reduction == "mean":
        reserve(x.shape, 32)
        return (_mean if is_float(x) else _floored_mean)(x, where, updates)
    combined: mx.array = getattr(x.at[where], _METHODS[reduction])(updates)
    return combined


def _counts(x: mx.array, where: Where) -> mx.array:
    """How many values meet at each element, its old one included."""
    return mx.ones(x.shape, mx.int32).at[where].add(1).astype(x.dtype)


def _mean(x: mx.array, where: Where, updates: mx.array) -> mx.array:
    counts, totals = _counts(x, where), x.at[where].add(updates)
    # Dividing first rounds more often, but can't overflow.
    shares = (x / counts).at[where].add(updates / counts[where])
    return mx.where(mx.isfinite(totals), totals / counts, shares)


def _floored_mean(x: mx.array, where: Where, updates: mx.array) -> mx.array:
    """Quotients and remainders are summed apart, in 64 bits, so that nothing overflows."""
    with off_gpu([x, updates, *where]):
        wide = mx.uint64 if x.dtype == mx.uint64 else mx.int64
        old, new = x.astype(wide), updates.astype(wide)
        counts = _counts(old, where)
        quotients = (old // counts).at[where].add(new // counts[where])
        remainders = (old % counts).at[where].add(new % counts[where])
        return (quotients + remainders // counts).astype(x.dtype)
