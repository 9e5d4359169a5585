"""JSON text to Python values."""

from typing import Any

import orjson
import pydantic_core

from opmill_ops.errors import LimitExceeded, Unreadable

# pydantic-core reads no deeper than this.
DEEPEST = 200


def parse(text: bytes) -> Any:
    """Strict JSON, and the bare words for non-finite numbers that Python's `json` writes."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        # orjson stays the judge of the rest, since pydantic-core would read 1e999 as infinity.
        orjson.loads(text.replace(b"NaN", b"0  ").replace(b"Infinity", b"0       "))
        return pydantic_core.from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error) or "depth limit" in str(error):
            raise too_deep() from None
        raise Unreadable(f"The body is not valid JSON: {error}.", "invalid_json") from None


def too_deep() -> LimitExceeded:
    return LimitExceeded("The JSON is nested deeper than max_json_depth.", limit="max_json_depth")
