"""ONNX Runtime's ops on weights that are quantized in blocks."""

from typing import Annotated, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.dtypes import NARROW_FLOATS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import resolve_axis, take, with_axis
from opmill_ops.kernels.packing import Bytes, split_words
from opmill_ops.kernels.quantize_linear import dequantize_values, elements_of, spread
from opmill_ops.kernels.quantized_matmul import (
    Packed,
    Real,
    WeightBits,
    each_input_row,
    quantized_matmul,
)
from opmill_ops.op import op
from opmill_ops.params import Anything, Index, Positive, Size, Takes
from opmill_ops.trace import guard_index, reserve

ZeroPoints: TypeAlias = Annotated[mx.array, Takes(("uint8", "float16", "bfloat16", "float32"))]
BlockSize: TypeAlias = Literal[16, 32, 64, 128, 256, 512, 1024]

# MLX's groups are no smaller and no larger.
_MIN_GROUP, _MAX_GROUP = 32, 128


@op("com.microsoft.MatMulNBits", widen="cpu", rows=each_input_row)
def matmul_nbits(
    x: Real,
    codes: Bytes,
    scales: Real,
    zero_points: ZeroPoints | None = None,
    block_indices: Index | None = None,
    bias: Real | None = None,
    /,
    *,
    K: Positive,
    N: Positive,
    block_size: BlockSize,
    bits: WeightBits = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> mx.array:
    """`x @ matrix.T + bias`, for a matrix [N, K] as ONNX Runtime packs it.

    `x` keeps its precision at every `accuracy_level`.
    """
    if block_indices is None:
        packed = repack_nbits(
            codes, scales, zero_points, K=K, N=N, block_size=block_size, bits=bits
        )
        return repacked_matmul(x, *packed, bias, K=K, block_size=block_size, bits=bits)
    codes, scales, zeros = _by_block(codes, scales, zero_points, K, N, block_size, bits)
    block = guard_index(block_indices.flatten()[:K], scales.shape[1], negative=False).reshape(K)
    reserve((N, K), 12)
    values = split_words(codes.flatten(1), bits)[:, :K]
    y = x @ dequantize_values(values, scales[:, block], zeros[:, block]).astype(x.dtype).T
    return y if bias is None else y + bias.reshape(N)


@op(pipeline=False, widen=False, results=3, differentiable=False)
def repack_nbits(
    codes: Bytes,
    scales: Real,
    zero_points: ZeroPoints | None = None,
    /,
    *,
    K: Positive,
    N: Positive,
    block_size: BlockSize,
    bits: WeightBits,
) -> tuple[mx.array, mx.array, mx.array]:
    """MLX's form of the weights: a small block is padded to a group, and a large one is several."""
    codes, scales, zeros = _by_block(codes, scales, zero_points, K, N, block_size, bits)
    biases = (-zeros * scales).astype(scales.dtype)
    if block_size < _MIN_GROUP:
        codes = _pad_end(codes, _MIN_GROUP * bits // 8)
    if (groups := block_size // _MAX_GROUP) > 1:
        scales, biases = mx.repeat(scales, groups, 1), mx.repeat(biases, groups, 1)
    return codes.flatten(1).view(mx.uint32), scales, biases


@op(pipeline=False, widen="cpu", rows=each_input_row)
def repacked_matmul(
    x: Real,
    weights: Packed,
    scales: Real,
    biases: Real,
    bias: Real | None = None,
    /,
    *,
    K: Positive,
    block_size: BlockSize,
    bits: WeightBits,
) -> mx.array:
    """The product with what `repack_nbits` gives. Zeros in `x` meet the weights' padding."""
    if x.shape[-1:] != (K,):
        raise Invalid(f"The input must end in an axis of K = {K}.", "invalid_shape")
    blocks = -(-K // block_size)
    x = _pad_end(x, blocks * block_size)
    if block_size < _MIN_GROUP:
        x = _pad_end(mx.unflatten(x, -1, (blocks, block_size)), _MIN_GROUP).flatten(-2)
    group: Literal[32, 64, 128] = 32 if block_size <= 32 else 64 if block_size == 64 else 128
    return quantized_matmul(x, weights, scales, biases, bias, bits=bits, group_size=group)


def _pad_end(x: mx.array, length: int) -> mx.array:
    spare = length - x.shape[-1]
    return mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x


def _by_block(
    codes: mx.array,
    scales: mx.array,
    zero_points: mx.array | None,
    ins: int,
    outs: int,
    block_size: int,
    bits: int,
) -> tuple[mx.array, mx.array, mx.array]:
    """Bytes, scales and float32 zero points as [outs, blocks, ...]. Older files have them flat."""
    shape = (outs, -(-ins // block_size))
    codes, scales = codes.reshape(*shape, block_size * bits // 8), scales.reshape(shape)
    if zero_points is None:
        zero_points = mx.full(shape, 1 << (bits - 1))
    elif zero_points.dtype == mx.uint8:
        packed = zero_points.reshape(outs, -(-shape[1] * bits // 8))
        zero_points = split_words(packed, bits)[:, : shape[1]]
    return codes, scales, zero_points.reshape(shape).astype(mx.float32)


@op("com.microsoft.GatherBlockQuantized", differentiable=False)
def gather_block_quantized(
    data: Anything,
    indices: Index,
    scales: Real,
    zero_points: Anything = None,
    /,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: Size = 128,
    bits: WeightBits = 4,
) -> mx.array:
    """Gather from a table that is quantized in blocks, and dequantize what was taken.

    uint8 data holds codes of `bits` bits along its last axis. An index out of range gives zeros.
    """
    table, dtype = elements_of(data, "data", ("uint8", "int4", "uint4", *NARROW_FLOATS))
    axis, blocked = (resolve_axis(each, table.ndim) for each in (gather_axis, quantize_axis))
    width = bits if dtype.name == "uint8" else 8
    if width < 8 and axis in (blocked, table.ndim - 1):
        raise Invalid("Packed data can't be gathered on its last or its quantized axis.")
    full = (*table.shape[:-1], table.shape[-1] * 8 // width)
    block_size = block_size or full[blocked]
    by_block = with_axis(full, blocked, -(-full[blocked] // block_size))
    size, flat = full[axis], indices.flatten().astype(mx.int64)
    inside = mx.logical_and(flat >= -size, flat < size)
    rows = mx.where(inside, mx.where(flat < 0, flat + size, flat), 0)
    shape = with_axis(full, axis, rows.size)
    reserve(shape, 12)

    def taken(array: mx.array, positions: mx.array, packed: bool) -> mx.array:
        part = take(array, positions, axis)
        return split_words(part, width) if packed and width < 8 else part

    def for_each_code(parameter: mx.array, packed: bool) -> mx.array:
        stored = (*by_block[:-1], -(-by_block[-1] * width // 8)) if packed else by_block
        parameter = mx.broadcast_to(parameter, stored)
        if axis == blocked:
            return taken(parameter, rows // block_size, packed)
        return spread(
            taken(parameter, rows, packed)[..., : by_block[-1]], shape, blocked, block_size
        )

    zeros = mx.array(1 << (bits - 1)) if dtype.name == "uint8" else None
    if zero_points is not None:
        zeros = for_each_code(elements_of(zero_points, "zero_points", [dtype.name])[0], True)
    values = dequantize_values(taken(table, rows, True), for_each_code(scales, False), zeros)
    values = mx.where(inside.reshape(with_axis([1] * table.ndim, axis, rows.size)), values, 0)
    return values.reshape(with_axis(full, axis, *indices.shape))
