"""What the client sends: tensors in JSON, and a model's files."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from opmill.codec import Encoding, encode_value
from opmill.onnx_files import external_data
from opmill.store.names import data_file_path
from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Invalid, quote
from opmill_ops.tensors import HostArray, Quantized

Progress = Callable[[int, int], object]

_CHUNK_BYTES = 1 << 20


def encode_request(request: Mapping[str, Any], tensors: str, encoding: Encoding) -> dict[str, Any]:
    """For `orjson.dumps`. `tensors` is the field that maps names to them. None is left out."""
    encoded = {k: _plain(v) for k, v in request.items() if k != tensors and v is not None}
    named = {} if request.get(tensors) is None else request[tensors]
    if not isinstance(named, Mapping):
        raise Invalid(f'Give the {tensors} by name, as in {{"x": array}}.', "invalid_request")
    return encoded | {tensors: {name: _encode(name, named[name], encoding) for name in named}}


def _encode(name: str, value: Any, encoding: Encoding) -> Any:
    """Arrays keep their dtype. Python's lists and numbers have none, and take the model's."""
    if isinstance(value, Quantized):
        parts = (_array(name, part) for part in (value.values, value.scale, value.zero_point))
        return encode_value(Quantized(next(parts), next(parts), next(parts), value.axis), encoding)
    if hasattr(value, "__array__"):
        return encode_value(_array(name, value), encoding)
    if isinstance(value, list) and value and all(isinstance(v, np.ndarray) for v in value):
        return [_encode(name, item, encoding) for item in value]
    return _plain(value)


def _array(name: str, value: Any) -> HostArray:
    array = np.asarray(value)
    if (dtype := DTYPES.get(array.dtype.name)) is None:
        detail = f"Input {quote(name)} is an array of {array.dtype}, and must be real numbers."
        raise Invalid(detail, "unknown_dtype", input=name)
    return array.astype(dtype, copy=False)  # in this machine's byte order


def _plain(value: Any) -> orjson.Fragment:
    """orjson would write NaN and infinity as null."""
    return orjson.Fragment(json.dumps(value, default=_simplify))


def _simplify(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise TypeError(f"A {type(value).__name__} can't be sent as JSON.")


class Files:
    """A model file with its external data. Each pass reads them anew, and one at a time."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        self._progress = progress
        self._parts: list[bytes | Path] = [path]
        media_type = "application/octet-stream"
        if data := {str(data_file_path(name)): file for name, file in external_data(path).items()}:
            boundary = secrets.token_hex(16)
            media_type = f"multipart/form-data; boundary={boundary}"
            self._parts = [_part_header(boundary, "model", "model.onnx"), path]
            for name, file in data.items():
                # The server takes a path only from a part's name.
                header = _part_header(boundary, name if "/" in name else "data", name)
                self._parts += [b"\r\n" + header, file]
            self._parts.append(f"\r\n--{boundary}--\r\n".encode())
        self._size = sum(len(p) if isinstance(p, bytes) else p.stat().st_size for p in self._parts)
        self.headers = {"Content-Type": media_type, "Content-Length": str(self._size)}

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for part in self._parts:
            for chunk in [part] if isinstance(part, bytes) else _chunks(part):
                yield chunk
                sent += len(chunk)
                if self._progress:
                    self._progress(sent, self._size)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _part_header(boundary: str, name: str, filename: str) -> bytes:
    name, filename = (json.dumps(text, ensure_ascii=False) for text in (name, filename))
    disposition = f"Content-Disposition: form-data; name={name}; filename={filename}"
    return f"--{boundary}\r\n{disposition}\r\n\r\n".encode()
