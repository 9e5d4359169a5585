"""Log lines, as text or JSON, each with the id of the request that caused it."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from opmill.settings import Settings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_PLAIN_WORD = re.compile(r"[\w./:-]+", re.ASCII)


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("opmill", "opmill_ops", "uvicorn"):
        logging.getLogger(name).setLevel(settings.log_level.upper())


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Quoted and escaped, so that what a client wrote can't forge a line or a field.
        message = record.message.rstrip()
        words = [message if message.isprintable() else json.dumps(message)]
        for key, value in _fields(record).items():
            is_plain = _PLAIN_WORD.fullmatch(str(value))
            words.append(f"{key}={value if is_plain else json.dumps(value, default=str)}")
        return f"{_time(record)} {record.levelname:<7} {' '.join(words)}"


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What the caller passed as `extra={"fields": ...}`."""
    fields: dict[str, Any] = getattr(record, "fields", {})
    return fields | {"request_id": current} if (current := request_id.get()) else fields
