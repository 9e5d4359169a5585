"""Model files, streamed from a request to a staging folder."""

import asyncio
import json
from collections.abc import Callable

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from opmill.store.upload import Upload
from opmill.web.body import Body
from opmill_ops.errors import Invalid, Unreadable

_MODEL_PART = "model"


async def is_json(body: Body) -> bool:
    """Judged by content, as clients seldom label it. No ONNX file starts like a JSON object."""
    start = await body.peek(256)
    return start.decode(json.detect_encoding(start), "replace").lstrip().startswith("{")


async def receive_files(body: Body, content_type: str, upload: Upload) -> None:
    media_type, parameters = parse_options_header(content_type)
    if media_type.lower() != b"multipart/form-data":
        upload.begin()
        await _pour(body, upload.write)
        return
    try:
        parts = _Parts(parameters.get(b"boundary", b""), upload)
        await _pour(body, parts.parser.write)
    except FormParserError as error:
        raise _malformed(str(error)[:200]) from None
    if not parts.ended:
        raise _malformed("it ends before its closing boundary")
    if not parts.has_model:
        raise Invalid(f'Send the ONNX file in a part named "{_MODEL_PART}".', "missing_model")


async def _pour(body: Body, write: Callable[[bytes], object]) -> None:
    while chunk := await body.chunk():
        await asyncio.to_thread(write, chunk)


def _malformed(reason: str) -> Unreadable:
    return Unreadable(f"The multipart body is malformed: {reason}.", "invalid_multipart")


class _Parts:
    """Writes each part to a file of the upload."""

    def __init__(self, boundary: bytes, upload: Upload) -> None:
        if not boundary:
            raise _malformed("its Content-Type has no boundary")
        self._upload = upload
        self._header = b""
        self._disposition = b""
        self.has_model = False
        self.ended = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_file,
                "on_part_data": lambda data, start, end: upload.write(data[start:end]),
                "on_end": self._end,
            },
        )

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        name = b"content-disposition"
        if self._header.lower().startswith(name):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _begin_file(self) -> None:
        options = parse_options_header(self._disposition)[1]
        self._disposition = b""
        name, filename = (
            options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")
        )
        if name != _MODEL_PART:
            # Clients cut a filename down to its last component, so a path can only be the name.
            is_path = "/" in name or "." in name
            self._upload.begin(name if is_path else filename or name)
        elif self.has_model:
            raise Invalid(
                f'Only the ONNX file goes in the part "{_MODEL_PART}". Name the parts for '
                'external data "data".',
                "duplicate_model",
            )
        else:
            self.has_model = True
            self._upload.begin()

    def _end(self) -> None:
        self.ended = True
