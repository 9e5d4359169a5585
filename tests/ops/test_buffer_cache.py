import subprocess
import sys

import pytest

from opmill_ops.device import HAS_GPU

GROWING_BUFFERS = """
import pathlib, sys
from opmill_ops.backend import mx
from opmill_ops.device import configure
configure(pathlib.Path(sys.argv[1]), 64 << 20)
for size in range(50_000, 250_000, 5_000):
    mx.eval(mx.arange(size))
print(mx.get_cache_memory())
"""


@pytest.mark.skipif(HAS_GPU, reason="a GPU's cache follows its own memory")
def test_freed_buffers_stay_within_a_share_of_a_containers_memory(tmp_path):
    cached = int(subprocess.check_output([sys.executable, "-c", GROWING_BUFFERS, tmp_path]))
    # The buffer that crosses the limit is still kept.
    assert 0 < cached <= (4 << 20) + 1_000_000
