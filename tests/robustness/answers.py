"""What a run gave, and whether two runs gave the same."""

from dataclasses import dataclass

import numpy as np

from opmill_ops.tensors import Quantized
from tests.robustness.draw import is_float

# Relative to a tensor's largest value, or to 1. Narrow floats get the default.
TOLERANCES = {"float64": 1e-4, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass
class Refusal:
    status: int
    code: str
    detail: str

    @property
    def is_of_resources(self):
        """Whether another way to run the same program may fare better."""
        return self.status in (413, 504)


def difference(one, other):
    """How two answers differ by more than rounding, or None. An answer is values by name."""
    refusals = [answer for answer in (one, other) if isinstance(answer, Refusal)]
    if refusals:
        excused = len(refusals) == 2 or refusals[0].is_of_resources
        return None if excused else f"only one is refused: {refusals[0]}"
    for name in one.keys() & other.keys():
        ours, theirs = _parts(one[name]), _parts(other[name])
        if len(ours) != len(theirs) or not all(map(_close, ours, theirs)):
            return f"{name} is {one[name]!r} and {other[name]!r}"
    return None


def _parts(value):
    if isinstance(value, Quantized):
        return [value.values, value.scale, value.zero_point]
    return value if isinstance(value, list) else [] if value is None else [value]


def _close(one, other):
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if (same := one.tobytes() == other.tobytes()) or not is_float(one.dtype):
        return same
    tolerance = TOLERANCES.get(one.dtype.name, 0.3)
    with np.errstate(all="ignore"):
        one, other = one.astype(np.float64), other.astype(np.float64)
        peak = np.abs(one[np.isfinite(one)]).max(initial=1)
        return np.allclose(one, other, rtol=0, atol=tolerance * peak, equal_nan=True)
