"""Conversions between dtypes, the narrow ones included."""

import math
from functools import cache
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, NARROW, NARROW_FLOATS, NARROW_INTEGERS, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.op import op
from opmill_ops.params import Anything, DTypeAttr
from opmill_ops.values import Narrow, Value, dtype_of, mx_dtype, type_name, typed

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

_EXPONENT_ONLY = DTYPES["float8_e8m0fnu"]


@op("Cast", aliases=("astype",))
def cast(
    x: Anything, /, *, to: DTypeAttr, saturate: bool = True, round_mode: RoundMode = "up"
) -> mx.array | Narrow:
    """Convert to the dtype `to`. Floats become integers by rounding towards zero.

    `saturate` holds values to a float8 type's range, and `round_mode` is for float8_e8m0fnu.
    """
    tensor = _plain(x)
    values = tensor.values if isinstance(tensor, Narrow) else tensor
    return convert(values, to, saturate=saturate, round_mode=round_mode)


@op("CastLike")
def cast_like(
    x: Anything, like: Anything, /, *, saturate: bool = True, round_mode: RoundMode = "up"
) -> mx.array | Narrow:
    """Convert the first tensor to the dtype of the second."""
    return cast(x, to=dtype_of(_plain(like)), saturate=saturate, round_mode=round_mode)


@op("BitCast", aliases=("bitcast",), differentiable=False)
def bit_cast(x: Anything, /, *, to: DTypeAttr) -> mx.array | Narrow:
    """Read each element's bits as the dtype `to`, which must be as wide."""
    tensor = _plain(x)
    source = dtype_of(tensor)
    if _width(source) != _width(to):
        raise Invalid(
            f"{source} has {_width(source)} bits and {to} has {_width(to)}: choose one as wide.",
            "wrong_dtype",
        )
    bits = _codes(tensor) if isinstance(tensor, Narrow) else tensor
    if to.name in NARROW:
        return typed(mx.array(_values_by_code(to))[bits.view(mx.uint8)], to)
    return bits.astype(mx.bool_) if to.kind == "b" else bits.view(mx_dtype(to))


def convert(
    x: mx.array, to: DType, *, saturate: bool = True, round_mode: RoundMode = "up"
) -> mx.array | Narrow:
    """ONNX's Cast."""
    if to.name in NARROW_INTEGERS:
        info = ml_dtypes.iinfo(to)
        if is_float(x):
            # ONNX leaves a float that is out of range undefined. This is what ml_dtypes does.
            x = mx.where(mx.logical_and(x > info.min - 1, x < info.max + 1), x, 0)
        else:
            x = (x.astype(mx.int32) - info.min) % 2**info.bits + info.min
    elif to.name in NARROW_FLOATS:
        x = x if x.dtype == mx.float64 else x.astype(mx.float32)
        if to == _EXPONENT_ONLY:
            x = _to_power_of_two(x, saturate, round_mode)
        else:
            x = _to_narrow_float(x, to, saturate)
    elif x.dtype == mx.float64 and to.name in ("float16", "bfloat16"):
        # MLX goes by way of float32, and would round twice.
        x = x - mx.stop_gradient(mx.where(mx.abs(x) < 1e39, x - _rounded(x, to), 0))
    return typed(x, to)


def _plain(x: Value) -> mx.array | Narrow:
    if not isinstance(x, mx.array | Narrow):
        raise Invalid(f"Only a plain tensor can be cast, not {type_name(x)}.", "wrong_dtype")
    return x


def _binade(x: mx.array) -> mx.array:
    """The power of two at or below |x|, exactly: its exponent bits alone."""
    unsigned, mantissa = (mx.uint64, 2**52) if x.dtype == mx.float64 else (mx.uint32, 2**23)
    bits = mx.stop_gradient(mx.abs(x)).view(unsigned)
    return (bits - bits % mantissa).view(x.dtype)


def _rounded(x: mx.array, to: DType) -> mx.array:
    """Finite values, rounded to the type's precision but not held to its range."""
    info = ml_dtypes.finfo(to)
    step = mx.maximum(_binade(x), float(info.smallest_normal)) * float(info.eps)
    return mx.round(x / step) * step


def _to_narrow_float(x: mx.array, to: DType, saturate: bool) -> mx.array:
    top = float(ml_dtypes.finfo(to).max)
    # What the type makes of each of these: itself, if it has it.
    with np.errstate(all="ignore"):
        nan, inf, zero = np.array([math.nan, math.inf, -0.0]).astype(to).astype(float).tolist()
    bound = top if saturate else 2 * top
    result = _rounded(mx.clip(x, -bound, bound), to)
    if not saturate:
        result = mx.where(mx.abs(result) > top, mx.sign(result) * inf, result)
    if math.copysign(1, zero) > 0:
        result = mx.where(result == 0, 0, result)
    return result if math.isnan(nan) else mx.where(mx.isnan(x), nan, result)


def _to_power_of_two(x: mx.array, saturate: bool, round_mode: RoundMode) -> mx.array:
    low, high = 2.0**-127, 2.0**127
    size = mx.clip(mx.abs(x), low, high)
    below = mx.maximum(_binade(size), low)
    if round_mode == "down":
        result = below
    else:
        goes_up = size > below if round_mode == "up" else size >= 1.5 * below
        result = mx.where(goes_up, 2 * below, below)
    return mx.where(mx.isnan(x) if saturate else size != mx.abs(x), math.nan, result)


def _width(dtype: DType) -> int:
    if dtype.name in NARROW_INTEGERS:
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits if dtype.name in NARROW_FLOATS else 8 * dtype.itemsize


def _codes(x: Narrow) -> mx.array:
    """A narrow tensor's bits, as uint8."""
    if not is_float(x.values):
        return x.values.astype(mx.uint8) % (1 << _width(x.dtype))
    return mx.take(mx.array(_codes_by_value(x.dtype)), x.values.view(mx.uint32) // 2**16)


@cache
def _values_by_code(dtype: DType) -> np.ndarray:
    return np.arange(2 ** _width(dtype), dtype=np.uint8).view(dtype).astype(np.float32)


@cache
def _codes_by_value(dtype: DType) -> np.ndarray:
    """The top half of a float32 tells all narrow floats apart."""
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return values.astype(dtype).view(np.uint8)
