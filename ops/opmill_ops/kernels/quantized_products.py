"""Matmul and convolution on linearly quantized bytes. The integer sums are exact."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.convolution import conv_slides
from opmill_ops.kernels.convolving import convolve_integers
from opmill_ops.kernels.integer_products import bounded_matmul, is_exact
from opmill_ops.kernels.quantize_linear import (
    BYTES,
    Byte,
    Float32,
    centred,
    dynamic_quantize_linear,
    elements_of,
    scalar,
    spread,
    to_codes,
)
from opmill_ops.kernels.sliding import (
    AutoPad,
    each_sample,
    in_both_layouts,
    to_channels_first,
    to_channels_last,
)
from opmill_ops.op import op
from opmill_ops.params import Anything, Float, Own, Positive, Size, Takes
from opmill_ops.trace import is_known, on_gpu, read, reserve
from opmill_ops.values import Value, dtype_of

# A second operand and its zero point share a dtype, which need not be the first's.
OtherByte: TypeAlias = Annotated[mx.array, Takes(BYTES)]
Int32: TypeAlias = Annotated[mx.array, Takes(("int32",))]

_FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def _reach(codes: mx.array, zero_point: mx.array | None) -> int:
    """How far a code can lie from its zero point. Smaller products need fewer partial sums."""
    if zero_point is not None and not (zero_point.size and is_known(zero_point)):
        return 255
    zeros = np.asarray(0 if zero_point is None else read(zero_point))
    bounds = np.iinfo(dtype_of(codes))
    return int(max(bounds.max - int(zeros.min()), int(zeros.max()) - bounds.min))


def _product_bound(
    reach: int,
    weights: mx.array,
    zero_point: mx.array | None,
    depth: int,
    columns: Callable[[], mx.array],
) -> int:
    """What `bounded_matmul` may assume of sums of `depth` products with codes of that reach.

    Real weights are mostly small, so their own sizes often show that a sum needs no pieces. On a
    CPU that is worth a look at `columns`, the centred weights, once for each plan.
    """
    worst = reach * _reach(weights, zero_point)
    is_constant = is_known(weights) and (zero_point is None or is_known(zero_point))
    if on_gpu() or not (is_constant and weights.size) or is_exact(depth, worst):
        return worst
    reserve(weights.shape, 8)
    mean = -(-int(mx.abs(columns()).sum(0).max()) // depth)
    return reach * max(mean, 1) if is_exact(depth, reach * mean) else worst


def _per_line(parameter: mx.array, matrices: mx.array, axis: int) -> mx.array:
    """A parameter for the whole operand, or for each row (axis -2) or column (-1)."""
    if parameter.ndim < 2 or parameter.size == 1:
        return spread(parameter, matrices.shape[-2:], axis)
    fits = mx.broadcast_shapes(parameter.shape, matrices.shape) == matrices.shape
    if not fits or parameter.shape[-3 - axis] != 1:
        lines = "row" if axis == -2 else "column"
        detail = f"A scale or zero point must be one number, or one for each {lines}."
        raise Invalid(detail, "invalid_shape")
    return parameter


def _centred_lines(matrices: mx.array, zero_point: mx.array | None, axis: int) -> mx.array:
    if zero_point is None or (is_known(zero_point) and not read(zero_point).any()):
        return centred(matrices, None)
    return centred(matrices, _per_line(zero_point, matrices, axis))


def product_scale(a: mx.array, b: mx.array, a_scale: mx.array, b_scale: mx.array) -> mx.array:
    """The scale of the integer product of `a` and `b`."""
    scale = _per_line(a_scale, a, -2).astype(mx.float32) * _per_line(b_scale, b, -1)
    if b.ndim == 1 and scale.ndim > 1:
        return scale.squeeze(-1)
    return scale.squeeze(-2) if a.ndim == 1 and scale.ndim > 1 else scale


def _rows_of_a(a: mx.array, *others: mx.array | None, **_: Any) -> list[int]:
    """With fewer axes, a parameter might have an entry for each position on the first."""
    return [0] if a.ndim > 2 and all(each is None or each.ndim < 3 for each in others) else []


@op("MatMulInteger", differentiable=False, rows=_rows_of_a)
def matmul_integer(
    a: Byte,
    b: OtherByte,
    a_zero_point: Byte | None = None,
    b_zero_point: OtherByte | None = None,
    /,
) -> mx.array:
    """Multiply 8-bit matrices, less their zero points, into int32."""
    right = partial(_centred_lines, b, b_zero_point, -1)
    bound = _reach(a, a_zero_point) * _reach(b, b_zero_point)
    if b.ndim == 2:
        bound = _product_bound(_reach(a, a_zero_point), b, b_zero_point, len(b), right)
    return bounded_matmul(_centred_lines(a, a_zero_point, -2), right(), bound)


@op("QLinearMatMul", differentiable=False, widen=False)
def qlinear_matmul(
    a: Anything,
    a_scale: Float,
    a_zero_point: Anything,
    b: Anything,
    b_scale: Float,
    b_zero_point: Anything,
    y_scale: Float,
    y_zero_point: Anything,
    /,
) -> Value:
    """Multiply quantized matrices, and quantize the product."""
    left, left_dtype = elements_of(a, "a", BYTES + _FLOAT8S)
    right, right_dtype = elements_of(b, "b", BYTES + _FLOAT8S)
    left_zero, _ = elements_of(a_zero_point, "a_zero_point", [left_dtype.name])
    right_zero, _ = elements_of(b_zero_point, "b_zero_point", [right_dtype.name])
    zero, dtype = elements_of(y_zero_point, "y_zero_point", BYTES + _FLOAT8S)
    if left_dtype.name in BYTES and right_dtype.name in BYTES:
        sums = matmul_integer(left, right, left_zero, right_zero)
    else:
        sums = _centred_lines(left, left_zero, -2) @ _centred_lines(right, right_zero, -1)
    scale = product_scale(left, right, a_scale, b_scale) / _per_line(y_scale, sums, -2)
    return to_codes(sums * scale, _per_line(zero, sums, -2), dtype)


@op("com.microsoft.MatMulIntegerToFloat", differentiable=False, rows=_rows_of_a)
def matmul_integer_to_float(
    a: Byte,
    b: OtherByte,
    a_scale: Float,
    b_scale: Float,
    a_zero_point: Byte | None = None,
    b_zero_point: OtherByte | None = None,
    bias: Float | None = None,
    /,
) -> mx.array:
    """Multiply quantized matrices into floats, and add `bias`."""
    y = matmul_integer(a, b, a_zero_point, b_zero_point) * product_scale(a, b, a_scale, b_scale)
    return y if bias is None else y + bias.reshape(y.shape[-1:])


@op("com.microsoft.DynamicQuantizeMatMul", differentiable=False)
def dynamic_quantize_matmul(
    a: Float32,
    b: Byte,
    b_scale: Float32,
    b_zero_point: Byte | None = None,
    bias: Float32 | None = None,
    /,
) -> mx.array:
    """Quantize `a` by its own range, multiply it by a quantized matrix, and add `bias`."""
    codes, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@op("com.microsoft.QGemm", differentiable=False)
def qlinear_gemm(
    a: Byte,
    a_scale: Float32,
    a_zero_point: Byte,
    b: OtherByte,
    b_scale: Float32,
    b_zero_point: OtherByte,
    c: Int32 | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Own[Byte] | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    """`alpha * (a @ b + c)` for quantized matrices, in floats unless `y_scale` is given."""
    if a.ndim != 2 or b.ndim != 2 or (y_scale is None) != (y_zero_point is None):
        raise Invalid("Give two matrices, and both or neither of y_scale and y_zero_point.")
    a, b = a.T if transA else a, b.T if transB else b
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    sums = sums if c is None else sums + mx.broadcast_to(c, sums.shape)
    scale = alpha * product_scale(a, b, a_scale, b_scale)
    if y_scale is None or y_zero_point is None:
        return sums * scale
    return _requantized(sums, scale, y_scale, y_zero_point)


def _requantized(sums: mx.array, scale: mx.array, y_scale: mx.array, zero_point: mx.array) -> Value:
    scaled = sums * (scale / scalar(y_scale))
    return to_codes(scaled, scalar(zero_point), dtype_of(zero_point))


@in_both_layouts("ConvInteger", moved=2, differentiable=False, rows=each_sample)
def conv_integer_channels_last(
    x: Byte,
    weight: OtherByte,
    x_zero_point: Byte | None = None,
    weight_zero_point: OtherByte | None = None,
    /,
    *,
    group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> mx.array:
    """Convolve 8-bit tensors, less their zero points, into int32."""
    slides = conv_slides(
        x,
        weight,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    zeros = None if weight_zero_point is None else spread(weight_zero_point, weight.shape, 0)
    bound = _product_bound(
        _reach(x, x_zero_point),
        weight,
        weight_zero_point,
        math.prod(weight.shape[1:]),
        lambda: centred(weight, zeros).flatten(1).T,
    )
    x = centred(x, None if x_zero_point is None else scalar(x_zero_point))
    return convolve_integers(x, centred(weight, zeros), slides, group, bound)


@op("QLinearConv", differentiable=False, rows=each_sample)
def qlinear_conv(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte,
    weight: OtherByte,
    weight_scale: Float32,
    weight_zero_point: OtherByte,
    y_scale: Float32,
    y_zero_point: Own[Byte],
    bias: Int32 | None = None,
    /,
    *,
    group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> Value:
    """Convolve quantized tensors, add an int32 `bias`, and quantize the result."""
    sums = conv_integer_channels_last(
        to_channels_last(x),
        to_channels_last(weight),
        x_zero_point,
        weight_zero_point,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    sums = to_channels_first(sums)
    sums = sums if bias is None else sums + spread(bias, sums.shape, 1)
    scale = scalar(x_scale) * spread(weight_scale, sums.shape, 1)
    return _requantized(sums, scale, y_scale, y_zero_point)
