"""The store as a Triton model repository."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pybase64
from pydantic import BaseModel

from opmill.codec import read_json
from opmill.engine.facade import Engine
from opmill.engine.messages import ModelInfo, ModelStatus
from opmill.store.catalog import reading
from opmill.store.manifest import ONNX_FILE
from opmill.store.triton import TritonConfig, read_config
from opmill.store.upload import Upload
from opmill.v2.signature import Signature
from opmill.validation import validate
from opmill_ops.errors import Invalid, NotFound, OpmillError, Unreadable, quote
from opmill_ops.options import ModelOptions

# In the folder of a version that came with its own configuration.
VERSION_CONFIG = "triton-config.json"
_FILE_PARAMETER = re.compile(r"file:(?:(\d+)/)?(.*)", re.DOTALL)
_TRUST_SECONDS = 1.0
_SIGNATURES_KEPT = 1024
_LONGEST_CONFIG = 1 << 20


class _Override(BaseModel):
    """What a load or unload has changed. As in Triton it ends with the server, and here also
    with the model's next version. It is a file, so that every front end sees it."""

    key: int
    is_unloaded: bool = False
    config: TritonConfig | None = None


class _Known(NamedTuple):
    signature: Signature
    override: _Override | None
    expires: float


class Repository:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple[str, int | None], _Known] = {}

    async def find(self, name: str, version: int | None = None) -> Signature:
        override = self._read_override(name)
        if override and override.is_unloaded:
            raise NotFound(f"{quote(name)} was unloaded. Load it to use it.", "model_not_found")
        model = await self._engine.describe(name, version)
        known, now = self._known.get((name, version)), time.monotonic()
        is_current = known and known.signature.model is model and known.override == override
        if not (known and is_current and now < known.expires):
            if len(self._known) >= _SIGNATURES_KEPT:
                self._known.clear()
            known = _Known(_signature(model, override), override, now + _TRUST_SECONDS)
            self._known[name, version] = known
        return known.signature

    async def index(self) -> list[dict[str, str]]:
        statuses = await self._engine.list_models()
        return [entry for status in statuses for entry in self._entries(status)]

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        config = _parse_config(parameters["config"]) if "config" in parameters else None
        files = {key: text for key, text in parameters.items() if key.startswith("file:")}
        if files:
            async with self._engine.stage(name) as upload:
                await asyncio.to_thread(_write_files, upload, files, config or TritonConfig())
                await self._engine.commit(upload, ModelOptions())
        else:
            await self._engine.load(name)
            self._write_override(name, config=config)

    async def unload(self, name: str) -> None:
        await self._engine.unload(name)
        self._write_override(name, is_unloaded=True)

    def _entries(self, status: ModelStatus) -> list[dict[str, str]]:
        """Only the newest version is known to have failed, since the others load on demand."""
        override = self._read_override(status.name)
        is_unloaded = override is not None and override.is_unloaded
        entries = []
        for version in status.versions or [None]:
            is_newest = version is None or version == status.versions[-1]
            reason = "unloaded" if is_unloaded else status.error if is_newest else None
            entry = {"name": status.name} | ({} if version is None else {"version": str(version)})
            state = "UNAVAILABLE" if reason else "READY"
            entries.append(entry | {"state": state, "reason": reason or ""})
        return entries

    def _override_file(self, name: str) -> str:
        return f"{self._engine.runtime_dir}/{name}.override"

    def _read_override(self, name: str) -> _Override | None:
        # Every request asks, and pathlib is several times slower.
        if not os.path.isfile(file := self._override_file(name)):  # noqa: PTH113
            return None
        override = _Override.model_validate_json(Path(file).read_bytes())
        with suppress(OpmillError):
            if override.key == self._engine.newest_key(name):
                return override
        return None

    def _write_override(self, name: str, **changes: Any) -> None:
        override = _Override(key=self._engine.newest_key(name), **changes)
        draft = self._engine.runtime_dir / f"{os.getpid()}.draft"
        draft.write_text(override.model_dump_json(), "utf-8")
        draft.replace(self._override_file(name))


def _signature(model: ModelInfo, override: _Override | None) -> Signature:
    with reading(model.name):
        if (own := model.folder / str(model.version) / VERSION_CONFIG).is_file():
            folder, config = own.parent, _parse_config(own.read_text("utf-8", "replace"))
        else:
            folder, config = model.folder, read_config(model.folder)
    return Signature(model, (override and override.config) or config, folder)


def _parse_config(text: object) -> TritonConfig:
    try:
        if not isinstance(text, str) or len(text) > _LONGEST_CONFIG:
            raise Invalid(f"It must be JSON in a string of at most {_LONGEST_CONFIG:,} characters.")
        return validate(TritonConfig, read_json(text.encode()))
    except OpmillError as error:
        error.detail = f"In the model's `config`: {error.detail}"
        raise


def _write_files(upload: Upload, files: Mapping[str, Any], config: TritonConfig) -> None:
    """One version's files and the label files beside it all go into the new version's folder."""
    places = {key: found.groups() for key in files if (found := _FILE_PARAMETER.fullmatch(key))}
    versions = {version for version, _ in places.values() if version}
    main = next((path for v, path in places.values() if v and path in config.model_names), None)
    if len(versions) != 1 or main is None:
        wanted = quote(f"file:1/{config.model_names[0]}")
        raise Invalid(f"Send the files of one version, with the model as {wanted}.")
    inner_folder = main.removesuffix(ONNX_FILE) if main == config.model_names[1] else ""
    for key, (version, path) in places.items():
        upload.begin(None if version and path == main else path.removeprefix(inner_folder))
        try:
            upload.write(pybase64.b64decode(files[key], validate=True))
        except (TypeError, ValueError):
            raise Unreadable(f"{quote(key)} must be a string of base64.") from None
    upload.begin(VERSION_CONFIG)
    upload.write(config.model_dump_json(exclude_defaults=True).encode())
