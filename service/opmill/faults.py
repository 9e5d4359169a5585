"""What the engine and the store can refuse, beside the faults in `opmill_ops.errors`.

OpmillError
├── Conflict      the store's state is in the way
├── Overloaded    the queue is full; try again soon
├── Unavailable   the engine is not running
└── EngineFault   our fault or the device's
"""

from opmill_ops.errors import OpmillError


class Conflict(OpmillError):
    code = "conflict"


class Overloaded(OpmillError):
    """Its `limit` field names the setting."""

    code = "queue_full"


class Unavailable(OpmillError):
    code = "not_ready"


class EngineFault(OpmillError):
    code = "internal_error"
