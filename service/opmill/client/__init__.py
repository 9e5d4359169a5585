"""A client for an opmill server: NumPy in and out. It loads neither MLX nor the server.

OpmillError                has `code`, `detail`, and `fields` such as status, step and request_id
├── Unreadable             400
├── Unauthorized           401
├── Forbidden              403
├── NotFound               404
├── Conflict               409
├── LimitExceeded          413
├── Invalid                422
│   └── Unsupported        `fields["problems"]` lists the nodes that can't run
├── Overloaded             429, after the retries
├── Unavailable            503, after the retries
│   └── Unreachable        no reply came, after the retries
└── DeadlineExceeded       504
"""

from opmill.client.clients import AsyncClient, Client
from opmill.client.replies import Result, Unreachable
from opmill.faults import Conflict, Forbidden, Overloaded, Unauthorized, Unavailable
from opmill_ops.errors import (
    DeadlineExceeded,
    Invalid,
    LimitExceeded,
    NotFound,
    OpmillError,
    Unreadable,
    Unsupported,
)
from opmill_ops.tensors import Quantized

__all__ = [
    "AsyncClient",
    "Client",
    "Conflict",
    "DeadlineExceeded",
    "Forbidden",
    "Invalid",
    "LimitExceeded",
    "NotFound",
    "OpmillError",
    "Overloaded",
    "Quantized",
    "Result",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
    "Unreadable",
    "Unsupported",
]
