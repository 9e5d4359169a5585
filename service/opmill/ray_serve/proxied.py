"""The ways in which Ray's proxy differs from a client's connection."""

import asyncio
import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opmill.faults import Unavailable
from opmill.settings import Settings
from opmill.web.problems import error_response, route_path
from opmill_ops.errors import LimitExceeded

_SAMPLE = re.compile(rb"^(\w+)(?:\{(.*)\})? ", re.MULTILINE)


class BehindProxy:
    """ASGI middleware around one replica's app."""

    def __init__(self, app: ASGIApp, settings: Settings, replica: str) -> None:
        self.app = app
        self._replica = replica.encode()
        self._max_reply_bytes = settings.max_reply_bytes
        self._in_flight = 0
        self._is_draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif self._is_draining:
            await error_response(Unavailable("The service is stopping."), scope)(
                scope, receive, send
            )
        else:
            self._in_flight += 1
            try:
                await self.app(scope, receive, self._adapt(scope, send))
            finally:
                self._in_flight -= 1

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others."""
        self._is_draining = True
        while self._in_flight:
            await asyncio.sleep(0.05)

    def _adapt(self, scope: Scope, send: Send) -> Send:
        is_scrape = route_path(scope) == "/metrics"
        # The proxy adds the request's id itself.
        dropped = (b"x-request-id", b"content-length") if is_scrape else (b"x-request-id",)
        streamed = 0

        async def send_to_proxy(message: Message) -> None:
            nonlocal streamed
            if message["type"] == "http.response.start":
                headers = [each for each in message["headers"] if each[0] not in dropped]
                message["headers"] = [*headers, (b"x-replica", self._replica)]
            elif is_scrape:
                message["body"] = _SAMPLE.sub(self._with_label, message["body"])
            elif message.get("more_body"):
                # Ray keeps all that a slow client has not read, and never makes the sender wait.
                streamed += len(message["body"])
                if streamed > self._max_reply_bytes:
                    raise LimitExceeded(
                        f"Behind Ray a whole stream counts against max_reply_bytes, which is "
                        f"{self._max_reply_bytes:,}. Ask for fewer or smaller outputs.",
                        limit="max_reply_bytes",
                    )
            await send(message)

        return send_to_proxy

    def _with_label(self, sample: re.Match[bytes]) -> bytes:
        """Any replica may answer a scrape, and one's counter must not pass for another's."""
        labels = filter(None, (b'replica="%b"' % self._replica, sample[2]))
        return b"%b{%b} " % (sample[1], b",".join(labels))
