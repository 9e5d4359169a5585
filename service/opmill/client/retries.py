"""When to send a call again."""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx

from opmill.client.replies import Unreachable, read_error

RETRIED_STATUSES = (429, 503)
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 60

_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout)
_DROPPED = (httpx.NetworkError, httpx.RemoteProtocolError)


class Retries:
    """The failures of one call. Each method gives the pause before the next try, or raises."""

    def __init__(self, allowed: int, is_pure: bool, url: httpx.URL) -> None:
        self._allowed, self._is_pure, self._url = allowed, is_pure, url
        self._used = 0

    def after_refusal(self, response: httpx.Response) -> float:
        asked = _seconds(response.headers.get("Retry-After", ""))
        is_safe = response.status_code in RETRIED_STATUSES or (
            self._is_pure and _was_lost(response)
        )
        if not is_safe or asked > LONGEST_PAUSE_SECONDS or self._used >= self._allowed:
            raise read_error(response)
        return asked + self._back_off()

    def after_failure(self, error: httpx.RequestError) -> float:
        is_safe = isinstance(error, _NOT_SENT) or (self._is_pure and isinstance(error, _DROPPED))
        if not is_safe or self._used >= self._allowed:
            raise unreachable(self._url, error) from error
        return self._back_off()

    def _back_off(self) -> float:
        """At random, so that clients that were refused together don't come back together."""
        longest = min(FIRST_PAUSE_SECONDS * 2.0 ** min(self._used, 16), LONGEST_PAUSE_SECONDS)
        self._used += 1
        return random.uniform(longest / 2, longest)


def unreachable(url: httpx.URL, error: httpx.RequestError) -> Unreachable:
    server, cause = url.netloc.decode(), str(error).rstrip(".") or type(error).__name__
    if isinstance(error, _NOT_SENT):
        return Unreachable(f"Can't connect to {server}: {cause}. Is `opmill serve` running there?")
    return Unreachable(f"No whole reply came from {server}: {cause}.")


def _was_lost(response: httpx.Response) -> bool:
    """A proxy says so when the server behind it has died. opmill's own errors are all JSON."""
    is_ours = "json" in response.headers.get("Content-Type", "")
    return response.status_code == 502 or (response.status_code == 500 and not is_ours)


def _seconds(retry_after: str) -> float:
    """It is a number of seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
