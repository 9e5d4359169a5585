"""Resizing, one axis at a time, from tables that depend on the shapes alone."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field, FiniteFloat

from opmill_ops.backend import mx
from opmill_ops.dtypes import ORDINARY
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import along, check_length, resolve_axes
from opmill_ops.kernels.interpolation import WIDE_INTEGERS, as_real, cubic_weights, rounded_to
from opmill_ops.op import op
from opmill_ops.params import Size, Takes
from opmill_ops.trace import on_gpu, reserve

Image: TypeAlias = Annotated[mx.array, Takes(ORDINARY, widens=True)]
Scale: TypeAlias = Annotated[float, Field(gt=1e-30, lt=2**31)]
Table: TypeAlias = np.ndarray[Any, Any]
Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_ROUNDINGS: dict[Rounding, Callable[[Table], Table]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Up to this length, float32 has room for an index and its fraction.
_MAX_FLOAT32_LENGTH = 1 << 22


class _Stretch(NamedTuple):
    """One axis of `size` entries, whose part from `start` to `end` becomes `length`."""

    axis: int
    size: int
    length: int
    scale: float
    start: float
    end: float

    def sources(self, transformation: Transformation, precise: bool) -> Table:
        """Where each result lies in the input. Models depend on how float32 rounds this."""
        size, length = self.size, self.length
        real: Any = np.float64 if precise or max(size, length) > _MAX_FLOAT32_LENGTH else np.float32
        at, scale = np.arange(length, dtype=real), real(self.scale)
        match transformation:
            case "asymmetric":
                at = at / scale
            case "tf_half_pixel_for_nn":
                at = (at + 0.5) / scale
            case "align_corners":
                at = at * (size - 1) / max(length - 1, 1)
            case "tf_crop_and_resize":
                start, width = real(self.start), real(self.end) - real(self.start)
                at, steps = (at, length - 1) if length > 1 else (at + 1, 2)
                at = start * (size - 1) + at * width * (size - 1) / steps
            case "half_pixel_symmetric":
                at = size / 2 * (1 - length / (scale * size)) + (at + 0.5) / scale - 0.5
            case _ if transformation == "half_pixel" or length > 1:
                at = (at + 0.5) / scale - 0.5
        return np.asarray(at, np.float64).clip(-1, size)


@op("Resize", since=11, cpu_for=WIDE_INTEGERS)
def resize(
    x: Image,
    /,
    *,
    scales: list[Scale] | None = None,
    sizes: list[Size] | None = None,
    axes: list[int] | None = None,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    antialias: bool = False,
    cubic_coeff_a: FiniteFloat = -0.75,
    exclude_outside: bool = False,
    roi: list[Annotated[float, Field(gt=-1e9, lt=1e9)]] | None = None,
    extrapolation_value: float = 0.0,
) -> mx.array:
    """Resize `axes`, or all axes, by `scales` or to `sizes`."""
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    stretches = _stretches(x, axes, scales, sizes, keep_aspect_ratio_policy, roi if crops else None)
    lengths = {stretch.axis: stretch.length for stretch in stretches}
    shape = [lengths.get(axis, size) for axis, size in enumerate(x.shape)]
    reserve(shape, x.itemsize)
    if 0 in shape:
        return mx.zeros(shape, x.dtype)
    y, outside = x if mode == "nearest" else as_real(x), []
    # Shrinking first keeps what lies between no larger than the input or the result.
    for stretch in sorted(stretches, key=lambda s: (s.length / s.size, -s.axis)):
        blur = 1 / min(stretch.scale, 1) if antialias else 1
        reach = 0 if mode == "nearest" else math.ceil(blur * (2 if mode == "cubic" else 1))
        reserve([2 * reach + 1, stretch.length], 64)
        precise = y.dtype == mx.float64 and mode != "nearest"
        sources = stretch.sources(coordinate_transformation_mode, precise)
        if mode == "nearest":
            y = _take_rows(y, stretch.axis, _ROUNDINGS[nearest_mode](sources))
        else:
            positions = np.floor(sources) + np.arange(1 - reach, 1 + reach)[:, None]
            weights = _weights(np.abs(positions - sources) / blur, mode, cubic_coeff_a)
            if exclude_outside:
                weights *= (positions >= 0) & (positions < stretch.size)
            totals = weights.sum(0)
            y = _blend(y, stretch.axis, positions, weights / np.where(totals == 0, 1, totals))
        if crops:
            is_outside = mx.array(np.logical_or(sources < 0, sources > stretch.size - 1))
            outside.append(along(is_outside, stretch.axis, x.ndim))
    for is_outside in outside:
        y = mx.where(is_outside, mx.array(extrapolation_value).astype(y.dtype), y)
    return y if mode == "nearest" else rounded_to(y, x.dtype)


def _stretches(
    x: mx.array,
    axes: Sequence[int] | None,
    scales: Sequence[float] | None,
    sizes: Sequence[int] | None,
    policy: str,
    roi: Sequence[float] | None,
) -> list[_Stretch]:
    """Those axes that change."""
    axes = resolve_axes(axes or None, x.ndim)
    count, olds = len(axes), [x.shape[axis] for axis in axes]
    roi = roi or [0] * count + [1] * count
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != count or len(roi) != 2 * count:
        raise Invalid(
            f"Give either {count} scales or {count} sizes, and {2 * count} values for a 'roi'.",
            "invalid_attribute",
        )
    if sizes:
        scales = [new / old if old else 1 for new, old in zip(sizes, olds, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * count
            sizes = [int(scales[0] * old + 0.5) for old in olds]
    assert scales
    stretches = []
    for i, (axis, old, scale) in enumerate(zip(axes, olds, scales, strict=True)):
        real = np.float32 if old <= _MAX_FLOAT32_LENGTH else np.float64
        length = check_length(sizes[i] if sizes else int(real(scale) * real(old)))
        if old == 0 and length:
            raise Invalid("An empty axis can't be resized.", "invalid_shape")
        if (length, scale, roi[i], roi[count + i]) != (old, 1, 0, 1):
            stretches.append(_Stretch(axis, old, length, scale, roi[i], roi[count + i]))
    return stretches


def _weights(distances: Table, mode: Mode, cubic_coeff: float) -> Table:
    if mode == "linear":
        return np.interp(distances, [0, 1], [1, 0])
    return np.select([distances <= 1, distances < 2], cubic_weights(distances, cubic_coeff))


def _rows(x: mx.array, axis: int, positions: Table) -> mx.array:
    """Shape [*positions, other axes]. The CPU gathers fast only from a dense first axis."""
    rows = mx.moveaxis(x, axis, 0)
    indices = mx.array(np.clip(positions, 0, x.shape[axis] - 1).astype(np.int32))
    return (rows if on_gpu() else mx.contiguous(rows))[indices]


def _take_rows(x: mx.array, axis: int, positions: Table) -> mx.array:
    return mx.moveaxis(_rows(x, axis, positions), 0, axis)


def _blend(x: mx.array, axis: int, positions: Table, weights: Table) -> mx.array:
    rows = _rows(x, axis, positions)
    reserve(rows.shape, 2 * x.itemsize)
    factors = mx.array(weights, x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1))
    return mx.moveaxis((rows * factors).sum(0), 0, axis)


@op("Resize", "Upsample", since=7, until=10, pipeline=False, cpu_for=WIDE_INTEGERS)
def resize_10(x: Image, /, *, scales: list[Scale], mode: Mode) -> mx.array:
    """The first entries align. The nearest is the lower entry, or the higher when shrinking."""
    from_corner = partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode != "nearest":
        return from_corner(x, scales=scales)
    x = from_corner(x, scales=[min(scale, 1) for scale in scales], nearest_mode="ceil")
    return from_corner(x, scales=[max(scale, 1) for scale in scales], nearest_mode="floor")


@op("Upsample", until=6, pipeline=False, cpu_for=WIDE_INTEGERS)
def upsample_1(
    x: Image, /, *, height_scale: Scale, width_scale: Scale, mode: Literal["nearest", "bilinear"]
) -> mx.array:
    """The scales are two attributes."""
    scales = [1, 1, height_scale, width_scale]
    return resize_10(x, scales=scales, mode="nearest" if mode == "nearest" else "linear")
