"""What the server says, as results and errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import httpx
import numpy as np

from opmill.codec import Tensor, decode_value, read_json
from opmill.faults import STATUSES, Unavailable
from opmill.validation import validate
from opmill_ops.errors import OpmillError, Unreadable, Unsupported
from opmill_ops.limits import Limits

_ERRORS: dict[int, type[OpmillError]] = {status: kind for kind, status in STATUSES.items()}
# The server has applied its own limits. This is NumPy's.
_LIMITS = Limits(max_rank=64)


class Unreachable(Unavailable):
    code = "unreachable"


@dataclass(frozen=True, eq=False)
class Result(Mapping[str, Any]):
    """A run's outputs by name, with the rest of its reply. In a stream, it is one step's."""

    outputs: dict[str, Any]
    timing: dict[str, float]
    device: str
    batch_size: int = 1
    model: str | None = None
    version: int | None = None
    gradients: dict[str, Any] | None = None
    profile: dict[str, Any] | None = None
    step: int | None = None
    op: str | None = None

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)


def read_object(text: bytes) -> dict[str, Any]:
    try:
        if isinstance(reply := read_json(text), dict):
            return reply
    except OpmillError:
        pass
    raise Unreadable(f"The reply is not opmill's. Check the URL. It starts with {text[:60]!r}.")


def read_result(text: bytes) -> Result:
    """A run's reply, or a line of a stream, which may be an error."""
    if isinstance(result := _result(read_object(text)), OpmillError):
        raise result
    return result


def read_results(text: bytes) -> list[Result | OpmillError]:
    return [_result(reply) for reply in read_object(text)["results"]]


def read_error(response: httpx.Response) -> OpmillError:
    """A proxy's error page gets the type of its status too."""
    status = response.status_code
    detail = f"{response.url.netloc.decode()} answered {status} {response.reason_phrase}."
    try:
        problem = read_object(response.content)
    except OpmillError:
        problem = {}
    return _error({"detail": detail} | (problem if "code" in problem else {}) | {"status": status})


def _error(problem: dict[str, Any]) -> OpmillError:
    code = problem.get("code")
    kind = Unsupported if code == Unsupported.code else _ERRORS.get(problem["status"], OpmillError)
    located = {k: v for k, v in problem.items() if k not in ("type", "title", "detail", "code")}
    return kind(str(problem["detail"]), code).at(**located)


def _result(reply: dict[str, Any]) -> Result | OpmillError:
    if "error" in reply:
        return _error(reply["error"])
    for key in reply.keys() & {"outputs", "gradients"}:
        reply[key] = {name: _value(value) for name, value in reply[key].items()}
    return Result(**{f.name: reply[f.name] for f in fields(Result) if f.name in reply})


def _value(wire: Any) -> Any:
    if isinstance(wire, list):
        return [_value(item) for item in wire]
    value = decode_value(wire and validate(Tensor, wire), None, _LIMITS)
    return np.require(value, requirements="W") if isinstance(value, np.ndarray) else value
