"""Give MLX's Linux build an optimised BLAS.

The wheel links the reference BLAS, which is some thirty times slower. `scipy-openblas32` has
OpenBLAS under prefixed names, so a small library, built once, forwards the calls that MLX makes.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_FORWARDER = """
#define GEMM(name, scalar) \\
  void scipy_##name(int, int, int, int, int, int, scalar, void*, int, void*, int, scalar, \\
                    void*, int); \\
  void name(int order, int ta, int tb, int m, int n, int k, scalar alpha, void* a, int lda, \\
            void* b, int ldb, scalar beta, void* c, int ldc) { \\
    scipy_##name(order, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc); \\
  }
GEMM(cblas_sgemm, float)
GEMM(cblas_dgemm, double)
GEMM(cblas_cgemm, void*)
"""


def load() -> str:
    """Load the best BLAS at hand, which must precede MLX, and say which it is."""
    if sys.platform == "darwin":
        return "accelerate"
    package = find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        return "reference (scipy-openblas32 is not installed)"
    try:
        openblas = next(Path(package.origin).parent.glob("lib/libscipy_openblas*.so"))
        ctypes.CDLL(str(_forwarder(openblas)), ctypes.RTLD_GLOBAL)
    except (OSError, subprocess.CalledProcessError):
        return "reference (OpenBLAS needs a C compiler and a writable cache folder, once)"
    return "openblas"


def _forwarder(openblas: Path) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opmill")
    digest = hashlib.sha256(f"{openblas}{_FORWARDER}".encode()).hexdigest()[:16]
    library = folder / f"blas-{digest}.so"
    if not library.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            command = ["cc", "-shared", "-fPIC", "-O2", "-o", str(built), "-xc", "-", "-xnone"]
            command += [str(openblas), f"-Wl,-rpath,{openblas.parent}"]
            subprocess.run(command, input=_FORWARDER, text=True, capture_output=True, check=True)
            built.replace(library)
    return library
