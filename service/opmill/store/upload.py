"""A version's files on their way into the store."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from opmill.faults import Conflict
from opmill.settings import Settings
from opmill.store.manifest import FORMAT, MANIFEST, ONNX_FILE, Manifest, Reference, checksum
from opmill.store.names import data_file_path, fold
from opmill_ops.errors import Invalid, LimitExceeded, quote

LOCK = "lock"


class Upload:
    """A staging folder. `begin` and `write` are plain calls, so a multipart parser's callbacks
    can make them; they enforce the size limits and safe file names."""

    def __init__(self, parent: Path, name: str, settings: Settings, room: int) -> None:
        """`room` is the bytes that the store can still take."""
        self.name = name
        self.size = 0
        # Closing must not overtake a commit that is still running for a caller who has left.
        self.in_use = threading.Lock()
        self._settings = settings
        self._room = room
        self._files: dict[str, PurePosixPath] = {}
        self._folders: set[str] = set()
        self._file: IO[bytes] | None = None
        with writing():
            self._workspace = Path(tempfile.mkdtemp(dir=parent))
            self._claim = claim(self._workspace / LOCK)
            self.folder = self._workspace / "model" / "1"
            self.folder.mkdir(parents=True)

    def begin(self, name: str | None = None) -> None:
        """Start the next file: the model itself, or the external-data file `name`."""
        path = data_file_path(ONNX_FILE if name is None else name)
        folded = fold(str(path))
        parents = {fold(str(parent)) for parent in path.parents}
        if name is not None and fold(path.parts[0]) in (ONNX_FILE, MANIFEST):
            raise Invalid(
                f"An external-data file can't be called {quote(name)}. Send the model itself"
                " as the part `model`.",
                "invalid_name",
            )
        if folded in self._files or folded in self._folders or self._files.keys() & parents:
            raise Invalid(
                f"The upload has {quote(name or 'model')} twice. Names must differ in more than"
                " case, and a file can't have a folder's name.",
                "duplicate_file",
            )
        if len(self._files) >= (allowed := self._settings.max_model_files):
            raise LimitExceeded(
                f"The upload has more files than max_model_files, which is {allowed:,}.",
                limit="max_model_files",
            )
        self._files[folded] = path
        self._folders |= parents
        self.end()
        with writing():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            self._file = (self.folder / path).open("xb")

    def write(self, chunk: bytes | memoryview) -> None:
        """Append to the current file."""
        assert self._file is not None, "begin() comes first"
        self.size += len(chunk)
        self.check_size(self.size)
        with writing():
            self._file.write(chunk)

    def end(self) -> None:
        if self._file is not None:
            with writing():
                self._file.close()

    def check_size(self, size: int) -> None:
        if size > (allowed := self._settings.max_model_bytes):
            raise LimitExceeded(
                f"The upload is larger than max_model_bytes, which is {allowed:,}.",
                limit="max_model_bytes",
            )
        if size > self._room:
            raise store_full(self._settings)

    def model_path(self, file: str = ONNX_FILE) -> Path:
        """The finished upload's main file."""
        self.end()
        if file not in self._files:
            raise Invalid("The upload has no part called `model`.", "missing_model")
        return self.folder / file

    def seal(self, file: str, options: Mapping[str, Any], calls: Sequence[Reference]) -> None:
        """Add the manifest, and see everything onto the disk."""
        with self.in_use, writing():
            self.model_path(file)
            sha256 = {str(path): checksum(self.folder / path) for path in self._files.values()}
            manifest = Manifest(
                format=FORMAT, file=file, options=dict(options), calls=tuple(calls), sha256=sha256
            )
            (self.folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), "utf-8")
            for path in self._workspace.rglob("*"):
                if path != self._workspace / LOCK:  # on NFS, closing a file drops its lock
                    sync(path)

    def close(self) -> None:
        with self.in_use:
            with suppress(LimitExceeded):
                self.end()
            shutil.rmtree(self._workspace, ignore_errors=True)
            self._claim.close()


def claim(path: Path, *, wait: bool = True) -> IO[bytes]:
    """Lock `path` until the result is closed, or this process ends."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        file.close()
        raise
    return file


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def store_full(settings: Settings) -> LimitExceeded:
    return LimitExceeded(
        f"The store would grow past max_store_bytes, which is {settings.max_store_bytes:,}."
        " Delete models or old versions first.",
        limit="max_store_bytes",
    )


@contextmanager
def writing() -> Iterator[None]:
    """Name the reason why the disk refuses a change."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LimitExceeded(
                f"The server's disk has no room for this ({error.strerror}). Nothing was changed.",
                "disk_full",
            ) from None
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise Conflict("The server's model store is read-only.", "read_only_store") from None
        raise
