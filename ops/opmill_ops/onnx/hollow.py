"""Take large tensors' bytes out of a file before protobuf sees it.

Protobuf would copy them twice with the interpreter locked, and no request could run meanwhile.
"""

import secrets
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

LARGE_BYTES = 1 << 16
# A message past either of these is left as it is, for protobuf to judge.
_MAX_DEPTH, _MAX_FIELDS = 12, 1 << 20
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"]
_MARK = "opmill.taken_out"


class _Field(NamedTuple):
    tag: int
    start: int
    payload: int
    end: int


class HollowFile:
    """`skeleton` is the same model with marks in place of its large `raw_data`."""

    def __init__(self, content: bytes) -> None:
        self._taken: dict[str, memoryview] = {}
        self.skeleton = self._hollow(memoryview(content), ModelProto.DESCRIPTOR, 0)

    def raw_data(self, tensor: TensorProto) -> memoryview | None:
        """What was taken out of a tensor of the skeleton, if anything."""
        marks = [entry.value for entry in tensor.external_data if entry.key == _MARK]
        return self._taken.get(marks[-1]) if marks and not tensor.raw_data else None

    def _hollow(self, message: memoryview, descriptor: Any, depth: int) -> bytes | memoryview:
        if len(message) < LARGE_BYTES or depth > _MAX_DEPTH:
            return message
        parts: list[bytes | memoryview] = []
        done = 0
        for tag, start, payload, end in islice(_fields(message), _MAX_FIELDS):
            if end - payload < LARGE_BYTES:
                continue
            field = descriptor.fields_by_number.get(tag >> 3)
            if field is _RAW_DATA:
                parts += (message[done:start], self._mark(message[payload:end]))
                done = end
            elif field and field.message_type:
                inner = self._hollow(message[payload:end], field.message_type, depth + 1)
                parts += (message[done:start], _varint(tag), _varint(len(inner)), inner)
                done = end
        return b"".join([*parts, message[done:]]) if parts else message

    def _mark(self, data: memoryview) -> bytes:
        # A file that could guess this could name one large tensor many times over.
        key = secrets.token_hex(8)
        self._taken[key] = data
        mark = TensorProto(raw_data=b"")
        mark.external_data.add(key=_MARK, value=key)
        return mark.SerializeToString()


def _fields(message: memoryview) -> Iterator[_Field]:
    """A message's fields, up to the first that is malformed."""
    end = 0
    while end < len(message):
        start = end
        tag, payload = _read_varint(message, start)
        kind = tag & 7
        if kind == _VARINT:
            _, end = _read_varint(message, payload)
        elif kind == _SIZED:
            size, payload = _read_varint(message, payload)
            end = payload + size
        elif kind in (_FIXED32, _FIXED64):
            end = payload + (4 if kind == _FIXED32 else 8)
        else:
            return
        if end > len(message):
            return
        yield _Field(tag, start, payload, end)


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end, which is past the message's if it is malformed."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return 0, len(message) + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
