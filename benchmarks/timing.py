"""Check an answer, then time the call that gave it."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.report import Figures
from opmill_ops.tensors import HostArray

FLOAT32_TOLERANCE = 1e-4
# Enough for a plan that is compiled only once its shape repeats.
WARM_UP_RUNS = 3


class WrongAnswer(Exception):
    pass


def check(actual: HostArray, expected: HostArray, tolerance: float = FLOAT32_TOLERANCE) -> float:
    """Return the largest error as a share of the largest expected value, if it is tolerable."""
    if actual.shape != expected.shape:
        raise WrongAnswer(f"The shape is {actual.shape}, not {expected.shape}.")
    error = float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))
    if not error <= tolerance:
        raise WrongAnswer(f"The relative error is {error:.2g}, and {tolerance:.2g} is allowed.")
    return error


def elapsed_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def median_of(sample: Callable[[], float], seconds: float) -> Figures:
    """Take samples in ms for `seconds`, and at least three."""
    end = time.monotonic() + seconds
    samples: list[float] = []
    while len(samples) < 3 or time.monotonic() < end:
        samples.append(sample())
    return {"median ms": statistics.median(samples), "best ms": min(samples), "runs": len(samples)}


def latency(
    call: Callable[[], HostArray],
    expected: HostArray,
    seconds: float,
    tolerance: float = FLOAT32_TOLERANCE,
) -> Figures:
    error = max(check(call(), expected, tolerance) for _ in range(WARM_UP_RUNS))
    return {**median_of(lambda: elapsed_ms(call), seconds), "error": error}
