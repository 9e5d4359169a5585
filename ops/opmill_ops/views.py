"""Reshapes that cancel. On a GPU even a view costs a launch's worth of host time."""

import weakref
from collections.abc import Sequence

from opmill_ops.backend import mx

# For each living result of `reshaped`, by its id: the array that its chain of reshapes began with.
_origins: dict[int, mx.array] = {}


def reshaped(array: mx.array, shape: Sequence[int]) -> mx.array:
    """`array.reshape(shape)`, taken from the start of a chain so that the rest is never run."""
    origin = _origins.get(id(array), array)
    view = origin.reshape(tuple(shape))
    if view.shape == array.shape:
        return array
    _origins[id(view)] = origin
    weakref.finalize(view, _origins.pop, id(view)).atexit = False
    return view
