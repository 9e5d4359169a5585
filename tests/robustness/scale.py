"""How much the tests here do. With LONG_RUN=1 they make the long run of docs/robustness.md."""

import os

import pytest

IS_LONG = os.environ.get("LONG_RUN") == "1"
SEED = int(os.environ.get("FUZZ_SEED", 0))

# Each part is a test of its own, so that several can run at once. The counts are for one part.
PARTS = 4 if IS_LONG else 1
PIPELINES = 21_000 if IS_LONG else 500
ONNX_FILES = 3_000 if IS_LONG else 120

API_CALLS = 5_000 if IS_LONG else 100
SOAK_SECONDS = 900 if IS_LONG else 4

unhurried = pytest.mark.timeout(7200 if IS_LONG else 600)
