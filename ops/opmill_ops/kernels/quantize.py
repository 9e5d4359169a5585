"""Make and unmake a pipeline's quantized tensors, which carry their own parameters."""

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, FLOATS, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import resolve_axis, with_axis
from opmill_ops.kernels.quantize_linear import (
    BYTES,
    Float32,
    calibrate,
    dequantize_values,
    quantize_values,
    spread,
)
from opmill_ops.op import op
from opmill_ops.params import Anything, DTypeAttr, Float, Number, Own
from opmill_ops.tensors import Quantized
from opmill_ops.trace import require
from opmill_ops.values import mx_dtype, type_name

# Data nearer to 0 would get a subnormal scale, which a GPU may read as 0.
_SMALLEST_REACH = 2.0**-118
# From here on, the distance between two float32 values can overflow.
_LARGEST_REACH = 2.0**126


@op(differentiable=False)
def quantize(
    x: Float,
    scale: Float32 | None = None,
    zero_point: Own[Number] | None = None,
    /,
    *,
    dtype: DTypeAttr | None = None,
    symmetric: bool = False,
    axis: int | None = None,
) -> Quantized[mx.array]:
    """Round `x / scale + zero_point` to int8 or uint8, and keep the parameters with the codes.

    Without a `scale`, both are calibrated from the data's range. `symmetric` puts 0 at the middle
    code. With an `axis`, each index along it has parameters of its own. `dtype` is by default that
    of an int8 or uint8 `zero_point`, and otherwise int8.
    """
    if dtype is None:
        given = type_name(zero_point)
        dtype = DTYPES[given if given in BYTES else "int8"]
    if dtype.name not in BYTES:
        raise Invalid(f"`dtype` must be int8 or uint8, not {dtype}.", "invalid_attribute")
    axis = None if axis is None else resolve_axis(axis, x.ndim)
    x = x.astype(mx.float32)
    if scale is not None:
        require(x == x, "NaN can't be quantized: replace it first.")
        shape = () if axis is None else (x.shape[axis],)
        scale = _checked_scale(_one_each(scale, shape))
        zero_point = _one_each(_checked_zero_point(zero_point, dtype, symmetric), shape)
    elif zero_point is None:
        require(mx.isfinite(x), "Calibration needs finite float32 data: replace NaN and infinity.")
        scale, zero_point = _calibrated(x, axis, dtype, symmetric)
    else:
        raise Invalid("Give a `scale` with the `zero_point`, or neither.", "invalid_attribute")
    scales, zeros = (spread(part, x.shape, axis or 0) for part in (scale, zero_point))
    return Quantized(quantize_values(x, scales, zeros, dtype), scale, zero_point, axis)


@op(differentiable=False)
def dequantize(x: Anything, /, *, dtype: DTypeAttr = DTYPES["float32"]) -> mx.array:
    """The real values of a quantized tensor: `(code - zero_point) * scale`."""
    if not isinstance(x, Quantized):
        raise Invalid(
            f"dequantize takes a quantized tensor, not {type_name(x)}. Send the tensor with its "
            '"quantization", or use dequantize_linear.',
            "wrong_dtype",
        )
    if dtype.name not in FLOATS:
        raise Invalid(f"`dtype` must be a float type, not {dtype}.", "invalid_attribute")
    scales, zeros = (spread(part, x.values.shape, x.axis or 0) for part in (x.scale, x.zero_point))
    return dequantize_values(x.values, scales, zeros).astype(mx_dtype(dtype))


def _calibrated(
    x: mx.array, axis: int | None, dtype: DType, symmetric: bool
) -> tuple[mx.array, mx.array]:
    others = None if axis is None else with_axis(range(x.ndim), axis)
    if x.size:
        low, high = x.min(others), x.max(others)
    else:
        low = high = mx.zeros(() if axis is None else x.shape[axis])
    reach = mx.maximum(high, -low)
    if symmetric:
        scale = mx.where(reach == 0, 1, mx.maximum(reach, _SMALLEST_REACH) / 127)
        return scale, mx.full(scale.shape, _middle(dtype), mx_dtype(dtype))
    high = mx.where(mx.logical_and(reach > 0, reach < _SMALLEST_REACH), _SMALLEST_REACH, high)
    shrink = mx.where(reach > _LARGEST_REACH, 2.0, 1.0)
    scale, zero_point = calibrate(low / shrink, high / shrink, dtype)
    return scale * shrink, zero_point


def _middle(dtype: DType) -> int:
    return 0 if dtype.kind == "i" else 128


def _checked_scale(scale: mx.array) -> mx.array:
    require(mx.logical_and(scale > 0, mx.isfinite(scale)), "`scale` must be positive and finite.")
    return scale


def _checked_zero_point(given: mx.array | None, dtype: DType, symmetric: bool) -> mx.array:
    if given is None:
        return mx.array(_middle(dtype) if symmetric else 0, mx_dtype(dtype))
    wanted = given.astype(mx.float32)
    code = quantize_values(wanted, mx.array(1.0), None, dtype)
    require(code == wanted, f"`zero_point` must be a whole number that {dtype} holds.")
    if symmetric:
        require(code == _middle(dtype), f"A symmetric `zero_point` is {_middle(dtype)}.")
    return code


def _one_each(parameter: mx.array, shape: tuple[int, ...]) -> mx.array:
    """A parameter for the whole tensor, or one for each index along the axis."""
    if parameter.size != 1 and parameter.shape != shape:
        hint = f"or lists of {shape[0]}" if shape else "unless `axis` is given"
        raise Invalid(f"`scale` and `zero_point` must be single numbers, {hint}.", "invalid_shape")
    return mx.broadcast_to(parameter.reshape(()), shape) if parameter.size == 1 else parameter
