import os
from pathlib import Path

from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test workers already fill the cores, and BLAS threads would only spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# MLX doesn't lock its cache of CUDA kernels, so workers must not share one.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["MLX_PTX_CACHE_DIR"] = str(Path.home() / ".cache/opmill-test-kernels" / worker)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
