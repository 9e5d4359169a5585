"""A request's or reply's JSON, with its long tensors left as text for `decode` to read."""

import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opmill.codec import syntax
from opmill.codec.array_text import ArrayText
from opmill_ops.errors import LimitExceeded, Unreadable

LONG_BYTES = 1 << 12
_VALUE_START = re.compile(rb'\s*(?:(\[)[\s\[]*+[^\s\[\]{]|")')
# The key of the object that stands in for a long value. A client can't guess it.
_STAND_IN = secrets.token_hex(8)
_OTHER_TEXT_COST = 50
_TENSOR_MAPS = ("inputs", "constants")


def read_json(
    body: bytes, *, max_depth: int = syntax.DEEPEST, max_values: int = sys.maxsize
) -> Any:
    """Parse `body`. Long `data` comes back as `ArrayText`, and long `base64` as a memoryview.

    `max_values` bounds the rest, each of which costs a Python object.
    """
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if len(body) > LONG_BYTES and (spans := list(_long_values(body))):
        # A span cut at the wrong place, as inside a string, leaves text that doesn't parse.
        with suppress(Unreadable):
            reader = _Reader(body, max_depth, max_values)
            return reader.restore(reader.parse(_with_stand_ins(body, spans)), ())
    return _Reader(body, max_depth, max_values).parse(body)


def reading_cost(body: bytes) -> int:
    """Roughly, as the length of a long tensor that would take as long to decode."""
    long = sum(end - start for start, end in _long_values(body))
    return long + (len(body) - long) * _OTHER_TEXT_COST


@dataclass(slots=True)
class _Reader:
    body: bytes
    max_depth: int
    max_values: int
    values: int = 0

    def parse(self, text: bytes, depth: int = 0) -> Any:
        containers = text.count(b"[") + text.count(b"{")
        self.values += containers + text.count(b",")
        if self.values > self.max_values:
            raise LimitExceeded(
                "Outside its long tensors the JSON has more values than max_json_values, which "
                f"is {self.max_values:,}. Send tensors as base64, or split the request.",
                limit="max_json_values",
            )
        value = syntax.parse(text)
        if depth + containers > self.max_depth:
            _check_depth(value, self.max_depth - depth)
        return value

    def restore(self, value: Any, path: tuple[str, ...]) -> Any:
        """Put the long values back: as text where a tensor belongs, and parsed anywhere else."""
        if type(value) is list and not {dict, list}.isdisjoint(map(type, value)):
            return [self.restore(item, (*path, "")) for item in value]
        if type(value) is not dict:
            return value
        if _STAND_IN not in value:
            return {key: self.restore(item, (*path, key)) for key, item in value.items()}
        start, end = value[_STAND_IN]
        parent, key = ("", "", *path)[-2:]
        if "steps" not in path[:-2]:
            if self.body[start] == ord("[") and (key == "data" or parent in _TENSOR_MAPS):
                return ArrayText(self.body, start, end)
            if self.body[start] == ord('"') and key == "base64":
                return memoryview(self.body)[start + 1 : end - 1]
        return self.parse(self.body[start:end], len(path))


def _check_depth(document: Any, max_depth: int) -> None:
    level = [document]
    for _ in range(max_depth + 1):
        level = [value for value in level if type(value) in (list, dict)]
        if not level:
            return
        level = [item for value in level for item in _items(value)]
    raise syntax.too_deep()


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _long_values(body: bytes) -> Iterator[tuple[int, int]]:
    """Where arrays of plain values, and strings, of at least LONG_BYTES seem to lie.

    They have no colon inside, so they are found without looking at each byte in Python.
    """
    position = 0
    while position + LONG_BYTES < len(body):
        colon = body.rfind(b":", position, position + LONG_BYTES)
        position = _find(body, b":", position + LONG_BYTES, len(body))
        if colon < 0 or not (value := _VALUE_START.match(body, colon + 1, colon + LONG_BYTES)):
            continue
        if value[1]:
            start = value.start(1)
            stop = _find(body, b"{", start, _find(body, b"}", start, position))
            end = body.rfind(b"]", start, stop) + 1
        else:
            start = value.end() - 1
            end = body.find(b'"', start + 1, position) + 1
        if end - start >= LONG_BYTES and body.find(b"\\", start, end) < 0:
            yield start, end


def _find(body: bytes, byte: bytes, start: int, end: int) -> int:
    found = body.find(byte, start, end)
    return end if found < 0 else found


def _with_stand_ins(body: bytes, spans: list[tuple[int, int]]) -> bytes:
    parts, position = [], 0
    for start, end in spans:
        parts += [body[position:start], f'{{"{_STAND_IN}":[{start},{end}]}}'.encode()]
        position = end
    return b"".join([*parts, body[position:]])
