"""Convolutions."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import NUMBERS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.activations import silu
from opmill_ops.kernels.convolving import convolve
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.sliding import (
    AutoPad,
    Slide,
    each_sample,
    in_both_layouts,
    per_axis,
    slides_over,
    spaced,
    split_padding,
    to_channels_first,
    to_channels_last,
)
from opmill_ops.op import op
from opmill_ops.params import Float, Positive, Size, Takes
from opmill_ops.trace import reserve


def conv_slides(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: AutoPad = "NOTSET",
) -> list[Slide]:
    """Check a convolution's channels-last operands, and say how its kernel moves."""
    _check_kernel(x, weight, kernel_shape)
    _check_channels(x, bias, group, weight.shape[-1] * group, weight.shape[0])
    return slides_over(x.shape[1:-1], weight.shape[1:-1], strides, dilations, pads, auto_pad)


def _check_kernel(x: mx.array, weight: mx.array, kernel_shape: Sequence[int] | None) -> None:
    if weight.ndim != x.ndim:
        raise Invalid(f"The weight needs {x.ndim} axes, as the input has.", "invalid_shape")
    kernel = [*weight.shape[1:-1]]
    if kernel_shape and per_axis("kernel_shape", kernel_shape, len(kernel), 0) != kernel:
        raise Invalid(f"'kernel_shape' must be the weight's, {kernel}.", "invalid_attribute")


def _check_channels(x: mx.array, bias: mx.array | None, group: int, ins: int, outs: int) -> None:
    if x.shape[-1] != ins or ins % group or outs % group:
        raise Invalid(
            f"The weight maps {ins} channels to {outs} and the input has {x.shape[-1]}: they must "
            f"match, and divide into {group} group(s).",
            "invalid_shape",
        )
    if bias is not None and bias.shape != (outs,):
        raise Invalid(f"The bias needs shape [{outs}], not {[*bias.shape]}.", "invalid_shape")


@in_both_layouts("Conv", moved=2, widen="cpu", rows=each_sample)
def conv_channels_last(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    /,
    *,
    group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> mx.array:
    """Convolve `x` [batch, channels, ...] with `weight` [out, channels / group, ...]."""
    slides = conv_slides(
        x,
        weight,
        bias,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    return convolve(x, weight, bias, slides, group)


@in_both_layouts("ConvTranspose", moved=2, widen="cpu", rows=each_sample)
def conv_transpose_channels_last(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    /,
    *,
    group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
    output_padding: list[Size] | None = None,
    output_shape: list[Size] | None = None,
) -> mx.array:
    """Convolve transposed: `x` [batch, channels, ...], `weight` [channels, out / group, ...]."""
    _check_kernel(x, weight, kernel_shape)
    _check_channels(x, bias, group, weight.shape[0], weight.shape[-1] * group)
    rank = x.ndim - 2
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    extras = per_axis("output_padding", output_padding, rank, 0)
    # Some exporters include the batch and channel axes.
    wanted = per_axis("output_shape", (output_shape or [])[-rank:], rank, -1)
    crops = []
    for i, (size, kernel) in enumerate(zip(x.shape[1:-1], weight.shape[1:-1], strict=True)):
        full = (size - 1) * strides[i] + (kernel - 1) * dilations[i] + 1 + extras[i]
        start, length = pads[i], full - pads[i] - pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            length = wanted[i] if output_shape else size * strides[i]
            start, _ = split_padding(max(full - length, 0), auto_pad)
        if min(size, kernel, length) < 1:
            raise Invalid("The input, the kernel and the result need at least one position.")
        crops.append((start, length))
    y = _by_phases(x, weight, group, strides, dilations, crops)
    return y if bias is None else y + bias


def _by_phases(
    x: mx.array,
    weight: mx.array,
    group: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    crops: Sequence[tuple[int, int]],
) -> mx.array:
    """A transposed convolution as a plain one, which multiplies no inserted zeros.

    Outputs whose positions differ by a multiple of the stride see the same taps. Each such phase
    becomes a set of output channels, and the phases are then interleaved.
    """
    rank, ins, outs = len(strides), weight.shape[0] // group, weight.shape[-1]
    slides = []
    for i, (stride, dilation, (start, length)) in enumerate(
        zip(strides, dilations, crops, strict=True)
    ):
        spacing = dilation if stride == 1 else 1
        weight = _phased(weight, 1 + 2 * i, stride, dilation // spacing)
        size, taps = x.shape[1 + i], weight.shape[1 + 2 * i]
        before = (taps - 1) * spacing
        after = max(0, -(-(start + length) // stride) - size)
        slides += slides_over([size], [taps], [1], [spacing], [before, after])
    # From [group, in, *(tap, phase), out] to [group, *phase, out, *tap, in].
    taps_at, phases_at = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    weight = weight.reshape(group, ins, *weight.shape[1:]).transpose(0, *phases_at, -1, *taps_at, 1)
    weight = weight.reshape(group * math.prod(strides) * outs, *(s.kernel for s in slides), ins)
    y = convolve(x, weight, None, slides, group)
    reserve(y.shape, y.itemsize)
    # From [batch, *stop, group, *phase, out] to [batch, *(stop, phase), group, out].
    y = y.reshape(*y.shape[:-1], group, *strides, outs)
    y = y.transpose(0, *(a for i in range(rank) for a in (1 + i, rank + 2 + i)), rank + 1, -1)
    sizes = [slide.stops * stride for slide, stride in zip(slides, strides, strict=True)]
    y = y.reshape(x.shape[0], *sizes, group * outs)
    for axis, (start, length) in enumerate(crops, start=1):
        y = spaced(y, axis, start, length)
    return y


def _phased(weight: mx.array, axis: int, stride: int, dilation: int) -> mx.array:
    """The weight with one kernel axis dilated and split in two: taps, last first, and phases."""
    head, kernel, tail = weight.shape[:axis], weight.shape[axis], weight.shape[axis + 1 :]
    span = (kernel - 1) * dilation + 1
    taps = -(-span // stride)
    if taps * stride > kernel:
        reserve([*head, taps * stride, *tail], weight.itemsize)
        spread = mx.zeros([*head, taps * stride, *tail], weight.dtype)
        spread[(slice(None),) * axis + (slice(0, span, min(dilation, span)),)] = weight
        weight = spread
    return mx.flip(weight.reshape(*head, taps, stride, *tail), axis)


@op("CausalConvWithState", widen="cpu", results=2, rows=lambda *_, **__: (0, 3))
def causal_conv(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    past_state: Float | None = None,
    /,
    *,
    dilation: Positive = 1,
    activation: Literal["none", "silu", "swish"] = "none",
) -> tuple[mx.array, mx.array]:
    """Convolve each channel of `x` [batch, channels, time] over its past; give the new state."""
    if x.ndim != 3 or weight.ndim != 3 or weight.shape[:2] != (x.shape[1], 1) or not weight.size:
        raise Invalid("causal_conv takes shapes [B, C, L] and [C, 1, K].", "invalid_shape")
    batch, channels, length = x.shape
    state = (batch, channels, (weight.shape[2] - 1) * dilation)
    reserve(state, x.itemsize)
    past_state = mx.zeros(state, x.dtype) if past_state is None else past_state
    if past_state.shape != state:
        raise Invalid(f"'past_state' needs shape {[*state]}.", "invalid_shape")
    if length == 0:
        return x, past_state
    history = mx.concatenate([to_channels_last(past_state), to_channels_last(x)], 1)
    y = conv_channels_last(
        history, to_channels_last(weight), bias, group=channels, dilations=[dilation]
    )
    if activation != "none":
        y = silu(widened(y)).astype(y.dtype)
    return to_channels_first(y), to_channels_first(history[:, length:])


@op("Col2Im", cpu_for=("int64", "uint64"), rows=each_sample)
def col2im(
    columns: Annotated[mx.array, Takes((*NUMBERS, "bool"), widens=True)],
    /,
    *,
    image_shape: list[Positive],
    block_shape: list[Positive],
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
) -> mx.array:
    """Add sliding blocks, given as [batch, channels * block size, blocks], into one image."""
    slides = slides_over(image_shape, block_shape, strides, dilations, pads)
    taps, stops = math.prod(s.kernel for s in slides), math.prod(s.stops for s in slides)
    if not slides or columns.ndim != 3 or columns.shape[1] % taps or columns.shape[2] != stops:
        raise Invalid(f"The input needs shape [N, C * {taps}, {stops}].", "invalid_shape")
    batch, channels = columns.shape[0], columns.shape[1] // taps
    sizes = [max(slide.reach, slide.before + slide.size) for slide in slides]
    reserve([batch, channels, *sizes], columns.itemsize)
    reserve([taps, stops], 8)
    places = np.zeros((1, 1), np.int64)
    for slide, size in zip(slides, sizes, strict=True):
        own = np.add.outer(
            np.arange(slide.kernel) * slide.dilation, np.arange(slide.stops) * slide.stride
        )
        places = places[:, None, :, None] * size + own[:, None]
        places = places.reshape(places.shape[0] * slide.kernel, -1)
    image = mx.zeros([math.prod(sizes), batch * channels], columns.dtype)
    if image.size:
        blocks = columns.reshape(batch * channels, taps * stops).T
        image = image.at[mx.array(places.ravel().astype(np.int32))].add(blocks)
    image = image.T.reshape(batch, channels, *sizes)
    for axis, slide in enumerate(slides, start=2):
        image = spaced(image, axis, slide.before, slide.size)
    return image
