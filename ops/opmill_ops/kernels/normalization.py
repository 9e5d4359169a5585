"""Normalization."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import resolve_axes, resolve_axis
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.numerics import total
from opmill_ops.kernels.pooling import window_sums
from opmill_ops.kernels.reductions import average
from opmill_ops.kernels.sliding import each_sample, slides_over
from opmill_ops.op import op
from opmill_ops.params import Float, Own, Positive
from opmill_ops.trace import on_gpu

# ONNX's numbers for dtypes. Statistics are computed in at least float32 whatever this says.
_STASH_TYPES = {11: mx.float64, 16: mx.bfloat16}


def _moments(x: mx.array, axes: Sequence[int]) -> tuple[mx.array, mx.array, mx.array]:
    """The mean, what is left without it, and the variance."""
    mean = average(x, axes)
    centered = x - mean
    return mean, centered, average(mx.square(centered), axes)


def _inverse_root(x: mx.array, epsilon: float) -> mx.array:
    return 1 / mx.sqrt(x + mx.array(epsilon, x.dtype))


def _rows_before_axis(x: mx.array, *others: mx.array | None, axis: int, **attrs: Any) -> list[int]:
    is_shared = all(other is None or other.ndim < x.ndim for other in others)
    return [0] if is_shared and axis not in (0, -x.ndim) else []


def _trailing_axes(x: mx.array, axis: int, *parameters: mx.array | None) -> range:
    if any(p is not None and mx.broadcast_shapes(p.shape, x.shape) != x.shape for p in parameters):
        raise Invalid(f"The scale and bias must broadcast to {[*x.shape]}.", "invalid_shape")
    return range(resolve_axis(axis, x.ndim), x.ndim)


def _fits_fused(x: mx.array, axes: range, *parameters: mx.array | None) -> bool:
    """Whether `mx.fast` has one kernel for this."""
    like = (x.shape[axes[0] :], x.dtype)
    fits = all(p is None or (p.shape, p.dtype) == like for p in parameters)
    return on_gpu() and x.size > 0 and fits


def _flat(parameter: mx.array | None) -> mx.array | None:
    return None if parameter is None else parameter.flatten()


@op("LayerNormalization", widen=False, rows=_rows_before_axis)
def layer_norm(
    x: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """Give the axes from `axis` on mean 0 and variance 1, then scale and shift.

    The further results are the mean and the inverse of the standard deviation.
    """
    axes = _trailing_axes(x, axis, scale, bias)
    if output_count == 1 and _fits_fused(x, axes, scale, bias):
        y = mx.fast.layer_norm(x.flatten(axes[0]), _flat(scale), _flat(bias), epsilon)
        return (y.reshape(x.shape),)
    mean, centered, variance = _moments(widened(x), axes)
    inverse = _inverse_root(variance, epsilon)
    y = centered * inverse if scale is None else centered * inverse * scale
    y = y if bias is None else y + bias
    stash = _STASH_TYPES.get(stash_type, mx.float32)
    statistics = (mean, inverse)[: output_count - 1]
    return y.astype(x.dtype), *(statistic.astype(stash) for statistic in statistics)


@op("RMSNormalization", widen=False, rows=_rows_before_axis)
def rms_norm(
    x: Float,
    scale: Own[Float] | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> mx.array:
    """Divide the axes from `axis` on by their root mean square, then scale."""
    axes = _trailing_axes(x, axis, scale)
    if _fits_fused(x, axes, scale):
        return mx.fast.rms_norm(x.flatten(axes[0]), _flat(scale), epsilon).reshape(x.shape)
    wide = widened(x)
    y = wide * _inverse_root(average(mx.square(wide), axes), epsilon)
    return y.astype(x.dtype) if scale is None else (y * scale).astype(scale.dtype)


def _per_channel(x: mx.array, channels_last: bool, *parameters: mx.array) -> list[mx.array]:
    """The parameters, shaped to broadcast along the channels of `x`."""
    channels = x.shape[-1 if channels_last else 1] if x.ndim > 1 else 1
    if any(parameter.shape != (channels,) for parameter in parameters):
        raise Invalid(f"Each parameter needs shape [{channels}], one a channel.", "invalid_shape")
    trailing = [1] * (0 if channels_last else x.ndim - 2)
    return [parameter.reshape(channels, *trailing).astype(x.dtype) for parameter in parameters]


@op("BatchNormalization", since=9, widen=False)
def batch_norm(
    x: Float,
    scale: Own[Float],
    bias: Own[Float],
    mean: Own[Float],
    variance: Own[Float],
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    channels_last: bool = False,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """Normalize each channel by a given mean and variance, then scale and shift it.

    In training, it uses those of the batch, and also gives the updated running ones.
    """
    wide = widened(x)
    gain, shift, center, spread = _per_channel(wide, channels_last, scale, bias, mean, variance)
    statistics = []
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or output_count > 1:
        channel_axis = x.ndim - 1 if channels_last else 1
        center, _, spread = _moments(wide, [a for a in range(x.ndim) if a != channel_axis])
        statistics = [center.flatten(), spread.flatten()]
        kept = mx.array(momentum, wide.dtype)
        statistics[:0] = [
            old * kept + new * (1 - kept)
            for old, new in zip((mean, variance), statistics, strict=True)
        ]
    y = (wide - center) * (gain * _inverse_root(spread, epsilon)) + shift
    return y.astype(x.dtype), *(statistic.astype(mean.dtype) for statistic in statistics)


@op("BatchNormalization", until=8, pipeline=False)
def batch_norm_6(
    x: Float,
    *parameters: Float,
    epsilon: float,
    momentum: float,
    spatial: bool,
    is_test: bool = False,
    output_count: int,
) -> tuple[mx.array, ...]:
    """Unless `spatial`, each position of each channel has parameters of its own."""
    if len(parameters) != 4:
        raise Invalid("BatchNormalization takes five inputs.", "wrong_inputs")
    y, *statistics = batch_norm(
        x if spatial else x.flatten(1),
        *(parameter.flatten() for parameter in parameters),
        epsilon=epsilon,
        momentum=momentum,
        output_count=1 if is_test else output_count,
    )
    return y.reshape(x.shape), *(each.reshape(parameters[0].shape) for each in statistics)


@op("GroupNormalization", rows=each_sample)
def group_norm(
    x: Float,
    scale: Float,
    bias: Float,
    /,
    *,
    num_groups: Positive,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    channels_last: bool = False,
) -> mx.array:
    """Normalize each group of channels in each sample, then scale and shift each channel."""
    channels = x.shape[-1 if channels_last else 1] if x.ndim > 1 else 0
    if channels == 0 or channels % num_groups:
        raise Invalid(f"Shape {[*x.shape]} has no {num_groups} equal groups of channels.")
    # Opset 18 has parameters for each group.
    if scale.shape == bias.shape == (num_groups,) != (channels,):
        scale, bias = (mx.repeat(each, channels // num_groups) for each in (scale, bias))
    scale, bias = _per_channel(x, channels_last, scale, bias)
    if x.size == 0:
        return x
    if not channels_last:
        (y,) = layer_norm(x.reshape(x.shape[0], num_groups, -1), epsilon=epsilon)
        return y.reshape(x.shape) * scale + bias

    def by_group(per_position: mx.array) -> mx.array:
        """Reducing and broadcasting whole rows of channels is far faster than parts of them."""
        means = average(per_position, range(1, x.ndim - 1))
        grouped = mx.unflatten(means, -1, (num_groups, -1))
        return mx.broadcast_to(grouped.mean(-1, True), grouped.shape).reshape(means.shape)

    centered = x - by_group(x)
    return centered * (scale * _inverse_root(by_group(mx.square(centered)), epsilon)) + bias


@op("InstanceNormalization", rows=each_sample)
def instance_norm(
    x: Float, scale: Float, bias: Float, /, *, epsilon: float = 1e-5, channels_last: bool = False
) -> mx.array:
    """Normalize each channel of each sample, then scale and shift it."""
    _per_channel(x, channels_last, scale, bias)
    return group_norm(
        x, scale, bias, num_groups=scale.size, epsilon=epsilon, channels_last=channels_last
    )


@op("LpNormalization")
def normalize(x: Float, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> mx.array:
    """Scale the vectors along `axis` to length 1. A zero vector stays zero."""
    axes = [resolve_axis(axis, x.ndim)]
    if x.size == 0:
        return x
    # Squares of the values as they are could overflow or vanish.
    largest = mx.stop_gradient(mx.abs(x).max(axes, keepdims=True))
    is_zero = largest == 0
    x = x / mx.where(is_zero, 1, largest)
    sums = mx.where(is_zero, 1, total(mx.abs(x) if p == 1 else mx.square(x), axes))
    return x / (sums if p == 1 else mx.sqrt(sums))


@op("MeanVarianceNormalization")
def mean_variance_norm(
    x: Float, /, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> mx.array:
    """Subtract the mean over `axes`, or over all, and divide by the standard deviation."""
    _, centered, variance = _moments(x, resolve_axes(axes or None, x.ndim))
    return centered / (mx.sqrt(variance) + mx.array(epsilon, x.dtype))


@op("LRN", rows=each_sample)
def local_response_norm(
    x: Float, /, *, size: Positive, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> mx.array:
    """Divide by a power of the summed squares of `size` neighbouring channels."""
    if x.ndim < 2:
        raise Invalid("The input needs a batch axis and a channel axis.", "invalid_shape")
    if x.size == 0:
        return x
    batch, channels = x.shape[:2]
    pads = [min(pad, channels) for pad in ((size - 1) // 2, size // 2)]
    squares = mx.square(x).reshape(batch, channels, math.prod(x.shape[2:]))
    sums = window_sums(squares, slides_over([channels], [sum(pads) + 1], pads=pads))
    base = sums.reshape(x.shape) * mx.array(alpha / size, x.dtype) + mx.array(bias, x.dtype)
    # Nearly every model has this power, and roots are much faster.
    if beta == 0.75:
        return x / (mx.sqrt(base) * mx.sqrt(mx.sqrt(base)))
    return x / base ** mx.array(beta, x.dtype)
