"""Sample images at places that other tensors give."""

import math
from typing import Any, Literal

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import along
from opmill_ops.kernels.convolution import conv_slides
from opmill_ops.kernels.einsum import einsum
from opmill_ops.kernels.interpolation import (
    FAR,
    WIDE_INTEGERS,
    Sampler,
    Tap,
    as_real,
    cubic_taps,
    linear_taps,
    rounded_to,
)
from opmill_ops.kernels.resizing import Image
from opmill_ops.kernels.sliding import to_channels_first, to_channels_last
from opmill_ops.op import op
from opmill_ops.params import Float, Own, Positive, Size
from opmill_ops.trace import reserve


def _rows_of_both(x: mx.array, grid: mx.array, **attrs: Any) -> tuple[int, ...]:
    return (0, 1) if x.shape[:1] == grid.shape[:1] else ()


@op("GridSample", cpu_for=WIDE_INTEGERS, rows=_rows_of_both)
def grid_sample(
    x: Image,
    grid: Own[Float],
    /,
    *,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> mx.array:
    """Sample `x` [batch, channels, ...] at `grid`'s points: from -1 to 1, last axis first."""
    images, rank = to_channels_last(x if mode == "nearest" else as_real(x)), x.ndim - 2
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise Invalid(f"The grid needs shape [{x.shape[0]}, ..., {rank}].", "invalid_shape")
    grid, taps = grid.astype(mx.float64) if images.dtype == mx.float64 else grid, []
    for axis, size in enumerate(x.shape[2:]):
        points = grid[..., rank - 1 - axis] + 1
        points = points / 2 * (size - 1) if align_corners else (points * size - 1) / 2
        points = mx.clip(points, -FAR - size, FAR + size)
        if mode == "nearest":
            own = [Tap(mx.round(mx.stop_gradient(points)), None)]
        else:
            own = cubic_taps(points) if mode.endswith("cubic") else linear_taps(points)
        taps.append([Tap(_brought_in(at, size, padding_mode, align_corners), w) for at, w in own])
    y = Sampler(images).at(along(mx.arange(x.shape[0]), 0, rank + 1), taps)
    return to_channels_first(y if mode == "nearest" else rounded_to(y, x.dtype))


def _brought_in(positions: mx.array, size: int, padding: str, align_corners: bool) -> mx.array:
    if padding == "reflection":
        period = max(2 * (size - align_corners), 1)
        positions = positions % period
        return mx.minimum(positions, period - (not align_corners) - positions)
    return mx.clip(positions, 0, size - 1) if padding == "border" else positions


@op("AffineGrid")
def affine_grid(theta: Float, /, *, size: list[Size], align_corners: bool = False) -> mx.array:
    """The grid with which grid_sample applies the affine maps `theta` to images of shape `size`."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise Invalid(
            "Give theta [N, 2, 3] with size [N, C, H, W], or [N, 3, 4] with [N, C, D, H, W].",
            "invalid_shape",
        )
    reserve([size[0], *size[2:], rank], 8)
    theta = theta.reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = theta[..., rank]
    for axis, length in enumerate(size[2:], start=1):
        edge = 1 if align_corners or length == 0 else 1 - 1 / length
        line = mx.array(np.linspace(-edge, edge, length), theta.dtype)
        grid = grid + along(line, axis, rank + 2) * theta[..., rank - axis]
    return grid


@op("DeformConv")
def deform_conv(
    x: Float,
    weight: Float,
    offset: Float,
    bias: Float | None = None,
    mask: Float | None = None,
    /,
    *,
    group: Positive = 1,
    offset_group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
) -> mx.array:
    """Convolve, with each tap at each place moved by `offset` and scaled by `mask`."""
    x, weight = to_channels_last(x), to_channels_last(weight)
    slides = conv_slides(
        x,
        weight,
        bias,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    batch, *sizes, channels = x.shape
    rank, kernel, stops = len(slides), weight.shape[1:-1], [slide.stops for slide in slides]
    count, share = math.prod(kernel), channels // offset_group
    wanted = [(batch, offset_group * count * factor, *stops) for factor in (rank, 1)]
    fits = offset.shape == wanted[0] and (mask is None or mask.shape == wanted[1])
    if channels % offset_group or not fits:
        raise Invalid(
            f"The offset needs shape {[*wanted[0]]}, a mask {[*wanted[1]]}, and the channels "
            "must divide by 'offset_group'.",
            "invalid_shape",
        )
    offset, taps = offset.reshape(batch * offset_group, *kernel, rank, *stops), []
    for axis, slide in enumerate(slides):
        tap = along(mx.arange(slide.kernel) * slide.dilation, axis, 2 * rank)
        stop = along(mx.arange(slide.stops) * slide.stride - slide.before, rank + axis, 2 * rank)
        points = offset[(slice(None),) * (1 + rank) + (axis,)] + (tap + stop)
        taps.append(linear_taps(mx.clip(points, -2, slide.size + 1)))
    images = mx.moveaxis(x.reshape(batch, *sizes, offset_group, share), -2, 1).flatten(0, 1)
    seen = Sampler(images).at(along(mx.arange(len(images)), 0, 2 * rank + 1), taps)
    if mask is not None:
        seen = seen * mask.reshape(*seen.shape[:-1], 1)
    places, ins = math.prod(stops), channels // group
    seen = seen.reshape(batch, offset_group, count, places, share).transpose(0, 3, 2, 1, 4)
    y = einsum(
        seen.reshape(batch, places, count, group, ins),
        weight.reshape(group, len(weight) // group, count, ins),
        equation="nptgc,gotc->ngop",
    ).reshape(batch, len(weight), *stops)
    return y if bias is None else y + along(bias, 1, y.ndim)
