"""Every setting. Each is also the environment variable `OPMILL_<NAME>`."""

import dataclasses
import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    model_validator,
)
from pydantic import ByteSize as _ByteSize
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from opmill.host import host_cores, host_memory
from opmill_ops.limits import Limits

_BYTE_SIZE = TypeAdapter(_ByteSize)


def _folder(path: Path) -> Path:
    path = path.expanduser().absolute()
    if os.path.isfile(path):  # noqa: PTH113 - pathlib's raises on a parent that we may not enter
        raise ValueError(f"{path} is a file, not a folder.")
    return path


def _split(value: Any) -> Any:
    """Read `a, b` and `["a", "b"]` alike."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    items = text[1:-1] if text.startswith(('["', "['", "[]")) else text
    return [word for item in items.split(",") if (word := item.strip(" \"'"))]


Bytes = Annotated[PositiveInt, BeforeValidator(lambda size: int(_BYTE_SIZE.validate_python(size)))]
Folder = Annotated[Path, AfterValidator(_folder)]
Key = Annotated[SecretStr, Field(min_length=1)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPMILL_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,  # the input holds the keys
        use_attribute_docstrings=True,
    )

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs `api_key` or `allow_no_key`."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""
    workers: PositiveInt = Field(default_factory=lambda: min(4, 1 + host_cores() // 2))
    """Front ends for the one engine; by default one more than half the cores, up to 4."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """Where requests run unless they say; `auto` is the GPU if there is one."""
    models_dir: Folder = Path("~/.opmill/models")
    """The model store. Replicas may share it, and it may be a Triton repository."""
    cache_dir: Folder = Path("~/.cache/opmill")
    """A folder, private to this user, that keeps compiled kernels across restarts."""
    warm_up: bool = True
    """Load and run models in the background, at upload and at start."""
    drain_seconds: PositiveFloat = 30
    """How long requests in flight may take to finish after SIGTERM."""
    log_level: LogLevel = "info"
    """The least severe messages to log: `debug`, `info`, `warning` or `error`."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object a line."""
    access_log: bool = False
    """Log a line for each request."""

    api_key: Key | None = None
    """The key that clients send as `Authorization: Bearer KEY`."""
    run_key: Key | None = None
    """A second key, which may run models and pipelines but not change the store."""
    allow_no_key: bool = False
    """Listen beyond loopback with no key, for when something in front checks clients."""
    allowed_hosts: Words = ()
    """Host names to answer to besides loopback's when there is no key; `*` is any."""
    cors_origins: Words = ()
    """Origins whose web pages may call the service; `*` is any."""
    tls_cert: FilePath | None = None
    """A PEM certificate chain. With it the service speaks HTTPS."""
    tls_key: FilePath | None = None
    """The PEM private key, if it is not in `tls_cert`."""

    max_body_bytes: Bytes = 512 << 20
    """A request's body, also when chunked and after decompression. Not for ONNX uploads."""
    max_body_idle_seconds: PositiveFloat = 60
    """How long a request's body may pause."""
    max_reply_bytes: Bytes = 2 << 30
    """A reply's body."""
    max_json_depth: PositiveInt = Field(default=64, le=200)
    """Nesting of arrays and objects in a JSON body."""
    max_json_values: PositiveInt = 2_000_000
    """Values of a JSON body outside its long tensors."""
    max_rank: PositiveInt = Limits.max_rank
    """Dimensions of a tensor."""
    max_steps: PositiveInt = Limits.max_steps
    """Steps of a pipeline."""
    max_nodes: PositiveInt = Limits.max_nodes
    """Nodes of a model, also after its functions are inlined."""
    max_batch_requests: PositiveInt = 1024
    """Runs in one `POST /v1/batch`."""
    max_model_bytes: Bytes = 32 << 30
    """The files of one upload."""
    max_model_files: PositiveInt = 4096
    """Files in one upload."""
    max_store_bytes: Bytes = 256 << 30
    """All versions of all models."""
    max_run_bytes: Bytes = Field(
        default_factory=lambda: min(Limits.max_run_bytes, host_memory() // 2)
    )
    """Memory for one run; by default 8 GiB, or half of the memory if that is less."""
    max_run_seconds: PositiveFloat = 120
    """Time for one run or stream. The engine is restarted if that is the only way to stop it."""
    max_load_seconds: PositiveFloat = 600
    """Time to load one model."""
    max_queue_length: PositiveInt = 4096
    """Runs waiting or running. Each front end has an equal share."""
    max_queue_bytes: Bytes = 2 << 30
    """Inputs of the runs waiting or running. Each front end has an equal share."""
    max_streams: PositiveInt = 64
    """Open streams. Each front end has an equal share."""
    max_batch_size: PositiveInt = 32
    """Requests that the engine stacks into one evaluation; 1 turns that off."""
    max_plans: PositiveInt = Limits.max_plans
    """Compiled plans to keep."""
    max_loaded_bytes: Bytes | None = None
    """Weights to keep in memory before idle models leave it; by default half of the memory."""

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def limits(self) -> Limits:
        return Limits(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Limits)})

    @model_validator(mode="after")
    def _closed_by_default(self) -> Self:
        if not (self.is_loopback or self.api_key or self.allow_no_key):
            raise ValueError(
                f"Listening on {self.host!r} lets others run and replace models. Set a key"
                " (--api-key or OPMILL_API_KEY), or opt out with OPMILL_ALLOW_NO_KEY=1."
            )
        if self.run_key and self.api_key in (None, self.run_key):
            raise ValueError("run_key needs an api_key that differs from it.")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert.")
        return self
