"""ONNX's linear quantization: `real = (code - zero_point) * scale`."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import ml_dtypes

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, FLOATS, NARROW_FLOATS, NARROW_INTEGERS, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import along, cut, resolve_axis, with_axis
from opmill_ops.kernels.casts import convert
from opmill_ops.op import op
from opmill_ops.params import Anything, DTypeAttr, Size, Takes
from opmill_ops.trace import on_gpu
from opmill_ops.values import Narrow, Value, dtype_of, mx_dtype, type_name, typed

BYTES = ("int8", "uint8")
_INTEGER_CODES = (*BYTES, "int16", "uint16", *NARROW_INTEGERS)
_CODES = _INTEGER_CODES + tuple(name for name in NARROW_FLOATS if name != "float8_e8m0fnu")
_SCALES = (*FLOATS, "float8_e8m0fnu")
# A float32 of this size has no fraction, so adding it rounds, with ties to even.
_ROUNDER = 1.5 * 2**23

Byte: TypeAlias = Annotated[mx.array, Takes(BYTES)]
Float32: TypeAlias = Annotated[mx.array, Takes(("float32",))]
# ONNX writes 0 for a dtype that is left to the inputs.
OptionalDType: TypeAlias = Literal[0] | DTypeAttr


def quantize_values(
    x: mx.array, scale: mx.array, zero_point: mx.array | None, dtype: DType
) -> mx.array:
    """Integer codes: ties go to even, and NaN to the lowest. The parameters broadcast."""
    return _integer_codes(x / scale, zero_point, dtype)


def _integer_codes(scaled: mx.array, zero_point: mx.array | None, dtype: DType) -> mx.array:
    if not on_gpu():
        return _codes_by_sums(scaled.astype(mx.float32), zero_point, dtype)
    codes = mx.round(scaled.astype(mx.float32))
    if zero_point is not None:
        codes = codes + zero_point.astype(mx.float32)
    bounds = ml_dtypes.iinfo(dtype)
    codes = mx.where(codes > bounds.min, mx.minimum(codes, bounds.max), bounds.min)
    return codes.astype(mx_dtype(dtype))


def _codes_by_sums(scaled: mx.array, zero_point: mx.array | None, dtype: DType) -> mx.array:
    """On a CPU these steps vectorize, and `round` and `where` don't."""
    bounds = ml_dtypes.iinfo(dtype)
    offset = -bounds.min - _ROUNDER
    shift = offset if zero_point is None else zero_point.astype(mx.float32) + offset
    above_lowest = mx.minimum((scaled + _ROUNDER) + shift, bounds.max - bounds.min)
    # A NaN becomes the lowest int32 on x86, and 0 on ARM.
    codes = mx.maximum(above_lowest.astype(mx.int32), 0)
    return (codes + bounds.min if bounds.min else codes).astype(mx_dtype(dtype))


def to_codes(
    scaled: mx.array, zero_point: mx.array | None, dtype: DType, saturate: bool = True
) -> mx.array | Narrow:
    """Integer or float codes, from values that are divided by their scale already."""
    if dtype.name in _INTEGER_CODES:
        return typed(_integer_codes(scaled, zero_point, dtype), dtype)
    return convert(scaled if zero_point is None else scaled + zero_point, dtype, saturate=saturate)


def dequantize_values(codes: mx.array, scale: mx.array, zero_point: mx.array | None) -> mx.array:
    """The real values, in float32. The parameters broadcast."""
    return centred(codes, zero_point) * scale.astype(mx.float32)


def centred(codes: mx.array, zero_point: mx.array | None) -> mx.array:
    """The codes less their zero point, in float32."""
    values = codes.astype(mx.float32)
    return values if zero_point is None else values - zero_point.astype(mx.float32)


def calibrate(low: mx.array, high: mx.array, dtype: DType) -> tuple[mx.array, mx.array]:
    """The scale and zero point with which the codes span `low` to `high`, widened to hold 0."""
    bounds = ml_dtypes.iinfo(dtype)
    low, high = mx.minimum(low, 0), mx.maximum(high, 0)
    scale = mx.where(high == low, 1, (high - low) / (bounds.max - bounds.min))
    return scale, quantize_values(-low, scale, mx.array(bounds.min), dtype)


def scalar(parameter: mx.array) -> mx.array:
    """A scale or zero point for a whole tensor."""
    if parameter.size != 1:
        raise Invalid("This scale or zero point must be a single number.", "invalid_shape")
    # As a view, it isn't written into a fused kernel's source: one kernel serves all layers.
    return parameter[None].reshape(())


def spread(parameter: mx.array, shape: Sequence[int], axis: int, block_size: int = 0) -> mx.array:
    """A scale or zero point for a tensor, an axis or blocks, made to broadcast to `shape`."""
    if parameter.size == 1:
        return scalar(parameter)
    axis = resolve_axis(axis, len(shape))
    length = shape[axis]
    blocks = -(-length // (block_size or 1))
    expected = with_axis(shape, axis, blocks) if block_size else (length,)
    if parameter.shape != expected:
        raise Invalid(
            f"The scale and zero point must be scalars or have shape {list(expected)}, "
            f"not {list(parameter.shape)}.",
            "invalid_shape",
        )
    if not block_size:
        return along(parameter, axis, len(shape))
    return cut(mx.repeat(parameter, min(block_size, length), axis), {axis: range(length)})


def elements_of(value: Value, name: str, dtypes: Sequence[str]) -> tuple[mx.array, DType]:
    """The elements and dtype of a tensor that may be narrow."""
    if type_name(value) not in dtypes or not isinstance(value, mx.array | Narrow):
        detail = f"'{name}' must be one of {', '.join(dtypes)}, not {type_name(value)}."
        raise Invalid(detail, "wrong_dtype")
    return value.values if isinstance(value, Narrow) else value, dtype_of(value)


def _float_dtype(chosen: OptionalDType, default: DType) -> mx.Dtype:
    if chosen != 0 and chosen.name not in FLOATS:
        raise Invalid(f"The arithmetic needs a float dtype, not {chosen}.", "invalid_attribute")
    dtype = default if chosen == 0 else chosen
    return mx_dtype(dtype) if dtype.name in FLOATS else mx.float32


@op("QuantizeLinear", "com.microsoft.QuantizeLinear", differentiable=False)
def quantize_linear(
    x: Anything,
    scale: Anything,
    zero_point: Anything = None,
    /,
    *,
    axis: int = 1,
    block_size: Size = 0,
    output_dtype: OptionalDType = 0,
    precision: OptionalDType = 0,
    saturate: bool = True,
) -> Value:
    """Round `x / scale + zero_point` to the zero point's dtype, as plain codes."""
    values, _ = elements_of(x, "x", (*FLOATS, "int32"))
    scales, scale_dtype = elements_of(scale, "scale", (*_SCALES, "int32"))
    zero, dtype = None, DTYPES["uint8"] if output_dtype == 0 else output_dtype
    if dtype.name not in _CODES:
        raise Invalid(f"output_dtype must be one of {', '.join(_CODES)}.", "invalid_attribute")
    if zero_point is not None:
        allowed = _CODES if output_dtype == 0 else [dtype.name]
        zero, dtype = elements_of(zero_point, "zero_point", allowed)
        zero = spread(zero, values.shape, axis, block_size)
    working = _float_dtype(precision, scale_dtype)
    scales = spread(scales.astype(working), values.shape, axis, block_size)
    values = values.astype(working)
    return to_codes(values / scales, zero, dtype, saturate)


@op("DequantizeLinear", "com.microsoft.DequantizeLinear", differentiable=False)
def dequantize_linear(
    x: Anything,
    scale: Anything,
    zero_point: Anything = None,
    /,
    *,
    axis: int = 1,
    block_size: Size = 0,
    output_dtype: OptionalDType = 0,
) -> mx.array:
    """Turn plain codes into `(x - zero_point) * scale`."""
    codes, dtype = elements_of(x, "x", (*_CODES, "int32"))
    scales, scale_dtype = elements_of(scale, "scale", _SCALES)
    zero = None
    if zero_point is not None:
        zero, _ = elements_of(zero_point, "zero_point", [dtype.name])
        zero = spread(zero, codes.shape, axis, block_size)
    values = dequantize_values(codes, spread(scales, codes.shape, axis, block_size), zero)
    return values.astype(_float_dtype(output_dtype, scale_dtype))


@op("DynamicQuantizeLinear", results=3, differentiable=False)
def dynamic_quantize_linear(x: Float32, /) -> tuple[mx.array, mx.array, mx.array]:
    """Give uint8 codes, a scale and a zero point that span the tensor's own range."""
    dtype = DTYPES["uint8"]
    sample = x if x.size else mx.array(0.0)
    scale, zero_point = calibrate(sample.min(), sample.max(), dtype)
    return quantize_values(x, scale, zero_point, dtype), scale, zero_point
