"""A cache of folders that are slow to make, shared by every process on the machine."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHOSEN = os.environ.get("OPMILL_TEST_MODELS", "~/.cache/opmill-test-models")
ROOT = Path(_CHOSEN).expanduser().absolute()


def cached_folder(name: str, fill: Callable[[Path], object]) -> Path:
    """Return the folder `name`, which appears only once `fill` has written all of it."""
    folder = ROOT / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
                draft = Path(scratch, folder.name)
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder
