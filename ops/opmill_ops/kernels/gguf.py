"""Decode GGUF's block formats. A decoder maps bytes [blocks, size] to float32 [blocks, ...]."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, Field

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.errors import Invalid, quote
from opmill_ops.kernels.packing import Bytes
from opmill_ops.op import op
from opmill_ops.params import DTypeAttr, Size
from opmill_ops.values import mx_dtype

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of float4_e2m1, so these formats' scales are halved.
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E8M0_SCALES = tuple(2.0 ** (code - 128) for code in range(256))
_E4M3_SCALES = tuple(
    0.0 if code == 127 else (code % 8 + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 11)
    for code in range(256)
    for exponent in [code // 8 % 16]
)


def _number(block: mx.array, start: int, dtype: mx.Dtype = mx.float16) -> mx.array:
    return mx.contiguous(block[:, start : start + dtype.size]).view(dtype).astype(mx.float32)


def _fields(data: mx.array, bits: int, run: int) -> mx.array:
    """Each run of bytes holds `run` codes in its lowest bits, the next `run` above, and so on."""
    runs = mx.unflatten(data, 1, (-1, run))
    planes = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return mx.stack(planes, 2).flatten(1).astype(mx.int32)


def _signed(data: mx.array) -> mx.array:
    return data.astype(mx.int8)


def _look_up(table: tuple[float, ...], codes: mx.array) -> mx.array:
    return mx.array(table, mx.float32)[codes]


def _in_groups(codes: mx.array, scales: mx.array, minimums: mx.array | None = None) -> mx.array:
    values = scales[..., None] * mx.unflatten(codes, 1, (scales.shape[1], -1))
    return values if minimums is None else values - minimums[..., None]


def _nibbles(data: mx.array) -> mx.array:
    return _fields(data, 4, 16)


def _five_bits(data: mx.array) -> mx.array:
    return _nibbles(data[:, 4:]) + 16 * _fields(data[:, :4], 1, 1)


def _q2_k(block: mx.array) -> mx.array:
    scales, minimums = mx.split(_nibbles(block[:, :16]), 2, 1)
    codes = _fields(block[:, 16:80], 2, 32)
    return _in_groups(codes, _number(block, 80) * scales, _number(block, 82) * minimums)


def _q3_k(block: mx.array) -> mx.array:
    codes = _fields(block[:, 32:96], 2, 32) + 4 * _fields(block[:, :32], 1, 32) - 4
    scales = _fields(block[:, 96:104], 4, 8) + 16 * _fields(block[:, 104:108], 2, 4) - 32
    return _in_groups(codes, _number(block, 108) * scales)


def _with_six_bit_scales(block: mx.array, codes: mx.array) -> mx.array:
    """Eight bytes hold the first four scales and minimums, and the top bits of the other four."""
    first = block[:, 4:12]
    second = _fields(block[:, 12:16], 4, 4) + 16 * (first // 64)
    scales, minimums = (
        mx.concatenate([first[:, part] % 64, second[:, part]], 1)
        for part in (slice(4), slice(4, 8))
    )
    return _in_groups(codes, _number(block, 0) * scales, _number(block, 2) * minimums)


def _q5_k(block: mx.array) -> mx.array:
    codes = _fields(block[:, 48:], 4, 32) + 16 * _fields(block[:, 16:48], 1, 32)
    return _with_six_bit_scales(block, codes)


def _q6_k(block: mx.array) -> mx.array:
    codes = _fields(block[:, :128], 4, 64) + 16 * _fields(block[:, 128:192], 2, 32) - 32
    return _in_groups(codes, _number(block, 208) * _signed(block[:, 192:208]))


def _iq4_xs(block: mx.array) -> mx.array:
    scales = _fields(block[:, 4:8], 4, 1) + 16 * _fields(block[:, 2:4], 2, 1) - 32
    return _in_groups(_look_up(_IQ4_LEVELS, _nibbles(block[:, 8:])), _number(block, 0) * scales)


def _tq1_0(block: mx.array) -> mx.array:
    """A byte is a fraction of 256, and its ternary digits are the codes."""
    runs = ((block[:, :32], 5), (block[:, 32:48], 5), (block[:, 48:52], 4))
    shifted = [run.astype(mx.int32) * 3**digit for run, digits in runs for digit in range(digits)]
    return _number(block, 52) * (mx.concatenate(shifted, 1) % 256 * 3 // 256 - 1)


def _fp4(block: mx.array, scale_table: tuple[float, ...], groups: int, run: int) -> mx.array:
    levels = _look_up(_FP4_LEVELS, _fields(block[:, groups:], 4, run))
    return _in_groups(levels, _look_up(scale_table, block[:, :groups]))


# The elements and bytes of a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[mx.array], mx.array]]] = {
    "gguf:q1_0": (128, 18, lambda b: _number(b, 0) * (2 * _fields(b[:, 2:], 1, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _number(b, 0) * (_nibbles(b[:, 2:]) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _number(b, 0) * _nibbles(b[:, 4:]) + _number(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: _number(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _number(b, 0) * _five_bits(b[:, 4:]) + _number(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: _number(b, 0) * _signed(b[:, 2:])),
    "gguf:q8_1": (32, 36, lambda b: _number(b, 0) * _signed(b[:, 4:])),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _number(b, 0, mx.float32) * _signed(b[:, 4:260])),
    "gguf:iq4_nl": (32, 18, lambda b: _number(b, 0) * _look_up(_IQ4_LEVELS, _nibbles(b[:, 2:]))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _number(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, lambda b: _fp4(b, _E8M0_SCALES, 1, 16)),
    "gguf:nvfp4": (64, 36, lambda b: _fp4(b, _E4M3_SCALES, 4, 8)),
}


def _known_format(name: str) -> str:
    if name not in _FORMATS:
        detail = f"opmill can't decode {quote(name)}. It decodes {', '.join(_FORMATS)}."
        raise Invalid(detail, "invalid_attribute")
    return name


Format = Annotated[
    str, AfterValidator(_known_format), Field(json_schema_extra={"enum": [*_FORMATS]})
]


@op("DequantizePacked", differentiable=False)
def dequantize_packed(
    data: Bytes,
    /,
    *,
    format: Format,
    shape: list[Size],
    output_dtype: DTypeAttr = DTYPES["float32"],
) -> mx.array:
    """Decode the bytes of a GGUF tensor, in any format but the IQ1, IQ2 and IQ3 ones."""
    elements, size, decode = _FORMATS[format]
    if output_dtype.name not in FLOATS:
        raise Invalid("output_dtype must be a float dtype.", "invalid_attribute")
    if not shape or shape[-1] % elements:
        raise Invalid(f"The shape must end in a multiple of {elements}.", "invalid_attribute")
    blocks = math.prod(shape) // elements
    if data.shape != (blocks * size,):
        raise Invalid(f"The data must be a vector of {blocks * size} bytes.", "invalid_shape")
    values = decode(data.reshape(blocks, size)) if blocks else data
    return values.reshape(shape).astype(mx_dtype(output_dtype))
