"""Pack small codes into words, least significant first."""

import math
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import check_length, resolve_axis
from opmill_ops.op import op
from opmill_ops.params import DTypeAttr, Size, Takes
from opmill_ops.trace import require, reserve
from opmill_ops.values import mx_dtype

Bytes: TypeAlias = Annotated[mx.array, Takes(("uint8",))]
Words: TypeAlias = Annotated[mx.array, Takes(("uint8", "uint32"))]
Bits: TypeAlias = Literal[1, 2, 3, 4, 5, 6, 7, 8]
Radix: TypeAlias = Annotated[int, Field(ge=2, le=256)]
GroupSize: TypeAlias = Annotated[int, Field(ge=1, le=63)]


def split_words(words: mx.array, bits: int) -> mx.array:
    """Each word of the last axis as fields of `bits` bits, which must divide its width."""
    return _to_digits(words, 1 << bits, 8 * words.itemsize // bits)


def _to_digits(numbers: mx.array, radix: int, count: int) -> mx.array:
    """By division, since MLX's vmap gets a shift by an array wrong."""
    if count == 1:
        return numbers
    reserve((*numbers.shape, count), numbers.itemsize)
    return (numbers[..., None] // _powers(radix, count, numbers.dtype) % radix).flatten(-2)


def _from_digits(digits: mx.array, radix: int, count: int, dtype: mx.Dtype) -> mx.array:
    """Undo `_to_digits`, with zeros to fill the last number."""
    numbers = -(-digits.shape[-1] // count)
    reserve((*digits.shape[:-1], numbers, count), dtype.size)
    spare = [(0, 0)] * (digits.ndim - 1) + [(0, numbers * count - digits.shape[-1])]
    grouped = mx.pad(digits, spare).astype(dtype).reshape(*digits.shape[:-1], numbers, count)
    return (grouped * _powers(radix, count, dtype)).sum(-1).astype(dtype)


def _powers(radix: int, count: int, dtype: mx.Dtype) -> mx.array:
    return mx.array([radix**place for place in range(count)], dtype)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits and not radix and not group_size:
        return 1 << bits, 1, bits
    if bits or not radix or not group_size or radix**group_size >= 2**63:
        detail = "Give either bits, or radix and group_size with radix ** group_size under 2 ** 63."
        raise Invalid(detail, "invalid_attribute")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _holder(width: int) -> mx.Dtype:
    return mx.uint32 if width <= 32 else mx.uint64


@op("Pack", differentiable=False)
def pack(
    codes: Bytes,
    /,
    *,
    bits: Bits | None = None,
    radix: Radix | None = None,
    group_size: GroupSize | None = None,
    axis: int = -1,
    output_type: DTypeAttr = DTYPES["uint8"],
) -> mx.array:
    """Pack codes of `bits` bits, or groups of digits in a radix, into uint8 or uint32 words."""
    if output_type.name not in ("uint8", "uint32"):
        raise Invalid("output_type must be uint8 or uint32.", "invalid_attribute")
    radix, group_size, width = _grouping(bits, radix, group_size)
    require(codes <= radix - 1, f"The codes must be under {radix}.")
    axis, word_bits = resolve_axis(axis, codes.ndim), 8 * output_type.itemsize
    groups = _from_digits(mx.moveaxis(codes, axis, -1), radix, group_size, _holder(width))
    # Groups and words are both made of whole pieces of this many bits.
    piece = math.gcd(width, word_bits)
    check_length(groups.shape[-1] * width // piece)
    pieces = _to_digits(groups, 1 << piece, width // piece)
    words = _from_digits(pieces, 1 << piece, word_bits // piece, mx_dtype(output_type))
    return mx.moveaxis(words, -1, axis)


@op("Unpack", differentiable=False)
def unpack(
    words: Words,
    /,
    *,
    count: Size,
    bits: Bits | None = None,
    radix: Radix | None = None,
    group_size: GroupSize | None = None,
    axis: int = -1,
) -> mx.array:
    """Undo `pack`, giving `count` uint8 codes along the axis."""
    radix, group_size, width = _grouping(bits, radix, group_size)
    axis, word_bits = resolve_axis(axis, words.ndim), 8 * words.itemsize
    used_bits = -(-count // group_size) * width
    if words.shape[axis] != (needed := -(-used_bits // word_bits)):
        detail = f"{count} codes take {needed} words, but the axis has {words.shape[axis]}."
        raise Invalid(detail, "invalid_shape")
    piece = math.gcd(width, word_bits)
    check_length(needed * word_bits // piece)
    pieces = split_words(mx.moveaxis(words, axis, -1), piece)[..., : used_bits // piece]
    groups = _from_digits(pieces, 1 << piece, width // piece, _holder(width))
    return mx.moveaxis(
        _to_digits(groups, radix, group_size)[..., :count].astype(mx.uint8), -1, axis
    )
