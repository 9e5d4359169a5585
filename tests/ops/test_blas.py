import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("scipy_openblas32"), reason="for Linux CPU installs")

PRODUCT = """
from opmill_ops.backend import BLAS, mx
a = mx.arange(6).reshape(2, 3)
sums = [(a.astype(t) @ a.T.astype(t)).sum().item() for t in (mx.float32, mx.float64)]
print(BLAS.split()[0], *sums)
"""


def start(cache, path):
    env = {"XDG_CACHE_HOME": str(cache), "PATH": path, "PYTHONPATH": ":".join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", PRODUCT], env=env, text=True).split()


def test_the_forwarder_is_built_once_and_a_compiler_is_optional(tmp_path):
    assert start(tmp_path, "") == ["reference", "83.0", "83.0"]
    assert start(tmp_path, "/usr/bin:/bin") == ["openblas", "83.0", "83.0"]
    assert start(tmp_path, "") == ["openblas", "83.0", "83.0"]
