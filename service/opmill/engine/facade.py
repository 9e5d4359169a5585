"""The one way from a front end to the engine and the store."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from opmill.engine.messages import (
    ModelInfo,
    ModelStatus,
    RunRequest,
    RunResult,
    SavedPipeline,
    Statistics,
    StreamedStep,
)
from opmill.settings import Settings
from opmill_ops.errors import OpmillError

if TYPE_CHECKING:
    from opmill_ops.options import ModelOptions


class Upload:
    """A staging folder. Its methods are plain and blocking (page-cache writes), so that a
    multipart parser's callbacks can call them. They enforce the size limits and safe names."""

    def begin(self, name: str | None = None) -> None:
        """Start the next file: the model itself, or the external-data file `name`."""

    def write(self, chunk: bytes) -> None:
        """Append to the current file."""


class Engine:
    """Use it as `async with Engine(settings) as engine`. Every method raises OpmillError only,
    and cancelling its caller drops or stops the work."""

    def __init__(self, settings: Settings, address: Path | None = None) -> None:
        """With no `address` it starts and supervises an engine process of its own."""

    async def __aenter__(self) -> Self:
        raise NotImplementedError

    async def __aexit__(self, *exc_info: object) -> None:
        raise NotImplementedError

    @property
    def ready(self) -> bool:
        raise NotImplementedError

    def check_room(self, nbytes: int = 0) -> None:
        """Raise Overloaded if the queue is full; call it before reading a large body."""

    async def run(self, request: RunRequest) -> RunResult:
        raise NotImplementedError

    async def batch(self, requests: Sequence[RunRequest]) -> list[RunResult | OpmillError]:
        raise NotImplementedError

    def stream(self, request: RunRequest) -> AsyncGenerator[StreamedStep, None]:
        """Use with `contextlib.aclosing`. A bad pipeline raises at the first `anext`."""
        raise NotImplementedError

    def stage(self, name: str | None, size: int = 0) -> AbstractAsyncContextManager[Upload]:
        """Stage an upload of model `name`, or with None a file to `check`. `size` is the
        Content-Length if known, for an early refusal."""
        raise NotImplementedError

    async def commit(self, upload: Upload, options: "ModelOptions") -> ModelInfo:
        raise NotImplementedError

    async def check(self, upload: Upload) -> list[dict[str, Any]]:
        """The nodes that can't run, as `{"node", "op", "reason"}`; empty if it is supported."""
        raise NotImplementedError

    async def save_pipeline(
        self, name: str, pipeline: SavedPipeline, options: "ModelOptions"
    ) -> ModelInfo:
        raise NotImplementedError

    async def describe(self, name: str, version: int | None = None) -> ModelInfo:
        """One stat when cached. Pass its `.version` on in the RunRequest."""
        raise NotImplementedError

    async def list_models(self) -> list[ModelStatus]:
        raise NotImplementedError

    async def delete(self, name: str, version: int | None = None) -> None:
        raise NotImplementedError

    async def load(self, name: str, version: int | None = None) -> ModelInfo:
        raise NotImplementedError

    async def unload(self, name: str) -> None:
        """Free its memory. It loads again on demand."""
        raise NotImplementedError

    async def device_info(self) -> dict[str, Any]:
        """`describe_device()`, with "device": the default for requests."""
        raise NotImplementedError

    async def statistics(self) -> Statistics:
        """Never waits for a restart: while the engine is down it gives the last figures."""
        raise NotImplementedError
