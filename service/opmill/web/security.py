"""Who may call what: keys if there are any, and otherwise only callers that aren't web pages."""

import hashlib
import hmac
import ipaddress
import re
from functools import lru_cache

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from opmill.faults import Forbidden, Unauthorized
from opmill.settings import Settings
from opmill.web.problems import error_response, route_path
from opmill_ops.errors import OpmillError, quote

_PUBLIC = re.compile(r"/|(/v2)?/health/(live|ready)|/openapi\.json|/docs(/[\w.-]+)?")
_PORT = re.compile(r":\d*$")


def is_public(path: str) -> bool:
    return _PUBLIC.fullmatch(path) is not None


def changes_models(method: str, path: str) -> bool:
    if path.startswith("/v2/repository/models/"):
        return True
    return method not in ("GET", "HEAD", "POST") and path != "/v1/check"


class Guard:
    """ASGI middleware that answers in the app's stead when a caller isn't allowed."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self.settings = settings
        self._api_key = _digest_of(settings.api_key)
        self._run_key = _digest_of(settings.run_key)
        self._hosts = {_host_name(host) for host in (*settings.allowed_hosts, "localhost")}
        self._is_own_host = lru_cache(64)(self._judge_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            refusal = self._check_key(scope) if self._api_key else self._check_site(scope)
            if refusal and not is_public(route_path(scope)):
                return await error_response(refusal, scope)(scope, receive, send)
        return await self.app(scope, receive, send)

    def _check_key(self, scope: Scope) -> OpmillError | None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return Unauthorized("Send the API key as `Authorization: Bearer KEY`.")
        # Digests have one length, so the comparison doesn't give away the key's.
        digest = hashlib.sha256(key.strip()).digest()
        if hmac.compare_digest(digest, self._api_key):
            return None
        if not hmac.compare_digest(digest, self._run_key):
            return Unauthorized("That is not this server's API key.")
        if changes_models(scope["method"], route_path(scope)):
            return Forbidden("This key may run models but not change them.", "read_only_key")
        return None

    def _check_site(self, scope: Scope) -> OpmillError | None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if not self._is_own_host(host):
            return Forbidden(
                f"With no API key, this server doesn't answer to the host name {quote(host)}. "
                "Add it to OPMILL_ALLOWED_HOSTS, or set a key.",
                "foreign_host",
            )
        if b"origin" not in headers:
            return None
        origin = headers[b"origin"].decode("latin-1")
        allowed = {f"http://{host}", f"https://{host}", *allowed_origins(self.settings)}
        if origin in allowed or "*" in allowed:
            return None
        return Forbidden(
            f"With no API key, pages from {quote(origin)} may not call this server. "
            "Add the origin to OPMILL_CORS_ORIGINS.",
            "foreign_origin",
        )

    def _judge_host(self, host: str) -> bool:
        name = _host_name(host)
        if name in self._hosts or "*" in self._hosts or name == self.settings.host.lower():
            return True
        try:
            address = ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return False
        # DNS rebinding needs a name, so a server that is open to the network takes any address.
        return address.is_loopback or not self.settings.is_loopback


def allowed_origins(settings: Settings) -> list[str]:
    """As browsers write them."""
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]


def _host_name(host: str) -> str:
    return _PORT.sub("", host).lower()


def _digest_of(key: SecretStr | None) -> bytes:
    return hashlib.sha256(key.get_secret_value().strip().encode()).digest() if key else b""
