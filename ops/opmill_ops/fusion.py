"""Have `mx.compile` cache a CPU plan's trace without fusing it.

A fused CPU kernel costs over a second of g++, and gains little.
"""

import ctypes
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from opmill_ops.backend import mx

# `mlx::core::set_compile_mode` and its enum are public, but have no Python binding.
_set_compile_mode = ctypes.CDLL(mx.__file__)["_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"]
_NO_FUSE, _ENABLED = 2, 3
# The mode is one for the whole process.
_lock = threading.RLock()


@contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """Hold this around the call that traces a compiled function."""
    with _lock:
        if not enabled:
            _cache_traces_without_compiler()
        _set_compile_mode(_ENABLED if enabled else _NO_FUSE)
        yield


@cache
def _cache_traces_without_compiler() -> None:
    """MLX caches no CPU trace unless `g++ --version` succeeds, once. We need no real one."""
    path = os.environ.get("PATH", os.defpath)
    with tempfile.TemporaryDirectory() as folder, mx.stream(mx.cpu):
        Path(folder, "g++").symlink_to(shutil.which("true", path=os.defpath) or "true")
        os.environ["PATH"] = f"{folder}{os.pathsep}{path}"
        try:
            mx.compile(mx.negative)(mx.array(0.0))
        finally:
            os.environ["PATH"] = path
