"""Softmax and its relatives."""

import math
from collections.abc import Callable

from opmill_ops.backend import mx
from opmill_ops.kernels.axes import along, resolve_axis
from opmill_ops.kernels.numerics import quick_exp, takes_cpu_shortcut, total
from opmill_ops.op import op
from opmill_ops.params import Float
from opmill_ops.trace import on_gpu

_OVERFLOWS_128 = 2.0**121
# Below this size, a CPU spends more on each step than on its elements.
_WORTH_TWO_STEPS = 1 << 14


@op("Softmax", since=13, widen="cpu")
def softmax(x: Float, /, *, axis: int = -1) -> mx.array:
    """Exponentials, scaled so that they sum to 1 along `axis`."""
    axis = resolve_axis(axis, x.ndim)
    if on_gpu() or x.size == 0:
        return mx.softmax(x, axis, precise=True)
    # MLX's CPU kernel takes twice as long, and loses terms on a long axis.
    weights = quick_exp(_from_peak(x, axis))
    return weights / total(weights, [axis])


def masked_softmax(x: mx.array) -> mx.array:
    """`softmax` along the last axis, where a mask has left many values far below the others."""
    if x.size < _WORTH_TWO_STEPS or not takes_cpu_shortcut(x):
        return softmax(x)
    # A power that underflows takes four times as long as one of -inf, which these overflow to.
    weights = quick_exp(_from_peak(x, -1) * _OVERFLOWS_128 * (1 / _OVERFLOWS_128))
    return weights / total(weights, [x.ndim - 1])


@op("LogSoftmax", since=13)
def log_softmax(x: Float, /, *, axis: int = -1) -> mx.array:
    """The logarithm of the softmax."""
    axis = resolve_axis(axis, x.ndim)
    if x.size == 0:
        return x
    shifted = _from_peak(x, axis)
    # The peak's own 1 stays out of the sum, where it would swamp a small rest.
    peaks = mx.stop_gradient(shifted == 0).astype(x.dtype)
    rest = total(quick_exp(shifted) - peaks, [axis]) + (total(peaks, [axis]) - 1)
    return shifted - mx.log1p(rest)


@op("Hardmax", since=13, widen=False, differentiable=False)
def hardmax(x: Float, /, *, axis: int = -1) -> mx.array:
    """1 for the first of the largest values along `axis`, and 0 for the others."""
    axis = resolve_axis(axis, x.ndim)
    if x.size == 0:
        return x
    positions = along(mx.arange(x.shape[axis], dtype=mx.uint32), axis, x.ndim)
    return mx.equal(mx.argmax(x, axis, keepdims=True), positions).astype(x.dtype)


def _from_peak(x: mx.array, axis: int) -> mx.array:
    return x - mx.stop_gradient(mx.max(x, axis, keepdims=True))


@op("Softmax", until=12, pipeline=False, widen="cpu")
def softmax_v11(x: Float, /, *, axis: int = 1) -> mx.array:
    return _from_axis_on(softmax, x, axis)


@op("LogSoftmax", until=12, pipeline=False)
def log_softmax_v11(x: Float, /, *, axis: int = 1) -> mx.array:
    return _from_axis_on(log_softmax, x, axis)


@op("Hardmax", until=12, pipeline=False, widen=False, differentiable=False)
def hardmax_v11(x: Float, /, *, axis: int = 1) -> mx.array:
    return _from_axis_on(hardmax, x, axis)


def _from_axis_on(kernel: Callable[[mx.array], mx.array], x: mx.array, axis: int) -> mx.array:
    """Before opset 13, `axis` and all later axes counted as one."""
    axis = resolve_axis(axis, x.ndim)
    return kernel(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))).reshape(x.shape)
