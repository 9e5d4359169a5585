"""Each call of the API as data, which the blocking and the async client both send.

A function's first parameter is the client's encoding; the rest are those of the client's method.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import orjson

from opmill.client.bodies import Files, Progress, encode_request
from opmill.client.replies import Result, read_object, read_result, read_results
from opmill.codec import Encoding
from opmill.store.names import check_model_name
from opmill_ops.errors import Invalid, OpmillError
from opmill_ops.options import Precision

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Steps: TypeAlias = Sequence[str | Mapping[str, Any]]


class RunOptions(TypedDict, total=False):
    outputs: Sequence[str] | None
    device: Literal["auto", "gpu", "cpu"] | None
    timeout_ms: float | None
    seed: int | None
    profile: bool
    gradients: Mapping[str, Any] | None


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[bytes], T]
    """Of the reply, or of each line of a stream."""
    body: bytes | Files | None = None
    query: Mapping[str, str | int | None] = field(default_factory=dict)

    @property
    def is_pure(self) -> bool:
        """Whether sending it twice is the same as sending it once."""
        return self.method in ("GET", "POST")


def run(
    encoding: Encoding,
    /,
    model: str | Steps,
    inputs: Mapping[str, Any] | None = None,
    *,
    version: int | None = None,
    **options: Unpack[RunOptions],
) -> Call[Result]:
    """Run the stored model of that name, or a list of steps."""
    request: Json = {"inputs": inputs, **options}
    if isinstance(model, str):
        body = orjson.dumps(_encode_run(request, encoding))
        return Call("POST", f"{_path(model)}/run", read_result, body, {"version": version})
    if version is not None:
        raise Invalid("Only a stored model has a version.", "invalid_request")
    body = orjson.dumps(_encode_run(request | {"steps": model}, encoding))
    return Call("POST", "/v1/run", read_result, body)


def batch(
    encoding: Encoding, /, runs: Iterable[Mapping[str, Any]]
) -> Call[list[Result | OpmillError]]:
    """Evaluate runs together. Each has `inputs`, either `steps` or `model`, and any options.

    The error of a run that fails takes its place in the list.
    """
    body = orjson.dumps({"requests": [_encode_run(each, encoding) for each in runs]})
    return Call("POST", "/v1/batch", read_results, body)


def stream(
    encoding: Encoding,
    /,
    steps: Steps,
    inputs: Mapping[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> Call[Result]:
    """Yield each step's result as it finishes. Closing the generator stops the work."""
    body = orjson.dumps(_encode_run({"inputs": inputs, "steps": steps, **options}, encoding))
    return Call("POST", "/v1/stream", read_result, body)


def push(
    _: Encoding,
    /,
    name: str,
    file: str | PathLike[str],
    *,
    precision: Precision | None = None,
    pad: str | None = None,
    progress: Progress | None = None,
) -> Call[Json]:
    """Store an ONNX file with its external data, or a pipeline's JSON file, and describe it.

    `progress` is called with the bytes sent and their total.
    """
    query = {"precision": precision, "pad": pad}
    return Call("PUT", _path(name), read_object, Files(Path(file), progress), query)


def save_pipeline(
    encoding: Encoding,
    /,
    name: str,
    steps: Steps,
    inputs: Mapping[str, Mapping[str, Any]],
    *,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    precision: Precision | None = None,
    pad: str | None = None,
) -> Call[Json]:
    """Store a pipeline as a model, and describe it. `inputs` declare a `dtype` and a `shape`."""
    pipeline = {"inputs": inputs, "constants": constants, "steps": steps, "outputs": outputs}
    body = orjson.dumps(encode_request(pipeline, "constants", encoding))
    return Call("PUT", _path(name), read_object, body, {"precision": precision, "pad": pad})


def check(
    _: Encoding, /, file: str | PathLike[str], *, progress: Progress | None = None
) -> Call[Json]:
    """Whether an ONNX file is `supported`, and if not its `problems`. Stores nothing."""
    return Call("POST", "/v1/check", read_object, Files(Path(file), progress))


def models(_: Encoding, /) -> Call[list[Json]]:
    """The stored models."""
    return Call("GET", "/v1/models", lambda text: read_object(text)["models"])


def describe(_: Encoding, /, name: str, version: int | None = None) -> Call[Json]:
    """A model's inputs, outputs, versions and ops."""
    return Call("GET", _path(name), read_object, query={"version": version})


def delete(_: Encoding, /, name: str, version: int | None = None) -> Call[None]:
    """Delete every version of a model, or one."""
    return Call("DELETE", _path(name), lambda _: None, query={"version": version})


def ops(_: Encoding, /) -> Call[list[Json]]:
    """The ops that steps may name."""
    return Call("GET", "/v1/ops", lambda text: read_object(text)["ops"])


def op(_: Encoding, /, name: str) -> Call[Json]:
    """One op's inputs and attributes."""
    return Call("GET", f"/v1/ops/{quote(name, safe='')}", read_object)


def device(_: Encoding, /) -> Call[Json]:
    """The server's backend, memory and limits."""
    return Call("GET", "/v1/device", read_object)


def _path(model: str) -> str:
    check_model_name(model)
    return f"/v1/models/{model}"


def _encode_run(request: Mapping[str, Any], encoding: Encoding) -> Json:
    return encode_request({"encoding": encoding, **request}, "inputs", encoding)
