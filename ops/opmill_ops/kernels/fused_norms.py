"""Norms that a model spelled out. Their axes and parameters may be any that broadcast."""

from typing import Any

from opmill_ops.backend import mx
from opmill_ops.kernels.axes import resolve_axes
from opmill_ops.kernels.fused_linear import as_matrix, widened
from opmill_ops.kernels.normalization import layer_norm, rms_norm
from opmill_ops.kernels.reductions import average
from opmill_ops.op import op
from opmill_ops.params import Float
from opmill_ops.views import reshaped


def _is_usual(x: mx.array, axes: list[int], *parameters: mx.array | None) -> bool:
    """Whether it works along the last axis, with a parameter for each entry of that."""
    fits = all(each is None or each.shape == x.shape[-1:] for each in parameters)
    return x.ndim > 0 and axes in ([-1], [x.ndim - 1]) and fits


def _each_row(x: mx.array, *parameters: mx.array | None, axes: list[int], **_: Any) -> list[int]:
    return [0] if x.ndim > 1 and _is_usual(x, axes, *parameters) else []


@op(pipeline=False, widen=False, rows=_each_row)
def fused_layer_norm(
    x: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    /,
    *,
    axes: list[int],
    epsilon: float,
) -> mx.array:
    if _is_usual(x, axes, scale, bias):
        return reshaped(layer_norm(as_matrix(x), scale, bias, epsilon=epsilon)[0], x.shape)
    centered = widened(x) - average(widened(x), resolve_axes(axes, x.ndim))
    y = _scaled(centered, scale, axes, epsilon)
    return (y if bias is None else y + bias).astype(x.dtype)


@op(pipeline=False, widen=False, rows=_each_row)
def fused_rms_norm(
    x: Float, scale: Float | None = None, /, *, axes: list[int], epsilon: float
) -> mx.array:
    if _is_usual(x, axes, scale):
        return reshaped(rms_norm(as_matrix(x), scale, epsilon=epsilon), x.shape)
    return _scaled(widened(x), scale, axes, epsilon).astype(x.dtype)


def _scaled(x: mx.array, scale: mx.array | None, axes: list[int], epsilon: float) -> mx.array:
    squares = average(mx.square(x), resolve_axes(axes, x.ndim))
    y = x / mx.sqrt(squares + mx.array(epsilon, x.dtype))
    return y if scale is None else y * scale
