"""Have `mx.compile` cache a CPU plan's trace without fusing it.

A fused CPU kernel costs over a second of g++, and gains little.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from opmill_ops.backend import mx
from opmill_ops.modes import Using


@contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """Hold this around the call that traces a compiled function."""
    with Using(fused=enabled):
        if not enabled:
            _cache_traces_without_compiler()
        yield


@cache
def _cache_traces_without_compiler() -> None:
    """MLX caches no CPU trace unless `g++ --version` succeeds, once. We need no real one."""
    path = os.environ.get("PATH", os.defpath)
    with tempfile.TemporaryDirectory() as folder, Using(mx.cpu):
        Path(folder, "g++").symlink_to(shutil.which("true", path=os.defpath) or "true")
        os.environ["PATH"] = f"{folder}{os.pathsep}{path}"
        try:
            mx.compile(mx.negative)(mx.array(0.0))
        finally:
            os.environ["PATH"] = path
