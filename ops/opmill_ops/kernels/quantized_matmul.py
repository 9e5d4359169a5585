"""Products with weights in MLX's packed form.

Each row of a matrix [out, in] is cut into groups, and a weight is `code * scale + bias` with its
group's scale and bias. The codes fill uint32 words from the lowest bits.
"""

from typing import Annotated, Any, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.op import op
from opmill_ops.params import Takes
from opmill_ops.trace import on_cuda, on_gpu, require, reserve

Real: TypeAlias = Annotated[mx.array, Takes(("float16", "bfloat16", "float32"), widens=True)]
Packed: TypeAlias = Annotated[mx.array, Takes(("uint32",))]
WeightBits: TypeAlias = Literal[2, 4, 8]
WeightGroup: TypeAlias = Literal[32, 64, 128]

MIN_CUDA_GEMM_ROWS = 8


def each_input_row(x: mx.array, *_: Any, **__: Any) -> list[int]:
    return [0] if x.ndim > 1 else []


@op(results=3, widen=False, differentiable=False)
def pack_weights(
    matrix: Real, /, *, bits: WeightBits = 4, group_size: WeightGroup = 64
) -> tuple[mx.array, ...]:
    """Quantize a matrix [out, in] for `quantized_matmul`: packed weights, scales and biases."""
    if matrix.ndim != 2 or matrix.size == 0 or matrix.shape[1] % group_size:
        raise Invalid(
            f"pack_weights takes a matrix [out, in] in which `in` is a multiple of the group_size, "
            f"{group_size}, not {list(matrix.shape)}.",
            "invalid_shape",
        )
    # Above this, MLX's scales overflow.
    require(mx.abs(matrix) < 1e30, "The weights must be finite, and below 1e30 in size.")
    return tuple(mx.quantize(matrix, group_size, bits))


@op(differentiable=False)
def unpack_weights(
    weights: Packed,
    scales: Real,
    biases: Real,
    /,
    *,
    bits: WeightBits = 4,
    group_size: WeightGroup = 64,
) -> mx.array:
    """The matrix [out, in] that packed weights stand for."""
    reserve(_matrix_shape(weights, scales, biases, bits, group_size), scales.itemsize)
    return mx.dequantize(weights, scales, biases, group_size, bits)


@op(widen="cpu", rows=each_input_row)
def quantized_matmul(
    x: Real,
    weights: Packed,
    scales: Real,
    biases: Real,
    addend: Real | None = None,
    /,
    *,
    bits: WeightBits = 4,
    group_size: WeightGroup = 64,
) -> mx.array:
    """`x @ matrix.T + addend`, for a matrix [out, in] as `pack_weights` gives it."""
    outs, ins = _matrix_shape(weights, scales, biases, bits, group_size)
    if x.shape[-1:] != (ins,) or (addend is not None and addend.shape != (outs,)):
        raise Invalid(
            f"With {bits} bits the weights are [{outs}, {ins}]: x must end in an axis of {ins}, "
            f"and an addend must have shape [{outs}].",
            "invalid_shape",
        )
    rows = x.reshape(x.size // ins, ins)
    if not on_gpu() and rows.shape[0] > 1:
        y = _by_blas(rows, weights, scales, biases, bits)
    elif x.size and _suits_mlx(rows, group_size):
        y = mx.quantized_matmul(rows, weights, scales, biases, True, group_size, bits)
    else:
        y = rows @ unpack_weights(weights, scales, biases, bits=bits, group_size=group_size).T
    return (y if addend is None else y + addend).reshape(*x.shape[:-1], outs)


def _suits_mlx(rows: mx.array, group_size: int) -> bool:
    # CUDA's float32 kernel for many rows takes 17 s to compile, and can't launch for groups of 128.
    is_many = on_cuda() and rows.dtype == mx.float32 and len(rows) >= MIN_CUDA_GEMM_ROWS
    # With one group in a row, it would round float32 to TF32.
    return rows.shape[1] > group_size and not is_many


def _by_blas(
    x: mx.array, weights: mx.array, scales: mx.array, biases: mx.array, bits: int
) -> mx.array:
    """On a CPU, MLX's kernel takes as long for each row as this does for a dozen.

    The codes at one place in each byte make a matrix of their own, which unpacks with SIMD.
    """
    (outs, groups), places, middle = scales.shape, 8 // bits, 1 << (bits - 1)
    reserve((outs, x.shape[1]), 8)
    data = weights.view(mx.uint8).reshape(outs, groups, -1)
    # The codes count from their middle, so that the terms don't cancel.
    y = mx.unflatten(x, 1, (groups, -1)).sum(2) @ (biases + middle * scales).T
    for place in range(places):
        codes = (data >> place * bits) & ((1 << bits) - 1) if places > 1 else data
        matrix = (codes - middle).view(mx.int8) * scales[..., None]
        y = y + x[:, place::places] @ matrix.flatten(1).T
    return y


def _matrix_shape(
    weights: mx.array, scales: mx.array, biases: mx.array, bits: int, group_size: int
) -> tuple[int, int]:
    if weights.ndim != 2 or weights.size == 0:
        raise Invalid("The packed weights must be a matrix that is not empty.", "invalid_shape")
    outs, ins = weights.shape[0], weights.shape[1] * 32 // bits
    if not scales.shape == biases.shape == (outs, ins / group_size):
        raise Invalid(
            f"With {bits} bits the weights are [{outs}, {ins}], which doesn't fit scales "
            f"{list(scales.shape)} and biases {list(biases.shape)} in groups of {group_size}. "
            "Give the bits and group_size that they were packed with.",
            "invalid_shape",
        )
    return outs, ins
