"""Faults in what a caller sent.

OpmillError
├── Unreadable        the bytes are not what they claim to be
├── NotFound          no such model or op
├── Invalid           readable, but wrong
│   └── Unsupported   a model has nodes that opmill can't run
├── LimitExceeded     past a configured limit
└── DeadlineExceeded  out of time, or abandoned by its client
"""

import difflib
from collections.abc import Iterable
from typing import Any, Self


class OpmillError(Exception):
    """`detail` says what to change; `fields` name the input, step, node or limit at fault."""

    code = "error"

    def __init__(self, detail: str, code: str | None = None, **fields: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code or self.code
        self.fields = fields

    def at(self, **fields: Any) -> Self:
        """Say where it happened. The innermost place wins."""
        self.fields = fields | self.fields
        return self


class Unreadable(OpmillError):
    code = "unreadable"


class NotFound(OpmillError):
    code = "not_found"


class Invalid(OpmillError):
    code = "invalid"


class Unsupported(Invalid):
    """Its `problems` field lists `{"node", "op", "reason"}` for each node."""

    code = "unsupported_model"


class LimitExceeded(OpmillError):
    """Its `limit` field names the setting."""

    code = "limit_exceeded"


class DeadlineExceeded(OpmillError):
    code = "deadline_exceeded"


def quote(text: str) -> str:
    """A user's name for something, kept short and free of control characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that offers the nearest choice, if one is near."""
    by_spelling = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:80].lower(), by_spelling, n=1)
    return f" Did you mean {quote(by_spelling[nearest[0]])}?" if nearest else ""
