"""Replies that carry tensors."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from opmill.codec import Encoding, encode_value, encoded_size
from opmill.settings import Settings
from opmill.web.disconnect import WhileConnected
from opmill.web.problems import out_of_memory, problem
from opmill_ops.errors import LimitExceeded, OpmillError
from opmill_ops.tensors import HostValue

NDJSON = "application/x-ndjson"


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


class Timed(Response):
    """A run's reply, with its timing in `Server-Timing`."""

    def __init__(
        self, text: bytes, timing: Mapping[str, float], media_type: bytes = b"application/json"
    ) -> None:
        self.status_code = 200
        self.background = None
        self.body = text
        metrics = orjson.dumps(timing)[2:-1].replace(b'_ms":', b";dur=").replace(b',"', b", ")
        self.raw_headers = [
            (b"content-type", media_type),
            (b"content-length", b"%d" % len(text)),
            (b"server-timing", metrics),
        ]


class Lines(Response):
    """NDJSON. An error before the first line is an error reply, and a later one the last line."""

    media_type = NDJSON

    def __init__(self, lines: AsyncGenerator[bytes, None]) -> None:
        self._lines = lines
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._lines):
            with WhileConnected(receive):
                line = await anext(self._lines, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with suppress(ClientDisconnect), WhileConnected(receive):
                last = b""
                try:
                    while line:
                        await send({"type": "http.response.body", "body": line, "more_body": True})
                        line = await anext(self._lines, b"")
                except OpmillError as error:
                    last = json_line({"error": problem(error)})
                except MemoryError:
                    last = json_line({"error": problem(out_of_memory())})
                await send({"type": "http.response.body", "body": last})


def json_line(value: Any) -> bytes:
    return orjson.dumps(value, str, orjson.OPT_APPEND_NEWLINE)


def encode_values(values: Mapping[str, HostValue], encoding: Encoding) -> dict[str, Any]:
    return {name: encode_value(value, encoding) for name, value in values.items()}


def reply_size(
    values: Iterable[HostValue], encoding: Encoding, settings: Settings, besides: int = 0
) -> int:
    """About how many bytes `values` add to a reply that has `besides` already, if they fit."""
    size = sum(encoded_size(value, encoding) for value in values)
    if besides + size > settings.max_reply_bytes:
        raise LimitExceeded(
            f"The reply would be about {besides + size:,} bytes, and max_reply_bytes is "
            f"{settings.max_reply_bytes:,}. Ask for fewer or smaller outputs, or for base64.",
            limit="max_reply_bytes",
        )
    return size
