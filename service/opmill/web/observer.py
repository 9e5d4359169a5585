"""For each request: an id, a latency sample and a log line."""

import itertools
import logging
import re
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opmill import logs
from opmill.web.context import Context
from opmill.web.problems import error_response, internal_error

logger = logging.getLogger("opmill.access")

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})


class Observer:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self.app = app
        self._latencies = context.metrics.requests
        self._logs_access = context.settings.access_log
        self._numbers = itertools.count(secrets.randbits(96))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started, status = perf_counter(), 0
        request_id = self._identify(scope)
        logs.request_id.set(request_id.decode())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:
            if not status:
                await error_response(internal_error(), scope)(scope, receive, send_with_id)
            raise  # for the server's log, and OpenTelemetry
        finally:
            self._record(scope, status, perf_counter() - started)

    def _identify(self, scope: Scope) -> bytes:
        headers: list[tuple[bytes, bytes]] = scope["headers"]
        for name, value in headers:
            if name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
                return value
        return b"%024x" % next(self._numbers)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        route = getattr(scope.get("route"), "path_format", "(none)")
        self._latencies.observe((method, route, str(status)), seconds)
        if self._logs_access:
            fields = {
                "method": scope["method"],
                "path": scope["path"][:300],
                "status": status,
                "duration_ms": round(seconds * 1000, 3),
                "client": (scope.get("client") or ("",))[0],
            }
            logger.info("request", extra={"fields": fields})
