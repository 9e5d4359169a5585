"""The record that opmill keeps beside each version that it writes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from opmill.faults import Conflict
from opmill_ops.errors import quote

FORMAT = 1
MANIFEST = "opmill.json"
ONNX_FILE = "model.onnx"
PIPELINE_FILE = "pipeline.json"


class Reference(NamedTuple):
    """A stored model. With no version it follows the newest."""

    name: str
    version: int | None = None


class Damaged(Conflict):
    code = "model_damaged"


class _Header(BaseModel):
    format: int


class Manifest(_Header):
    file: str
    options: dict[str, Any]
    calls: tuple[Reference, ...]
    sha256: dict[str, str]

    def verify(self, folder: Path) -> None:
        for name, digest in self.sha256.items():
            if not (folder / name).is_file():
                raise damage(f"{quote(name)} is missing")
            if checksum(folder / name) != digest:
                raise damage(f"{quote(name)} has changed since it was stored")


def read_manifest(folder: Path) -> Manifest | None:
    """None for a version that something else put in the store."""
    try:
        text = (folder / MANIFEST).read_bytes()
        if (found := _Header.model_validate_json(text).format) > FORMAT:
            raise Conflict(
                f"The model is stored in format {found}, and this opmill reads up to {FORMAT}."
                " Upgrade opmill, or upload the model again.",
                "newer_format",
            )
        return Manifest.model_validate_json(text)
    except FileNotFoundError:
        return None
    except ValidationError:
        raise damage(f"{MANIFEST} can't be parsed") from None


def damage(what: str) -> Damaged:
    return Damaged(f"The stored model is damaged: {what}. Upload it again, or delete the version.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(parts: Iterable[object]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(list(parts)).encode(), digest_size=8).digest())
