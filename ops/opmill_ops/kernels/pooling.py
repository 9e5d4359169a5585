"""Pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.reductions import mean
from opmill_ops.kernels.sliding import (
    AutoPad,
    Slide,
    each_sample,
    in_both_layouts,
    padded,
    per_axis,
    slides_over,
    spaced,
)
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Number, Positive, Size
from opmill_ops.trace import guard_index, reserve

Power: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# Arrays of one shape that are pooled together, and what makes one such of an earlier and a later.
Parts: TypeAlias = Sequence[mx.array]
Merge: TypeAlias = Callable[[Parts, Parts], Parts]


def _pooled(parts: Parts, slides: Sequence[Slide], merge: Merge) -> Parts:
    """Merge each window of the padded parts, axis by axis. On a GPU the steps fuse."""
    for axis, slide in reversed([*enumerate(slides, start=1)]):
        parts = _pooled_along(parts, axis, slide, merge)
    return parts


def _pooled_along(parts: Parts, axis: int, slide: Slide, merge: Merge) -> Parts:
    def tap(index: int) -> Parts:
        return [spaced(x, axis, index * slide.dilation, slide.stops, slide.stride) for x in parts]

    if slide.kernel <= 3:
        pooled = tap(0)
        for index in range(1, slide.kernel):
            pooled = merge(pooled, tap(index))
        return pooled
    # Merging neighbours first halves the taps, so a wide window takes few steps.
    step = math.gcd(slide.stride, 2 * slide.dilation)
    halved = slide._replace(
        kernel=slide.kernel // 2, stride=slide.stride // step, dilation=2 * slide.dilation // step
    )
    pairs = _pooled_along(
        parts, axis, slide._replace(kernel=2, stride=step, stops=halved.reach), merge
    )
    pooled = _pooled_along(pairs, axis, halved, merge)
    return merge(pooled, tap(slide.kernel - 1)) if slide.kernel % 2 else pooled


def window_sums(x: mx.array, slides: Sequence[Slide]) -> mx.array:
    return _pooled([padded(x, slides)], slides, lambda a, b: [a[0] + b[0]])[0]


def _larger(earlier: Parts, later: Parts) -> Parts:
    """Values, and their positions if given. A tie goes to the earlier, as does the gradient."""
    values = mx.maximum(later[0], earlier[0])
    if len(earlier) == 1:
        return [values]
    is_larger = mx.logical_or(later[0] > earlier[0], mx.isnan(later[0]))
    is_later = mx.logical_or(is_larger, earlier[1] < 0)
    return values, mx.where(is_later, later[1], earlier[1])


# Indices count the samples before theirs, so batches can't be laid end to end.
@in_both_layouts("MaxPool", widen=False)
def max_pool_channels_last(
    x: Number,
    /,
    *,
    kernel_shape: list[Positive],
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    storage_order: bool = False,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """The largest value in each window of `x` [batch, channels, ...], and its flat index."""
    batch, *sizes, channels = x.shape
    slides = slides_over(sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = -math.inf if mx.issubdtype(x.dtype, mx.floating) else mx.iinfo(x.dtype).min
    parts = [padded(x, slides, lowest)]
    if output_count > 1:
        reserve(parts[0].shape, 16)
        flat = mx.arange(x.size, dtype=mx.int64)
        flat = flat.reshape(batch, channels, *(sizes[::-1] if storage_order else sizes))
        space = range(x.ndim - 1, 1, -1) if storage_order else range(2, x.ndim)
        parts.append(padded(flat.transpose(0, *space, 1), slides, -1))
    return tuple(_pooled(parts, slides, _larger))


@in_both_layouts("AveragePool", rows=each_sample)
def average_pool_channels_last(
    x: Float,
    /,
    *,
    kernel_shape: list[Positive],
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> mx.array:
    """The mean of each window of `x` [batch, channels, ...]."""
    slides = slides_over(x.shape[1:-1], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums, counts = window_sums(x, slides), mx.ones(1, x.dtype)
    for slide in slides:
        own = mx.array(_taps_inside(slide, count_include_pad), x.dtype)
        counts = counts[..., None, :] * own[:, None]
    return sums / counts


def _taps_inside(slide: Slide, with_padding: bool) -> np.ndarray:
    """For each window, or for all if they agree: how many of its taps count."""
    low, high = slide.before, slide.before + slide.size
    if with_padding:
        low, high = 0, high + slide.after
    if low == 0 and slide.reach <= high:
        return np.array([slide.kernel])
    starts = np.arange(slide.stops) * slide.stride
    first, end = np.clip(-((starts - [[low], [high]]) // slide.dilation), 0, slide.kernel)
    return np.asarray(np.maximum(end - first, 1))


@in_both_layouts("LpPool", rows=each_sample)
def lp_pool_channels_last(
    x: Float,
    /,
    *,
    kernel_shape: list[Positive],
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    p: Power = 2,
) -> mx.array:
    """The p-norm of each window of `x` [batch, channels, ...]."""
    slides = slides_over(x.shape[1:-1], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = window_sums(mx.square(x) if p == 2 else mx.abs(x) ** mx.array(p, x.dtype), slides)
    # The root's slope at zero is infinite.
    safe = mx.where(sums == 0, 1, sums)
    return mx.where(sums == 0, 0, mx.sqrt(safe) if p == 2 else safe ** mx.array(1 / p, x.dtype))


@in_both_layouts("GlobalAveragePool", rows=each_sample)
def global_average_pool_channels_last(x: Float, /) -> mx.array:
    """The mean of each channel of `x` [batch, channels, ...]."""
    return mean(x, range(1, x.ndim - 1))


@in_both_layouts("GlobalMaxPool", widen=False, rows=each_sample)
def global_max_pool_channels_last(x: Number, /) -> mx.array:
    """The largest value in each channel of `x` [batch, channels, ...]."""
    return x.max(tuple(range(1, x.ndim - 1)), keepdims=True)


@in_both_layouts("GlobalLpPool", rows=each_sample)
def global_lp_pool_channels_last(x: Float, /, *, p: Power = 2) -> mx.array:
    """The p-norm of each channel of `x` [batch, channels, ...]."""
    return lp_pool_channels_last(x, kernel_shape=[*x.shape[1:-1]], p=p)


@op("MaxUnpool")
def max_unpool(
    x: Float,
    indices: Index,
    /,
    *,
    kernel_shape: list[Positive],
    strides: list[Positive] | None = None,
    pads: list[Size] | None = None,
    output_shape: list[Size] | None = None,
) -> mx.array:
    """Put values back at the flat `indices` that max_pool gave, with zeros elsewhere."""
    rank = x.ndim - 2
    if rank < 1 or indices.shape != x.shape:
        raise Invalid("The values and indices need one shape, [N, C, ...].", "invalid_shape")
    kernel = per_axis("kernel_shape", kernel_shape, rank, 1)
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    shape = [*x.shape[:2]] + [
        (size - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i]
        for i, size in enumerate(x.shape[2:])
    ]
    shape = output_shape or shape
    if len(shape) != x.ndim or min(shape) < 0:
        raise Invalid(f"The result can't have shape {shape[:16]}.", "invalid_shape")
    reserve(shape, x.itemsize)
    flat = mx.zeros(math.prod(shape), x.dtype)
    if x.size:
        flat[guard_index(indices.flatten(), flat.size, negative=False)] = x.flatten()
    return flat.reshape(shape)
