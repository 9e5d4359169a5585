"""JSON text to Python values."""

from json import JSONDecodeError
from typing import Any

import orjson
import pydantic_core

from opmill_ops.errors import LimitExceeded, Unreadable, quote

# pydantic-core reads no deeper than this.
DEEPEST = 200


def parse(text: bytes) -> Any:
    """Strict JSON, and the bare words for non-finite numbers that Python's `json` writes."""
    try:
        return orjson.loads(text)
    except JSONDecodeError:
        pass
    try:
        # orjson stays the judge of the rest, since pydantic-core would read 1e999 as infinity.
        orjson.loads(text.replace(b"NaN", b"0  ").replace(b"Infinity", b"0       "))
        return pydantic_core.from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error) or "depth limit" in str(error):
            raise too_deep() from None
        near = error.doc[error.pos : error.pos + 16] if isinstance(error, JSONDecodeError) else ""
        detail = f"The body is not valid JSON: {error}{f', at {quote(near)}' if near else ''}."
        raise Unreadable(detail, "invalid_json") from None


def too_deep() -> LimitExceeded:
    return LimitExceeded("The JSON is nested deeper than max_json_depth.", limit="max_json_depth")
