"""The half of the facade that looks after stored models.

The front end moves files and never parses a model: the engine loads an upload from its staging
folder, and only one that loads is committed.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from opmill.engine.link import Link
from opmill.engine.messages import ModelInfo, ModelStatus, SavedPipeline
from opmill.engine.wire import CONTROL, Check, Description, Load, Signal, Survey, Unload
from opmill.settings import Settings
from opmill.store import changes
from opmill.store.catalog import Catalog, Revision, folder_bytes, read_revision
from opmill.store.manifest import ONNX_FILE, PIPELINE_FILE, Reference
from opmill.store.pipelines import called_models, write_pipeline
from opmill.store.upload import Upload
from opmill_ops.errors import NotFound, OpmillError
from opmill_ops.options import ModelOptions

_DESCRIPTIONS_KEPT = 1024


class Management:
    runtime_dir: Path
    """A folder that all front ends share. It is removed when the server ends, in whatever way."""
    _link: Link

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._catalog = Catalog(settings.models_dir)
        self._descriptions: dict[int, Description] = {}
        self._infos: dict[tuple[str, int | None], tuple[object, ModelInfo]] = {}

    @asynccontextmanager
    async def stage(self, name: str | None, size: int = 0) -> AsyncIterator[Upload]:
        """Stage an upload of model `name`, or with None a file to `check`. `size` is the
        Content-Length if known, for an early refusal."""
        if name is None:
            upload = Upload(self.runtime_dir, "", self.settings, self.settings.max_model_bytes)
        else:
            upload = await asyncio.to_thread(changes.stage, self.settings, name)
        try:
            upload.check_size(size)
            yield upload
        finally:
            await asyncio.shield(self._link.loop.run_in_executor(None, upload.close))

    async def commit(self, upload: Upload, options: ModelOptions) -> ModelInfo:
        return await self._commit(upload, ONNX_FILE, options, ())

    async def check(self, upload: Upload) -> list[dict[str, Any]]:
        """The nodes that can't run, as `{"node", "op", "reason"}`; empty if it is supported."""
        problems: list[dict[str, Any]] = await self._link.call(CONTROL, Check(upload.model_path()))
        return problems

    async def save_pipeline(
        self, name: str, pipeline: SavedPipeline, options: ModelOptions
    ) -> ModelInfo:
        async with self.stage(name) as upload:
            await asyncio.to_thread(write_pipeline, upload, pipeline)
            return await self._commit(upload, PIPELINE_FILE, options, called_models(pipeline.steps))

    async def describe(self, name: str, version: int | None = None) -> ModelInfo:
        """Cheap after the first call. Pass its `.version` on in the RunRequest."""
        revision = self._catalog.resolve(name, version)
        versions = self._catalog.versions(name)
        state = (revision.key, revision.version, versions)
        known, info = self._infos.get((name, version), (None, None))
        if info is None or known != state:
            if (description := self._descriptions.get(revision.key)) is None:
                return await self.load(name, version, retry=False)
            info = replace(self._info(revision, description), follows_newest=version is None)
            _keep(self._infos, (name, version), (state, info))
        return info

    async def load(self, name: str, version: int | None = None, *, retry: bool = True) -> ModelInfo:
        """`retry` tries again although the model failed to load a moment ago."""
        self._catalog.refresh()
        revision = self._catalog.resolve(name, version)
        try:
            description = await self._load(Load(revision, retry))
        except NotFound:
            self._catalog.refresh()
            if self._catalog.resolve(name, version).key == revision.key:
                raise
            return await self.load(name, version, retry=retry)  # it was replaced meanwhile
        return replace(self._info(revision, description), follows_newest=version is None)

    async def unload(self, name: str) -> None:
        """Free its memory. It loads again on demand."""
        if not self._catalog.versions(name):
            raise self._catalog.not_found(name)
        await self._link.call(CONTROL, Unload(name))

    async def delete(self, name: str, version: int | None = None) -> None:
        await asyncio.to_thread(changes.delete, self.settings.models_dir, name, version)
        await self._link.call(CONTROL, Unload(name, version))

    async def list_models(self) -> list[ModelStatus]:
        survey: Survey = await self._link.call(CONTROL, Signal.SURVEY)

        def statuses() -> list[ModelStatus]:
            found = (self._status(name, survey) for name in self._catalog.names())
            return [status for status in found if status]

        return await asyncio.to_thread(statuses)

    async def _commit(
        self, upload: Upload, file: str, options: ModelOptions, calls: Sequence[Reference]
    ) -> ModelInfo:
        def seal() -> Revision:
            upload.seal(file, options.model_dump(mode="json", exclude_defaults=True), calls)
            return self._catalog.link(read_revision(upload.name, None, upload.folder))

        staged = await asyncio.to_thread(seal)
        description = await self._load(Load(staged))
        version = await asyncio.to_thread(changes.commit, self.settings, upload)
        folder = self.settings.models_dir / staged.name / str(version)
        stored = staged._replace(version=version, folder=folder)
        # Moving the folder left the key as it was, so this only tells the engine the new place.
        self._link.notify(Load(stored))
        return self._info(stored, description)

    async def _load(self, request: Load) -> Description:
        description: Description = await self._link.call(CONTROL, request)
        _keep(self._descriptions, request.revision.key, description)
        return description

    def _info(self, revision: Revision, description: Description) -> ModelInfo:
        assert revision.version is not None
        return ModelInfo(
            revision.name,
            revision.version,
            self._catalog.versions(revision.name),
            "pipeline" if revision.file == PIPELINE_FILE else "onnx",
            revision.folder.parent,
            tuple(dict.fromkeys([call.name for call in revision.calls])),
            *description,
        )

    def _status(self, name: str, survey: Survey) -> ModelStatus | None:
        versions: tuple[int, ...] = ()
        size = folder_bytes(self.settings.models_dir / name)
        try:
            versions = self._catalog.versions(name)
            revision = self._catalog.resolve(name) if versions else None
        except OpmillError as error:
            gone = isinstance(error, NotFound) and error.fields.get("model") == name
            return None if gone else ModelStatus(name, versions, size, "failed", error.detail)
        if revision is None:
            return None
        known = survey.get(revision.key)
        if isinstance(known, OpmillError):
            return ModelStatus(name, versions, size, "failed", known.detail)
        description = known or self._descriptions.get(revision.key)
        info = self._info(revision, description) if description else None
        return ModelStatus(name, versions, size, "loaded" if known else "unloaded", info=info)


def _keep(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _DESCRIPTIONS_KEPT:
        del cache[next(iter(cache))]
    cache[key] = value
