"""Reading the store. Nothing here writes to it, and what others change shows at the next call."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from opmill.faults import Unavailable
from opmill.store.manifest import (
    MANIFEST,
    PIPELINE_FILE,
    Damaged,
    Reference,
    checksum,
    read_manifest,
    short_hash,
)
from opmill.store.names import MODEL_NAME, check_model_name
from opmill.store.triton import read_config
from opmill_ops.errors import Invalid, LimitExceeded, NotFound, quote, suggest

MAX_CALL_DEPTH = 32
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
# A folder's time stamp doesn't show files edited in place, so a listing is trusted only this long.
_TRUST_SECONDS = 1.0
# Nor does it show a second change within one tick of the file system's clock.
_TICK_NS = 50_000_000


class Revision(NamedTuple):
    """A version's files as they are now, with the models that it calls as they are now."""

    name: str
    version: int | None  # None while it is staged
    folder: Path
    file: str
    stamp: int
    """Changes with any file of the folder, but not when the folder is moved."""
    key: int
    """Changes with the stamp of this or any model that it calls."""
    calls: tuple[Reference, ...] = ()
    needs: tuple["Revision", ...] = ()
    as_imported: bool = False

    def unrewritten(self) -> "Revision":
        """The same files, to be loaded with no passes or options. Pipelines have no passes."""
        if self.file == PIPELINE_FILE:
            return self
        return self._replace(key=short_hash([self.key]), as_imported=True)


class _Listing(NamedTuple):
    state: tuple[int, int]
    expires: float
    versions: tuple[int, ...]
    files: dict[int, str]
    revisions: dict[int, Revision]


class Catalog:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, _Listing] = {}

    def names(self) -> list[str]:
        """Folders that may be models; those with no ONNX file have no versions."""
        try:
            return sorted(p.name for p in self.root.iterdir() if MODEL_NAME.fullmatch(p.name))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise Unavailable(f"The model store can't be read: {error.strerror}.") from None

    def versions(self, name: str) -> tuple[int, ...]:
        listing = self._listing(name)
        return listing.versions if listing else ()

    def refresh(self) -> None:
        """Look at everything anew. A load must start from its files as they are now."""
        self._listings.clear()

    def resolve(self, name: str, version: int | None = None) -> Revision:
        revision = self.find(name, version)
        return self.link(revision) if revision.calls else revision

    def find(self, name: str, version: int | None) -> Revision:
        """Like `resolve`, but leaves the models that it calls alone."""
        listing = self._listing(name)
        if listing is None or not listing.versions:
            raise self.not_found(name)
        number = listing.versions[-1] if version is None else version
        if (revision := listing.revisions.get(number)) is None:
            if number not in listing.files:
                raise self.not_found(name, number)
            folder = self.root / name / str(number)
            with reading(name):
                revision = read_revision(name, number, folder, listing.files[number])
            listing.revisions[number] = revision
        return revision

    def link(self, root: Revision) -> Revision:
        """Resolve the models that `root` calls. A staged one stands for its name's newest."""
        linked: dict[Reference, Revision] = {}

        def visit(revision: Revision, trail: tuple[Revision, ...]) -> Revision:
            if any(revision.folder == earlier.folder for earlier in trail):
                chain = " -> ".join(quote(r.name) for r in (*trail, revision))
                raise Invalid(f"Models can't call each other in a cycle: {chain}.", "model_cycle")
            if len(trail) > MAX_CALL_DEPTH:
                raise LimitExceeded(f"Models may call models {MAX_CALL_DEPTH} deep, and no deeper.")
            for call in revision.calls:
                if call not in linked:
                    is_root = root.version is None and call == (root.name, None)
                    linked[call] = visit(root if is_root else self.find(*call), (*trail, revision))
            if not (needs := tuple(linked[call] for call in revision.calls)):
                return revision
            key = short_hash([revision.stamp, *(need.key for need in needs)])
            return revision._replace(needs=needs, key=key)

        return visit(root, ())

    def not_found(self, name: str, version: int | None = None) -> NotFound:
        if version is not None and (versions := self.versions(name)):
            detail = f"{quote(name)} has no version {version}; its newest is {versions[-1]}."
        else:
            others = (other for other in self.names() if other != name)
            detail = f"There is no model {quote(name)}.{suggest(name, others)}"
        return NotFound(detail, "model_not_found", model=name)

    def _listing(self, name: str) -> _Listing | None:
        """Costs one stat while nothing changes."""
        if (listing := self._listings.get(name)) is None:
            check_model_name(name)
        try:
            status = os.stat(f"{self.root}/{name}")  # noqa: PTH116 - pathlib is several times slower
        except OSError:
            self._listings.pop(name, None)
            return None
        state, now = (status.st_ino, status.st_mtime_ns), time.monotonic()
        if listing is None or listing.state != state or listing.expires <= now:
            settled = abs(time.time_ns() - status.st_mtime_ns) > _TICK_NS
            files: dict[int, str] = {}
            # On a disk that ignores case, the stat also finds other spellings of the name.
            with reading(name), suppress(FileNotFoundError, NotADirectoryError):
                files = _model_files(self.root / name) if name in self.names() else {}
            expires = now + _TRUST_SECONDS if settled else now
            listing = _Listing(state, expires, tuple(sorted(files)), files, {})
            self._listings[name] = listing
        return listing


def version_folders(model_folder: Path) -> dict[int, Path]:
    return {int(p.name): p for p in model_folder.iterdir() if _VERSION.fullmatch(p.name)}


def _model_files(model_folder: Path) -> dict[int, str]:
    """For each version, the file that tells what it is."""
    config = read_config(model_folder)
    return {
        number: file
        for number, folder in version_folders(model_folder).items()
        if (file := MANIFEST if (folder / MANIFEST).exists() else config.model_file(folder))
    }


def read_revision(name: str, version: int | None, folder: Path, file: str = MANIFEST) -> Revision:
    stamp = folder_stamp(folder)
    if (manifest := read_manifest(folder)) is None:
        return Revision(name, version, folder, file, stamp, stamp)
    return Revision(name, version, folder, manifest.file, stamp, stamp, manifest.calls)


def folder_stamp(folder: Path) -> int:
    files = ((s.st_ino, s.st_size, s.st_mtime_ns) for s in _file_statuses(folder))
    # Inodes are reused and some clocks are coarse; the manifest's checksums settle it.
    manifest = checksum(folder / MANIFEST) if (folder / MANIFEST).exists() else None
    return short_hash([folder.stat().st_ino, manifest, *sorted(files)])


def folder_bytes(folder: Path) -> int:
    return sum(status.st_size for status in _file_statuses(folder))


def _file_statuses(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(OSError):
                yield Path(parent, file).stat()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report trouble with a model's files as that model's alone."""
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"{quote(name)} was just deleted.", "model_not_found", model=name) from None
    except OSError as error:
        raise Damaged(f"{quote(name)} can't be read: {error.strerror}.", model=name) from None
