"""Writing the store. Each change is one rename, made under a lock that all replicas share."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opmill.faults import Conflict
from opmill.settings import Settings
from opmill.store.catalog import Catalog, folder_bytes, read_revision, version_folders
from opmill.store.names import check_model_name, fold
from opmill.store.upload import LOCK, Upload, claim, store_full, sync, writing
from opmill_ops.errors import OpmillError, quote

WORK_FOLDER = ".opmill"


def stage(settings: Settings, name: str) -> Upload:
    check_model_name(name)
    with _locked(settings.models_dir) as catalog:
        _check_spelling(catalog, name)
        room = settings.max_store_bytes - folder_bytes(catalog.root)
        return Upload(catalog.root / WORK_FOLDER, name, settings, room)


def commit(settings: Settings, upload: Upload) -> int:
    """Make a sealed upload the newest version of its model, and return that version."""
    with upload.in_use, _locked(settings.models_dir) as catalog:
        # Another replica may have changed the store since the upload was checked.
        _check_spelling(catalog, upload.name)
        catalog.link(read_revision(upload.name, None, upload.folder))
        used = sum(folder_bytes(catalog.root / name) for name in catalog.names())
        if used + upload.size > settings.max_store_bytes:
            raise store_full(settings)
        model_folder = catalog.root / upload.name
        if not model_folder.exists():
            _move(upload.folder.parent, model_folder)
            return int(upload.folder.name)
        version = max(version_folders(model_folder), default=0) + 1
        _move(upload.folder, model_folder / str(version))
        return version


def delete(root: Path, name: str, version: int | None = None) -> None:
    """Remove one version, or the whole model."""
    _versions_to_delete(Catalog(root), name, version)  # a wrong name leaves the folder untouched
    with _locked(root) as catalog:
        doomed = _versions_to_delete(catalog, name, version)
        _check_unneeded(catalog, name, doomed)
        folder = root / name
        # Versions that Triton's config hides, or that are for another backend, are not ours.
        if version is not None and set(version_folders(folder)) != doomed:
            folder /= str(version)
        trash = root / WORK_FOLDER / f"deleted-{secrets.token_hex(8)}"
        _move(folder, trash)
        sync(folder.parent)
        _remove(trash)


def sweep(root: Path) -> None:
    """Clear away what a killed process left, if the store has been written to and can be."""
    if (root / WORK_FOLDER).is_dir():
        with suppress(OpmillError), _locked(root):
            pass


@contextmanager
def _locked(root: Path) -> Iterator[Catalog]:
    work = root / WORK_FOLDER
    with writing():
        work.mkdir(parents=True, exist_ok=True)
        with claim(work / LOCK):
            for leftover in work.iterdir():
                if leftover.name != LOCK and not _is_claimed(leftover):
                    _remove(leftover)
            yield Catalog(root)


def _is_claimed(workspace: Path) -> bool:
    try:
        if (workspace / LOCK).is_file():
            claim(workspace / LOCK, wait=False).close()
    except OSError:
        return True
    return False


def _move(source: Path, target: Path) -> None:
    source.rename(target)
    sync(target.parent)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _check_spelling(catalog: Catalog, name: str) -> None:
    for other in catalog.names():
        if fold(other) == fold(name) and (other != name or not (catalog.root / name).is_dir()):
            raise Conflict(
                f"The store already has {quote(other)}, and names must differ in more than case."
                " Choose another name.",
                "name_conflict",
            )


def _versions_to_delete(catalog: Catalog, name: str, version: int | None) -> set[int]:
    versions = set(catalog.versions(name))
    if not (doomed := versions if version is None else versions & {version}):
        raise catalog.not_found(name, version)
    return doomed


def _check_unneeded(catalog: Catalog, name: str, doomed: set[int]) -> None:
    lost: set[tuple[str, int | None]] = {(name, version) for version in doomed}
    if doomed == set(catalog.versions(name)):
        lost.add((name, None))
    callers = []
    for other in catalog.names():
        with suppress(OpmillError):
            for version in catalog.versions(other):
                with suppress(OpmillError):  # a damaged version runs nothing
                    calls = catalog.find(other, version).calls
                    if (other, version) not in lost and lost.intersection(calls):
                        callers.append((other, version))
    if callers:
        listed = ", ".join(f"{quote(other)} (version {number})" for other, number in callers[:10])
        raise Conflict(
            f"{quote(name)} is needed by {listed}. Delete what needs it first.",
            "model_in_use",
            model=name,
            needed_by=sorted({other for other, _ in callers}),
        )
