"""What ONNX Runtime's quantizer writes in the place of float ops.

Each dequantizes its inputs, runs the float op, and quantizes the result.
"""

from typing import Annotated, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.activations import leaky_relu, sigmoid
from opmill_ops.kernels.pooling import average_pool_channels_last, global_average_pool_channels_last
from opmill_ops.kernels.quantize_linear import (
    BYTES,
    Byte,
    Float32,
    dequantize_values,
    quantize_values,
    scalar,
)
from opmill_ops.kernels.sliding import AutoPad, each_sample, to_channels_first, to_channels_last
from opmill_ops.kernels.softmax import softmax, softmax_v11
from opmill_ops.op import op
from opmill_ops.params import Bool, Own, Positive, Size, Takes
from opmill_ops.values import dtype_of

ByteOrScale: TypeAlias = Own[Annotated[mx.array, Takes((*BYTES, "float32"))]]


def real_values(
    codes: mx.array | None, scale: mx.array | None, zero_point: mx.array | None
) -> mx.array:
    if codes is None:
        raise Invalid("A quantized input is missing.", "wrong_inputs")
    return dequantize_values(codes, *_parameters(scale, zero_point))


def _codes(
    values: mx.array, scale: mx.array | None, zero_point: mx.array | None, like: mx.array
) -> mx.array:
    return quantize_values(values, *_parameters(scale, zero_point), dtype_of(like))


def _parameters(
    scale: mx.array | None, zero_point: mx.array | None
) -> tuple[mx.array, mx.array | None]:
    if scale is None:
        raise Invalid("Each quantized input and the result need a scale.", "wrong_inputs")
    return scalar(scale), None if zero_point is None else scalar(zero_point)


@op("com.microsoft.QLinearAdd", differentiable=False)
def qlinear_add(
    a: Byte,
    a_scale: Float32,
    a_zero_point: Byte | None = None,
    b: Byte | None = None,
    b_scale: Float32 | None = None,
    b_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
) -> mx.array:
    """Add quantized tensors, and quantize the sum."""
    y = real_values(a, a_scale, a_zero_point) + real_values(b, b_scale, b_zero_point)
    return _codes(y, y_scale, y_zero_point, a)


@op("com.microsoft.QLinearMul", differentiable=False)
def qlinear_mul(
    a: Byte,
    a_scale: Float32,
    a_zero_point: Byte | None = None,
    b: Byte | None = None,
    b_scale: Float32 | None = None,
    b_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
) -> mx.array:
    """Multiply quantized tensors, and quantize the product."""
    y = real_values(a, a_scale, a_zero_point) * real_values(b, b_scale, b_zero_point)
    return _codes(y, y_scale, y_zero_point, a)


@op("com.microsoft.QLinearWhere", differentiable=False)
def qlinear_where(
    condition: Bool,
    a: Byte,
    a_scale: Float32,
    a_zero_point: Byte,
    b: Byte,
    b_scale: Float32,
    b_zero_point: Byte,
    y_scale: Float32,
    y_zero_point: Byte,
    /,
) -> mx.array:
    """Choose between quantized tensors, and quantize the choice."""
    y = mx.where(
        condition, real_values(a, a_scale, a_zero_point), real_values(b, b_scale, b_zero_point)
    )
    return _codes(y, y_scale, y_zero_point, a)


@op("com.microsoft.QLinearConcat", differentiable=False)
def qlinear_concat(
    y_scale: Float32, y_zero_point: Byte, /, *inputs: ByteOrScale, axis: int
) -> mx.array:
    """Join quantized tensors, each given as its codes, scale and zero point."""
    if not inputs or len(inputs) % 3:
        raise Invalid("Give codes, a scale and a zero point for each tensor.", "wrong_inputs")
    parts = [real_values(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _codes(mx.concatenate(parts, axis), y_scale, y_zero_point, y_zero_point)


@op("com.microsoft.QLinearSigmoid", differentiable=False)
def qlinear_sigmoid(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
) -> mx.array:
    """`sigmoid` of a quantized tensor, quantized."""
    return _codes(sigmoid(real_values(x, x_scale, x_zero_point)), y_scale, y_zero_point, x)


@op("com.microsoft.QLinearLeakyRelu", differentiable=False)
def qlinear_leaky_relu(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
    *,
    alpha: float = 0.01,
) -> mx.array:
    """`leaky_relu` of a quantized tensor, quantized."""
    y = leaky_relu(real_values(x, x_scale, x_zero_point), alpha=alpha)
    return _codes(y, y_scale, y_zero_point, x)


@op("com.microsoft.QLinearSoftmax", differentiable=False)
def qlinear_softmax(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
    *,
    axis: int = -1,
    opset: int = 13,
) -> mx.array:
    """`softmax` of a quantized tensor, quantized."""
    y = (softmax if opset >= 13 else softmax_v11)(real_values(x, x_scale, x_zero_point), axis=axis)
    return _codes(y, y_scale, y_zero_point, x)


@op("com.microsoft.QLinearGlobalAveragePool", differentiable=False, rows=each_sample)
def qlinear_global_average_pool(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte,
    y_scale: Float32,
    y_zero_point: Byte,
    /,
    *,
    channels_last: bool = False,
) -> mx.array:
    """`global_average_pool` of a quantized tensor, quantized."""
    real = real_values(x if channels_last else to_channels_last(x), x_scale, x_zero_point)
    y = _codes(global_average_pool_channels_last(real), y_scale, y_zero_point, x)
    return y if channels_last else to_channels_first(y)


@op("com.microsoft.QLinearAveragePool", differentiable=False, rows=each_sample)
def qlinear_average_pool(
    x: Byte,
    x_scale: Float32,
    x_zero_point: Byte | None = None,
    y_scale: Float32 | None = None,
    y_zero_point: Byte | None = None,
    /,
    *,
    kernel_shape: list[Positive],
    strides: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    channels_last: bool = False,
) -> mx.array:
    """`average_pool` of a quantized tensor, quantized."""
    means = average_pool_channels_last(
        real_values(x if channels_last else to_channels_last(x), x_scale, x_zero_point),
        kernel_shape=kernel_shape,
        strides=strides,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    y = _codes(means, y_scale, y_zero_point, x)
    return y if channels_last else to_channels_first(y)
