"""Long JSON arrays, read a piece at a time once their dtype is known.

No Python object is kept for an element, and no single call holds the GIL for long.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opmill.codec import elements, syntax
from opmill_ops.dtypes import DType
from opmill_ops.errors import Unreadable
from opmill_ops.tensors import HostArray

try:
    from simdjson import Parser

    HAS_SIMD = True
except ImportError:
    HAS_SIMD = False

PIECE_BYTES = 1 << 17
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


@dataclass(frozen=True)
class ArrayText:
    """`body[start:end]`, which runs from a `[` to a `]`."""

    body: bytes
    start: int
    end: int

    def parse(self) -> Any:
        return syntax.parse(self.body[self.start : self.end])

    def read(self, dtype: DType) -> tuple[HostArray, tuple[int, ...]]:
        """The elements in row-major order, and their shape."""
        parser = Parser() if HAS_SIMD else None
        parts, outline, depth = [], [], 1
        for piece in self._pieces():
            opening, marks = b"[" * depth, b""
            if b"[" in piece or b"]" in piece:
                marks = piece.translate(None, _NOT_PUNCTUATION)
                depth += marks.count(b"[") - marks.count(b"]")
            if depth > syntax.DEEPEST:
                raise syntax.too_deep()
            if depth < 1:
                raise _malformed()
            parts.append(_read_piece(b"".join((opening, piece, b"]" * depth)), dtype, parser))
            outline.append(marks or b"," * (parts[-1].size - 1))
        flat = np.concatenate(parts)
        return flat, _shape_of(b"[%b]" % b",".join(outline), flat.size)

    def _pieces(self) -> Iterator[bytes]:
        """What lies inside the outer brackets, cut at commas."""
        start, end = self.start + 1, self.end - 1
        while (comma := self.body.find(b",", start + PIECE_BYTES, end)) >= 0:
            yield self.body[start:comma]
            start = comma + 1
        yield self.body[start:end]


def _read_piece(text: bytes, dtype: DType, parser: "Parser | None") -> HostArray:
    if parser is not None:
        # What the SIMD reader declines (NaN, true, 2.0 as an integer, a fault) is read below.
        with suppress(TypeError, ValueError, RuntimeError):
            array: Any = parser.parse(text)
            if dtype in elements.FLOAT_DTYPES:
                return elements.narrow_floats(np.frombuffer(array.as_buffer(of_type="d")), dtype)
            wide = np.frombuffer(array.as_buffer(of_type="i"), np.int64)
            elements.check_integer_range(int(wide.min()), int(wide.max()), dtype)
            return wide.astype(dtype)
    try:
        flat = syntax.parse(text)
        if text.find(b"[", 1) > 0:
            flat = syntax.parse(b"[%b]" % text.translate(None, b"[]"))
    except Unreadable:
        raise _malformed() from None
    return elements.to_array(flat, dtype)


def _shape_of(outline: bytes, size: int) -> tuple[int, ...]:
    """Read the shape off an array's brackets and commas, which must be those of a full box."""
    rank = len(outline) - len(outline.lstrip(b"["))
    if rank > syntax.DEEPEST:
        raise syntax.too_deep()
    shape: tuple[int, ...] = ()
    expected = b""
    for depth in range(1, rank + 1):
        inside = outline.find(b"]" * depth) + depth - 1 - (rank - depth + 1)
        length = max(inside + 1, 0) // (len(expected) + 1)
        shape = (length, *shape)
        expected = b"[%b]" % ((expected + b",") * length)[:-1]
    if expected != outline or math.prod(shape) != size:
        raise elements.ragged()
    return shape


def _malformed() -> Unreadable:
    return Unreadable(
        "The data is not a JSON array of numbers: look for a stray comma, bracket or word, "
        "an empty row, or a number too large for float64.",
        "invalid_json",
    )
