"""Means that stay accurate over long axes."""

import math
from collections.abc import Iterable

from opmill_ops.backend import mx
from opmill_ops.trace import variable


def average(x: mx.array, axes: Iterable[int]) -> mx.array:
    axes = tuple(axes)
    return x.sum(axes, keepdims=True) / variable(math.prod(x.shape[a] for a in axes), x.dtype)
