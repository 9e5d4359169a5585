"""Reductions and running totals. Each keeps its input's dtype, so integers wrap."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import get_annotations
from typing import Any, TypeAlias

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import INTEGERS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import div, is_float, is_signed
from opmill_ops.kernels.axes import resolve_axes, resolve_axis
from opmill_ops.kernels.branches import is_differentiating, select
from opmill_ops.kernels.numerics import precisely, quick_exp, total
from opmill_ops.op import op
from opmill_ops.params import Float, Number, Tensor
from opmill_ops.trace import variable
from opmill_ops.transfer import array_to_device
from opmill_ops.values import dtype_of

Axes: TypeAlias = Sequence[int]
# It is given resolved axes, perhaps none, and keeps them.
Reducer: TypeAlias = Callable[[mx.array, Axes], mx.array]


def reduction(onnx: str, **traits: Any) -> Callable[[Reducer], Reducer]:
    """Register a reducer, with the attributes that all of them share."""

    def register(reducer: Reducer) -> Reducer:
        def kernel(
            x: mx.array,
            /,
            *,
            axes: list[int] | None = None,
            keepdims: bool = False,
            noop_with_empty_axes: bool = False,
        ) -> mx.array:
            over = resolve_axes(axes or ([] if noop_with_empty_axes else range(x.ndim)), x.ndim)
            result = reducer(x, over).astype(x.dtype)
            return result if keepdims else mx.squeeze(result, over)

        kernel.__name__, kernel.__doc__ = reducer.__name__, reducer.__doc__
        kernel.__annotations__["x"] = get_annotations(reducer)["x"]
        op(onnx, **traits)(kernel)
        return reducer

    return register


@reduction("ReduceSum", aliases=("reduce_sum",))
def sum_(x: Number, axes: Axes) -> mx.array:
    """The sum over `axes`, by default over all."""
    return total(x, axes)


@reduction("ReduceMean", aliases=("reduce_mean",))
def mean(x: Number, axes: Axes) -> mx.array:
    """The mean over `axes`, by default over all. Integers round towards zero."""
    count = _count(x, axes)
    if not is_float(x):
        x = x.astype(mx.int64 if is_signed(x) else mx.uint64)
        return div(total(x, axes), variable(count or 1, x.dtype))
    sums, scale = _scaled_total(x, axes)
    return sums / (variable(count, x.dtype) * scale)


def average(x: mx.array, axes: Axes) -> mx.array:
    """The mean of floats in one pass, for norms, whose squares overflow long before this sum."""
    return total(x, axes) / variable(_count(x, axes), x.dtype)


def _count(x: mx.array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _scaled_total(x: mx.array, axes: Axes) -> tuple[mx.array, mx.array]:
    """The sums times a scale that keeps them finite, and that scale.

    It is 1 wherever that will do, since a smaller one would lose the smallest values.
    """
    sums, small = total(x, axes), variable(0.5 ** _count(x, axes).bit_length(), x.dtype)
    fits = mx.abs(sums) < math.inf
    return select(fits, sums, total(x * small, axes)), mx.where(fits, 1, small)


@reduction("ReduceProd", aliases=("reduce_prod",))
def prod(x: Number, axes: Axes) -> mx.array:
    """The product over `axes`, by default over all."""
    return mx.prod(x, axes, keepdims=True)


@reduction("ReduceMax", aliases=("amax", "reduce_max"))
def max_(x: Tensor, axes: Axes) -> mx.array:
    """The largest value over `axes`, by default over all."""
    return mx.max(x, axes, keepdims=True) if x.size else _fill(x, axes, _limits(x)[0])


@reduction("ReduceMin", aliases=("amin", "reduce_min"))
def min_(x: Tensor, axes: Axes) -> mx.array:
    """The smallest value over `axes`, by default over all."""
    return mx.min(x, axes, keepdims=True) if x.size else _fill(x, axes, _limits(x)[1])


def _limits(x: mx.array) -> tuple[float, float]:
    if x.dtype == mx.bool_:
        return False, True
    return (-math.inf, math.inf) if is_float(x) else (mx.iinfo(x.dtype).min, mx.iinfo(x.dtype).max)


def _fill(x: mx.array, axes: Axes, value: float) -> mx.array:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return mx.full(shape, array_to_device(np.array(value, dtype_of(x))))


@reduction("ReduceSumSquare")
def sum_square(x: Number, axes: Axes) -> mx.array:
    """The sum of squares over `axes`, by default over all."""
    return total(mx.square(x), axes)


@reduction("ReduceL1", aliases=("reduce_l1",))
def l1_norm(x: Number, axes: Axes) -> mx.array:
    """The sum of absolute values over `axes`, by default over all."""
    return total(mx.abs(x), axes)


@reduction("ReduceL2", aliases=("norm", "reduce_l2"), cpu_for=INTEGERS)
def l2_norm(x: Number, axes: Axes) -> mx.array:
    """The Euclidean length over `axes`, by default over all."""
    x = _real(x)
    # A power of two, which rounds nothing, keeps the squares from overflowing or vanishing.
    edge = variable(2.0 ** (350 if x.dtype == mx.float64 else 45), x.dtype)
    peak = mx.stop_gradient(max_(mx.abs(x), axes))
    scale = mx.square(mx.where(peak > edge, 1 / edge, mx.where(peak < 1 / edge, edge, 1)))
    squares = sum_square(x * scale, axes)
    # The root's slope is infinite at 0.
    return mx.sqrt(select(squares == 0, 0, squares) if is_differentiating() else squares) / scale


@reduction("ReduceLogSum", cpu_for=INTEGERS)
def log_sum(x: Number, axes: Axes) -> mx.array:
    """The logarithm of the sum over `axes`, by default over all."""
    sums, scale = _scaled_total(_real(x), axes)
    return mx.log(sums) - mx.log(scale)


@reduction("ReduceLogSumExp", aliases=("log_sum_exp",), cpu_for=INTEGERS)
def logsumexp(x: Number, axes: Axes) -> mx.array:
    """log(sum(exp(x))) over `axes`, by default over all, without overflow."""
    x = _real(x)
    peak = mx.stop_gradient(max_(x, axes))
    shift = mx.where(mx.isinf(peak), 0, peak)
    return mx.log(total(quick_exp(x - shift), axes)) + shift


def _real(x: mx.array) -> mx.array:
    return x if is_float(x) else x.astype(mx.float64)


@op("ArgMax", aliases=("arg_max",), differentiable=False)
def argmax(
    x: Tensor, /, *, axis: int = 0, keepdims: bool = False, select_last_index: bool = False
) -> mx.array:
    """The position of the largest value along `axis`, as int64."""
    return _position(mx.argmax, x, axis, keepdims, select_last_index)


@op("ArgMin", aliases=("arg_min",), differentiable=False)
def argmin(
    x: Tensor, /, *, axis: int = 0, keepdims: bool = False, select_last_index: bool = False
) -> mx.array:
    """The position of the smallest value along `axis`, as int64."""
    return _position(mx.argmin, x, axis, keepdims, select_last_index)


def _position(
    find: Callable[..., mx.array], x: mx.array, axis: int, keepdims: bool, last: bool
) -> mx.array:
    axis = resolve_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise Invalid(f"Axis {axis} is empty, so it has no extreme value.", "invalid_shape")
    if x.size == 0:
        return mx.sum(x, axis, keepdims).astype(mx.int64)
    if last:
        from_end = find(mx.flip(x, axis), axis, keepdims).astype(mx.int64)
        return variable(x.shape[axis] - 1, mx.int64) - from_end
    return find(x, axis, keepdims).astype(mx.int64)


@op("CumSum")
def cumsum(x: Number, /, *, axis: int, exclusive: bool = False, reverse: bool = False) -> mx.array:
    """The running sum along `axis`. With `exclusive`, each leaves its own element out."""
    return _scan(mx.cumsum, x, axis, inclusive=not exclusive, reverse=reverse)


@op("CumProd")
def cumprod(x: Number, /, *, axis: int, exclusive: bool = False, reverse: bool = False) -> mx.array:
    """The running product along `axis`. With `exclusive`, each leaves its own element out."""
    return _scan(mx.cumprod, x, axis, inclusive=not exclusive, reverse=reverse)


@op("LogCumSumExp")
def logcumsumexp(x: Float, /, *, axis: int = 0) -> mx.array:
    """log(cumsum(exp(x))) along `axis`, without overflow."""
    return _scan(mx.logcumsumexp, x, axis)


def _scan(scan: Callable[..., mx.array], x: mx.array, axis: int, **options: bool) -> mx.array:
    axis = resolve_axis(axis, x.ndim)
    return precisely(partial(scan, axis=axis, **options), x).astype(x.dtype) if x.size else x
