"""Grow or crop a tensor at its edges, and blank out part of a matrix."""

from typing import Annotated, Any, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.dtypes import SIGNED
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import (
    MAX_AXIS_LENGTH,
    check_length,
    cut,
    resolve_axes,
    take,
    with_axis,
)
from opmill_ops.op import op
from opmill_ops.params import UNTIED, Float, Movable, Size, Takes
from opmill_ops.trace import reserve

Mode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
Offset: TypeAlias = Annotated[mx.array, Takes(SIGNED), UNTIED]


@op("Pad", since=11)
def pad(
    x: Movable,
    constant_value: Movable | None = None,
    /,
    *,
    pads: list[int],
    axes: list[int] | None = None,
    mode: Mode = "constant",
) -> mx.array:
    """Add entries at both ends of `axes`, or of all axes. A negative count removes some.

    `pads` has the count before each axis, and then the count after each. A step's inputs are
    in ONNX's order: x, pads, constant_value, axes.
    """
    resolved = resolve_axes(axes, x.ndim)
    if len(pads) != 2 * len(resolved):
        detail = f"`pads` needs {2 * len(resolved)} counts: one before each axis, then one after."
        raise Invalid(detail, "invalid_attribute")
    kept, margins = {}, {}
    for axis, before, after in zip(resolved, pads, pads[len(resolved) :], strict=False):
        length = check_length(before + x.shape[axis] + after)
        if length < 0:
            raise Invalid(f"`pads` removes more than all of axis {axis}.", "invalid_attribute")
        kept[axis] = range(max(-before, 0), x.shape[axis] + min(after, 0))
        if length > len(kept[axis]):
            margins[axis] = (max(before, 0), max(after, 0)) if kept[axis] else (length, 0)
    x = cut(x, kept)
    if mode == "constant":
        return _surround(x, margins, constant_value)
    for axis, (before, after) in margins.items():
        length = x.shape[axis]
        if length == 0:
            raise Invalid(f"Only `constant` can pad axis {axis}, which is empty.", "invalid_shape")
        left = _beyond(x, range(-before, 0), axis, mode)
        right = _beyond(x, range(length, length + after), axis, mode)
        x = mx.concatenate([part for part in (left, x, right) if part.shape[axis]], axis)
    return x


def _surround(x: mx.array, margins: dict[int, tuple[int, int]], fill: mx.array | None) -> mx.array:
    """Unlike `mx.pad`, this has a gradient and a batched form for the fill too."""
    if fill is not None and fill.size > 1:
        raise Invalid("`constant_value` must be one number.", "invalid_shape")
    if not margins:
        return x
    shape, inside = list(x.shape), [slice(None)] * x.ndim
    for axis, (before, after) in margins.items():
        inside[axis] = slice(before, before + shape[axis])
        shape[axis] += before + after
    scalar = mx.array(0, x.dtype) if fill is None or fill.size == 0 else fill.reshape(())
    padded = mx.broadcast_to(scalar, shape)
    if x.size:
        padded[tuple(inside)] = x
    return padded


def _beyond(x: mx.array, span: range, axis: int, mode: Mode) -> mx.array:
    """The entries that stand at these positions, which lie next to one end of the axis."""
    last = x.shape[axis] - 1
    if mode == "edge" or last == 0:
        edge = cut(x, {axis: range(1) if span.start < 0 else range(last, last + 1)})
        return mx.broadcast_to(edge, with_axis(x.shape, axis, len(span)))

    def source(position: Any) -> Any:
        return position % (last + 1) if mode == "wrap" else last - abs(position % (2 * last) - last)

    if len(span) > last:
        reserve([len(span)], 16)
        return take(x, source(mx.arange(span.start, span.stop, dtype=mx.int64)), axis)
    first, step = source(span.start), 1 if mode == "wrap" else -1
    return cut(x, {axis: range(first, first + step * len(span), step)})


@op("Pad", since=2, until=10, pipeline=False)
def pad_v2(x: Float, /, *, pads: list[int], mode: Mode, value: float) -> mx.array:
    """Pad, with the constant as an attribute."""
    return pad(x, mx.array(value, x.dtype), pads=pads, mode=mode)


@op("CenterCropPad")
def center_crop_pad(x: Movable, /, *, shape: list[Size], axes: list[int] | None = None) -> mx.array:
    """Bring `axes`, or all axes, to the sizes in `shape`: crop the middle, or pad with zeros."""
    resolved = resolve_axes(axes, x.ndim)
    if len(shape) != len(resolved):
        raise Invalid(f"`shape` needs a size for each of {len(resolved)} axes.", "invalid_shape")
    growth = [size - x.shape[axis] for axis, size in zip(resolved, shape, strict=True)]
    before = [int(total / 2) for total in growth]
    after = [total - first for total, first in zip(growth, before, strict=True)]
    return pad(x, pads=before + after, axes=resolved)


@op("Trilu")
def trilu(x: Movable, k: Offset | None = None, /, *, upper: bool = True) -> mx.array:
    """Keep each matrix from diagonal `k` upwards, or downwards, and make the rest 0."""
    if x.ndim < 2 or (k is not None and k.size != 1):
        raise Invalid("The input needs two axes or more, and `k` is one number.", "invalid_shape")
    rows, columns = x.shape[-2:]
    diagonal = mx.arange(rows, dtype=mx.int64)[:, None]
    if k is not None:
        diagonal += mx.minimum(k.reshape(()).astype(mx.int64), MAX_AXIS_LENGTH)
    column = mx.arange(columns, dtype=mx.int64)
    return mx.where(column >= diagonal if upper else column <= diagonal, x, mx.array(0, x.dtype))
