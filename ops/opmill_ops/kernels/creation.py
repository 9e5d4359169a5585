"""Make tensors from shapes and numbers."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, INTEGERS, NUMBERS, ORDINARY, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.axes import along, check_length, entry, resolve_axis
from opmill_ops.op import op
from opmill_ops.params import ArrayAttr, DTypeAttr, Movable, Number, Own, Size, Tensor
from opmill_ops.trace import variable
from opmill_ops.transfer import to_device
from opmill_ops.values import Value, dtype_of, map_arrays, mx_dtype, typed

_FLOAT32 = DTYPES["float32"]


@op()
def zeros(*, shape: list[Size], dtype: DTypeAttr = _FLOAT32) -> Value:
    """A tensor of zeros."""
    return constant_of_shape(shape=shape, value=np.zeros((), dtype))


@op()
def ones(*, shape: list[Size], dtype: DTypeAttr = _FLOAT32) -> Value:
    """A tensor of ones."""
    return constant_of_shape(shape=shape, value=np.ones((), dtype))


@op("ConstantOfShape", aliases=("full",), onnx_inputs=("shape",))
def constant_of_shape(*, shape: list[Size], value: ArrayAttr | None = None) -> Value:
    """A tensor that is filled with `value`, by default float32 0."""
    fill = np.zeros((), _FLOAT32) if value is None else value
    if fill.size != 1:
        raise Invalid("`value` must be one number.", "invalid_attribute")
    return map_arrays(lambda scalar: mx.broadcast_to(scalar, shape), to_device(fill.reshape(())))


@op("EyeLike", shape_only=True)
def eye_like(x: Tensor, /, *, k: int = 0, dtype: DTypeAttr | None = None) -> Value:
    """A matrix of the input's shape, with ones on diagonal `k` and zeros elsewhere."""
    if x.ndim != 2:
        raise Invalid(f"The input must be a matrix, not of rank {x.ndim}.", "invalid_shape")
    rows, columns = x.shape
    shifted = mx.arange(rows, dtype=mx.int64) + max(-rows, min(k, columns))
    return typed(shifted[:, None] == mx.arange(columns), dtype_of(x) if dtype is None else dtype)


@op(aliases=("range",))
def arange(
    *,
    start: int | float = 0,
    limit: int | float,
    delta: int | float = 1,
    dtype: DTypeAttr = _FLOAT32,
) -> mx.array:
    """The numbers from `start` up to, but without, `limit`, in steps of `delta`."""
    if dtype.name not in NUMBERS:
        raise Invalid(f"A range is of floats or integers, not {dtype}.", "wrong_dtype")
    if delta == 0 or not all(map(math.isfinite, (start, limit, delta))):
        raise Invalid("A range needs finite bounds, and a `delta` that is not 0.", "invalid_value")
    if dtype.name in INTEGERS:
        return _integer_range(Fraction(start), Fraction(limit), Fraction(delta), dtype)
    count = check_length(math.ceil(max((limit - start) / delta, 0)))
    wide = mx.float64 if dtype == np.float64 else mx.float32
    steps = mx.arange(count).astype(wide)
    return (steps * variable(float(delta), wide) + variable(float(start), wide)).astype(
        mx_dtype(dtype)
    )


def _integer_range(start: Fraction, limit: Fraction, delta: Fraction, dtype: DType) -> mx.array:
    count = check_length(max(math.ceil((limit - start) / delta), 0))
    bounds, last = np.iinfo(dtype), start + delta * (count - 1)
    if count and any(n.denominator > 1 or not bounds.min <= n <= bounds.max for n in (start, last)):
        raise Invalid(f"The range has numbers that {dtype} can't hold.", "invalid_value")
    if count > 1 and delta.denominator > 1:
        raise Invalid(f"A range of {dtype} needs a whole `delta`.", "invalid_value")
    steps = mx.arange(count)
    if start != 0 or delta != 1:
        # `mx.arange` counts in doubles. Arithmetic modulo 2**64 is exact for every integer type.
        first, stride = (variable(_as_int64(int(n)), mx.int64) for n in (start, delta))
        steps = steps * stride + first
    return steps.astype(mx_dtype(dtype))


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@op("Range", pipeline=False)
def onnx_range(
    *, start: ArrayAttr, limit: ArrayAttr, delta: ArrayAttr, stash_type: int = 1
) -> mx.array:
    """`arange` in the dtype of its bounds. Halves are counted in float32 for any `stash_type`."""
    first, end, step = (_number(bound) for bound in (start, limit, delta))
    return arange(start=first, limit=end, delta=step, dtype=start.dtype)


def _number(array: np.ndarray[Any, Any]) -> int | float:
    if array.size != 1 or array.dtype.name not in ORDINARY:
        raise Invalid("`start`, `limit` and `delta` must each be one number.", "invalid_shape")
    number: int | float = array.item()
    return number


@op("OneHot")
def one_hot(
    indices: Own[Number], values: Movable | None = None, /, *, depth: float, axis: int = -1
) -> mx.array:
    """Mark each index along a new axis of size `depth`.

    `values` is [off, on], by default float32 [0, 1]. Negative indices count from the end, and
    those out of range mark nothing. A step's inputs are in ONNX's order: indices, depth, values.
    """
    if not 1 <= depth < 2**31:
        raise Invalid("`depth` must be 1 or more, and under 2**31.", "invalid_attribute")
    if values is not None and values.shape != (2,):
        raise Invalid("`values` must be two numbers: off and on.", "invalid_shape")
    count, axis = int(depth), resolve_axis(axis, indices.ndim + 1)
    classes = along(mx.arange(count), axis, indices.ndim + 1)
    marked = mx.expand_dims(_class_of(indices, count), axis) == classes
    if values is None:
        return marked.astype(mx.float32)
    return mx.where(marked, entry(values, 1, 0), entry(values, 0, 0))


def _class_of(indices: mx.array, count: int) -> mx.array:
    """Each index as int64, counted from the front. One out of range stays so."""
    if indices.dtype == mx.uint64:
        return indices.astype(mx.int64)
    if is_float(indices):
        indices = mx.where(mx.abs(indices) < 2.0**32, indices, 2.0**32)
    whole = mx.stop_gradient(indices).astype(mx.int64)
    return mx.where(whole < 0, whole + count, whole)
