"""Stand-ins for MLX functions that are inexact or slow in float32 on a CPU, and long sums."""

import math
from collections.abc import Callable, Sequence

from opmill_ops.backend import mx
from opmill_ops.kernels.axes import cut, with_axis
from opmill_ops.kernels.branches import is_differentiating
from opmill_ops.trace import on_gpu, reserve

# The most terms that one sum takes. A CPU adds them one by one, and a GPU in a shallow tree.
_CPU_TERMS, _GPU_TERMS = 128, 1 << 14


def is_cpu_float32(x: mx.array) -> bool:
    return x.dtype == mx.float32 and not on_gpu()


def takes_cpu_shortcut(x: mx.array) -> bool:
    """Whether to use a form that is quicker on a CPU, but whose gradient is not to be trusted."""
    return is_cpu_float32(x) and not is_differentiating()


def precisely(function: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    """On a CPU, apply the function in float64, where MLX leaves it to the C library."""
    if not is_cpu_float32(x):
        return function(x)
    reserve(x.shape, 16)
    return function(x.astype(mx.float64)).astype(mx.float32)


def quick_exp(x: mx.array) -> mx.array:
    """On a CPU `power` takes a third of `exp`'s time. Its relative error is 3e-8 times x."""
    return mx.power(math.e, x) if is_cpu_float32(x) else mx.exp(x)


def logistic(x: mx.array) -> mx.array:
    return 1 / (1 + quick_exp(-x)) if takes_cpu_shortcut(x) else mx.sigmoid(x)


def total(x: mx.array, axes: Sequence[int]) -> mx.array:
    """The sum over these axes, which are kept. It goes in stages, so that no term is lost."""
    terms = _GPU_TERMS if on_gpu() else _CPU_TERMS
    if not mx.issubdtype(x.dtype, mx.floating) or math.prod(x.shape[a] for a in axes) <= terms:
        return mx.sum(x, axes, keepdims=True)
    for axis in sorted(axes, reverse=True):
        while x.shape[axis] > terms:
            x = _sum_blocks(x, axis, terms)
        x = mx.sum(x, axis, keepdims=True)
    return x


def _sum_blocks(x: mx.array, axis: int, size: int) -> mx.array:
    length = x.shape[axis]
    count, rest = divmod(length, size)
    blocks = cut(x, {axis: range(length - rest)}).reshape(with_axis(x.shape, axis, count, size))
    sums = mx.sum(blocks, axis + 1)
    if not rest:
        return sums
    last = mx.sum(cut(x, {axis: range(length - rest, length)}), axis, keepdims=True)
    return mx.concatenate([sums, last], axis)
