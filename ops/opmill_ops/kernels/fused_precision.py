"""What the `precision` option runs in the place of float32 ops."""

from functools import partial

from opmill_ops.backend import mx
from opmill_ops.kernels.fused_linear import Activation, each_row, linear_layer
from opmill_ops.kernels.gather import gather
from opmill_ops.kernels.quantized_matmul import (
    Packed,
    Real,
    WeightBits,
    WeightGroup,
    quantized_matmul,
)
from opmill_ops.op import op
from opmill_ops.params import Index


@op(pipeline=False, widen="cpu", rows=each_row)
def packed_linear(
    x: Real,
    residual: Real | None,
    weights: Packed,
    scales: Real,
    biases: Real,
    bias: Real | None = None,
    /,
    *,
    activation: Activation = "none",
    adds_first: bool = False,
    bits: WeightBits,
    group_size: WeightGroup,
) -> mx.array:
    """`fused_linear`, for a matrix [out, in] as `pack_weights` gives it."""
    multiply = partial(quantized_matmul, bits=bits, group_size=group_size)
    return linear_layer(
        x,
        residual,
        scales.shape[1] * group_size,
        lambda rows: multiply(rows, weights, scales, biases, bias),
        activation,
        adds_first,
    )


@op(pipeline=False, widen=False)
def packed_gather(
    weights: Packed,
    scales: Real,
    biases: Real,
    indices: Index,
    /,
    *,
    bits: WeightBits,
    group_size: WeightGroup,
) -> mx.array:
    """Rows of a packed matrix."""
    shape = (*indices.shape, scales.shape[1] * group_size)
    if indices.size == 0:
        return mx.zeros(shape, scales.dtype)
    # Scaled here, since `mx.dequantize` can't be mapped over a batch.
    words, gains, offsets = (gather(each, indices) for each in (weights, scales, biases))
    places = mx.array([1 << shift for shift in range(0, 32, bits)], mx.uint32)
    codes = (words[..., None] // places % (1 << bits)).reshape(*gains.shape, group_size)
    return (codes.astype(scales.dtype) * gains[..., None] + offsets[..., None]).reshape(shape)
