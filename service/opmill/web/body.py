"""Request bodies: decompressed, bounded, and never held longer than needed."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Self

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from opmill.codec import read_json, reading_cost
from opmill.faults import Overloaded
from opmill.validation import ModelT, validate
from opmill.web.context import OFFLOAD_BYTES, context_of
from opmill_ops.errors import LimitExceeded, Unreadable, quote

_INFLATE_BYTES = 1 << 18
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SMALL_BYTES = 1 << 14


class Body:
    """Use it in a `with` block around reading and decoding, for which it counts as queued."""

    def __init__(self, request: Request) -> None:
        self._receive = request.receive
        self._context = context_of(request)
        headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.declared_size = int(headers.get(b"content-length", 0))
        self._coding = headers.get(b"content-encoding", b"identity")
        self._started, self._has_more = False, True
        self._peeked: list[bytes] = []
        self._inflated: AsyncIterator[bytes] | None = None
        self._held = 0
        self.size = 0
        """After decompression."""
        self.cost = 0
        """Of decoding its JSON, for `Context.offload`."""
        self.read_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.body_bytes -= self._held

    async def chunk(self) -> bytes:
        """The next bytes, or none at the end. It is for the caller to limit their total."""
        if self._peeked:
            return self._peeked.pop()
        if self._coding == b"identity":
            return await self._next_from_wire()
        self._inflated = self._inflated or self._inflate()
        return await anext(self._inflated, b"")

    async def peek(self, size: int) -> bytes:
        """The first `size` bytes, which stay to be read."""
        start = b""
        while len(start) < size and (chunk := await self.chunk()):
            start += chunk
        self._peeked.append(start)
        return start[:size]

    async def read(self) -> bytes:
        if self.declared_size > _SMALL_BYTES:
            self._context.engine.check_room()
        self._check_size(self.declared_size)
        chunks = []
        while chunk := await self.chunk():
            chunks.append(chunk)
            self.size += len(chunk)
            self._check_size(self.size)
            if self.size > _SMALL_BYTES:
                self._hold()
        self.read_at = perf_counter()
        # A copy is about twenty times quicker than the parsing that `offload` expects.
        return await self._context.offload(self.size // 20, b"".join, chunks)

    async def parse(self, schema: type[ModelT], text: bytes | None = None) -> ModelT:
        """Read it as JSON, whatever its Content-Type says. `text` is a part already read."""
        if text is None:
            text = await self.read()
        if not text:
            raise Unreadable("The body is empty. Send a JSON object.", "invalid_json")
        is_moderate = _SMALL_BYTES < len(text) < OFFLOAD_BYTES
        self.cost = reading_cost(text) if is_moderate else len(text)
        return await self._context.offload(self.cost, self._parse, schema, text)

    def _parse(self, schema: type[ModelT], text: bytes) -> ModelT:
        limits = self._context.settings
        return validate(
            schema,
            read_json(text, max_depth=limits.max_json_depth, max_values=limits.max_json_values),
        )

    def _check_size(self, size: int) -> None:
        if size > (allowed := self._context.settings.max_body_bytes):
            raise LimitExceeded(
                f"The body is larger than max_body_bytes, which is {allowed:,}.",
                limit="max_body_bytes",
            )

    def _hold(self) -> None:
        context = self._context
        context.body_bytes += self.size - self._held
        self._held = self.size
        share = context.settings.max_queue_bytes // context.settings.workers
        if context.body_bytes > max(share, self._held):
            raise Overloaded(
                "The bodies being received are past max_queue_bytes. Try again soon.",
                limit="max_queue_bytes",
            )

    async def _next_from_wire(self) -> bytes:
        while self._has_more:
            # A small body mostly comes whole, so only a wait for the rest of it is timed.
            is_quick = not self._started and 0 < self.declared_size <= _SMALL_BYTES
            message = await (self._receive() if is_quick else self._receive_in_time())
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._started, self._has_more = True, message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    async def _receive_in_time(self) -> Message:
        seconds = self._context.settings.max_body_idle_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._receive()
        except TimeoutError:
            raise LimitExceeded(
                f"The body paused for longer than max_body_idle_seconds, which is {seconds:g}.",
                limit="max_body_idle_seconds",
            ) from None

    async def _inflate(self) -> AsyncIterator[bytes]:
        if (coding := self._coding.decode("latin-1").lower()) not in ("gzip", "x-gzip", "deflate"):
            raise Unreadable(
                f"Content-Encoding {quote(coding)} is not supported. Use gzip, deflate or none.",
                "unsupported_encoding",
            )
        broken = Unreadable(f"The body is not whole and valid {coding}.", "invalid_compression")
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        while data := await self._next_from_wire():
            while data:
                if inflater.eof:  # gzip files may be concatenated
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    chunk = inflater.decompress(data, _INFLATE_BYTES)
                except zlib.error:
                    raise broken from None
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if chunk:
                    yield chunk
                await asyncio.sleep(0)
        if not inflater.eof:
            raise broken
