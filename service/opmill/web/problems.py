"""Errors as replies: RFC 9457 problems, or on /v2 what the Open Inference Protocol expects."""

import logging
from http import HTTPStatus
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from opmill import logs
from opmill.faults import STATUSES, EngineFault, WrongMethod
from opmill_ops.errors import LimitExceeded, NotFound, OpmillError, quote, suggest

logger = logging.getLogger(__name__)

PROBLEM_JSON = "application/problem+json"
CLIENT_LEFT = 499  # nginx's status for it; only metrics and logs see it
# Python knows RFC 9110's names for these only from 3.13.
_RENAMED = {413: "Content Too Large", 422: "Unprocessable Content"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def problem(error: OpmillError) -> dict[str, Any]:
    status = next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES)
    if status == 500:
        logger.error("%s", error.detail)
    standard = describe_problem(status, error.code, error.detail)
    located = {name: value for name, value in error.fields.items() if name not in standard}
    return standard | located | {"request_id": logs.request_id.get()}


def describe_problem(status: int, code: str, detail: str) -> dict[str, Any]:
    title = _RENAMED.get(status, HTTPStatus(status).phrase)
    return {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}


def error_response(error: OpmillError, scope: Scope) -> Response:
    body = problem(error)
    status, media_type = body["status"], PROBLEM_JSON
    if route_path(scope).split("/")[1:2] == ["v2"]:
        body, media_type = {"error": error.detail}, "application/json"
    return Response(orjson.dumps(body, default=str), status, HEADERS.get(status), media_type)


def internal_error() -> OpmillError:
    return EngineFault("opmill failed. Its log has the cause, under this request's id.")


def route_path(scope: Scope) -> str:
    """The path that routes match: without the prefix under which a proxy mounts the service."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(root + "/") else path


class ErrorReplies:
    """ASGI middleware for what routes raise before they reply. Our own faults pass on."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            return await self.app(scope, receive, send)
        except OpmillError as error:
            if scope["type"] != "http":
                raise
            response = error_response(error, scope)
        except HTTPException:
            response = _no_route(scope)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except MemoryError:
            response = error_response(out_of_memory(), scope)
        return await response(scope, receive, send)


def out_of_memory() -> OpmillError:
    detail = "The server ran out of memory for this request. Send or ask for less."
    return LimitExceeded(detail, "out_of_memory")


def _no_route(scope: Scope) -> Response:
    path, routes = route_path(scope), scope["app"].routes
    methods = {
        method for route in routes if route.path_regex.match(path) for method in route.methods
    }
    if not methods:
        hint = suggest(path, (route.path_format for route in routes)) or " See /docs."
        error = NotFound(f"Nothing is at {quote(path)}.{hint}", "unknown_path")
        return error_response(error, scope)
    allowed = ", ".join(sorted(methods))
    response = error_response(WrongMethod(f"{quote(path)} takes {allowed}."), scope)
    response.headers["Allow"] = allowed
    return response
