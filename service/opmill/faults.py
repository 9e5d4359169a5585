"""What the service can refuse, beside the faults in `opmill_ops.errors`.

OpmillError
├── Unauthorized  the API key is missing or wrong
├── Forbidden     the key, host or origin may not do this
├── WrongMethod   the path takes other methods
├── Conflict      the store's state is in the way
├── Overloaded    the queue is full; try again soon
├── Unavailable   the engine is not running
└── EngineFault   our fault or the device's
"""

from opmill_ops.errors import (
    DeadlineExceeded,
    Invalid,
    LimitExceeded,
    NotFound,
    OpmillError,
    Unreadable,
)


class Unauthorized(OpmillError):
    code = "unauthorized"


class Forbidden(OpmillError):
    code = "forbidden"


class WrongMethod(OpmillError):
    code = "method_not_allowed"


class Conflict(OpmillError):
    code = "conflict"


class Overloaded(OpmillError):
    """Its `limit` field names the setting."""

    code = "queue_full"


class Unavailable(OpmillError):
    code = "not_ready"


class EngineFault(OpmillError):
    code = "internal_error"


STATUSES: dict[type, int] = {
    Unreadable: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    WrongMethod: 405,
    Conflict: 409,
    LimitExceeded: 413,
    Invalid: 422,
    Overloaded: 429,
    OpmillError: 500,
    Unavailable: 503,
    DeadlineExceeded: 504,
}
