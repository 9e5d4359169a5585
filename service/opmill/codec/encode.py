"""Arrays to the wire's tensors, as values for `orjson.dumps`."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
import orjson
import pybase64

from opmill_ops.dtypes import DTYPES, NARROW_FLOATS, NARROW_INTEGERS
from opmill_ops.tensors import HostArray, HostValue, Quantized

Encoding: TypeAlias = Literal["json", "base64"]

# No single call on more elements than this, since it holds the GIL.
PIECE_ELEMENTS = 1 << 18
_TYPICAL_NUMBER_BYTES = 12
_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # dtype.name takes microseconds
_WIDER = {DTYPES[name]: np.dtype(np.float32) for name in ("bfloat16", *NARROW_FLOATS)} | {
    DTYPES[name]: np.dtype(np.int8) for name in NARROW_INTEGERS
}
_WORDS = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)


def encode_value(value: HostValue, encoding: Encoding) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [encode_value(item, encoding) for item in value]
    if isinstance(value, Quantized):
        parameters: dict[str, Any] = {
            "scale": encode_data(value.scale),
            "zero_point": encode_data(value.zero_point),
        }
        if value.axis is not None:
            parameters["axis"] = value.axis
        return encode_value(value.values, encoding) | {"quantization": parameters}
    if encoding == "json":
        return {"dtype": _NAMES[value.dtype], "shape": value.shape, "data": encode_data(value)}
    # As a fragment, orjson copies the text without scanning it for characters to escape.
    text = b"".join((b'"', pybase64.b64encode(value.ravel().view(np.uint8).data), b'"'))
    return {"dtype": _NAMES[value.dtype], "shape": value.shape, "base64": orjson.Fragment(text)}


def encode_data(array: HostArray) -> orjson.Fragment:
    """Nested JSON, with strings for non-finite values."""
    return orjson.Fragment(_dump(array) if array.ndim else _dump(array.reshape(1))[1:-1])


def encoded_size(value: HostValue, encoding: Encoding) -> int:
    """About how many bytes `encode_value` will come to."""
    if value is None:
        return 0
    if isinstance(value, list):
        return sum(encoded_size(item, encoding) for item in value)
    array = value.values if isinstance(value, Quantized) else value
    if encoding == "base64":
        return array.nbytes * 4 // 3
    # An empty array still has its rows written out.
    return (array.size or math.prod(array.shape[: array.shape.index(0)])) * _TYPICAL_NUMBER_BYTES


def _dump(array: HostArray) -> bytes:
    if array.size > PIECE_ELEMENTS:
        if rows := PIECE_ELEMENTS // (array.size // len(array)):
            pieces = [_dump(array[at : at + rows])[1:-1] for at in range(0, len(array), rows)]
        else:
            pieces = [_dump(row) for row in array]
        return b"".join((b"[", b",".join(pieces), b"]"))
    array = np.ascontiguousarray(array, _WIDER.get(array.dtype))
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    special = array[~np.isfinite(array)]
    return text.replace(b"null", b"%b") % tuple(_WORDS[(special > 0) + 2 * (special < 0)])
