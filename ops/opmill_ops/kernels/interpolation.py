"""Read a tensor between its entries."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.trace import reserve

# Only float64, and so only the CPU, can blend these without losing digits.
WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")
MAX_CORNERS = 256
# A position far outside any image, where float32 still counts in ones.
FAR = 2.0**23

_Array = TypeVar("_Array", mx.array, np.ndarray[Any, Any])


def as_real(x: mx.array) -> mx.array:
    if mx.issubdtype(x.dtype, mx.floating):
        return x
    return x.astype(mx.float32 if x.itemsize < 4 else mx.float64)


def rounded_to(y: mx.array, dtype: mx.Dtype) -> mx.array:
    """Undo `as_real`, with the nearest value that the dtype has."""
    if mx.issubdtype(dtype, mx.floating):
        return y
    low, high = (0, 1) if dtype == mx.bool_ else (mx.iinfo(dtype).min, mx.iinfo(dtype).max)
    bounds = (mx.array(math.nextafter(bound, 0), y.dtype) for bound in (low, high))
    return mx.round(mx.clip(y, *bounds)).astype(dtype)


def cubic_weights(distance: _Array, a: float) -> tuple[_Array, _Array]:
    """Keys's kernel: its piece for distances up to 1, and that for those from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


class Tap(NamedTuple):
    """For each point, an entry along one axis, as a whole float, and its share in the result."""

    position: mx.array
    weight: mx.array | None


def linear_taps(points: mx.array) -> list[Tap]:
    low = mx.stop_gradient(mx.floor(points))
    return [Tap(low, 1 - (points - low)), Tap(low + 1, points - low)]


def cubic_taps(points: mx.array) -> list[Tap]:
    low = mx.stop_gradient(mx.floor(points))
    return [
        Tap(low + offset, cubic_weights(mx.abs(points - low - offset), -0.75)[piece])
        for offset, piece in ((-1, 1), (0, 0), (1, 0), (2, 1))
    ]


class Sampler:
    """Reads `images` [count, *space, channels]. Outside them, and at NaN, entries are zero."""

    def __init__(self, images: mx.array) -> None:
        count, *self.sizes, self.channels = images.shape
        self.dtype = images.dtype
        self._outside = count * math.prod(self.sizes)
        self._table = mx.pad(images.reshape(self._outside, self.channels), [(0, 1), (0, 0)])

    def at(self, which: mx.array, taps: Sequence[Sequence[Tap]]) -> mx.array:
        """Shape [*points, channels], from each point's image and its taps along each axis."""
        return reduce(mx.add, self.weighted_corners(which, taps))

    def weighted_corners(self, which: mx.array, taps: Sequence[Sequence[Tap]]) -> list[mx.array]:
        corners = math.prod(map(len, taps))
        if corners > MAX_CORNERS:
            raise Invalid("There are too many axes to interpolate in this mode.", "invalid_shape")
        points = mx.broadcast_shapes(which.shape, *(own[0].position.shape for own in taps))
        reserve([corners, *points, self.channels + 2], self.dtype.size)
        return [self._corner(which, corner) for corner in itertools.product(*taps)]

    def _corner(self, which: mx.array, corner: Sequence[Tap]) -> mx.array:
        row, is_inside = which.astype(mx.int32), mx.array(True)
        for (position, _), size in zip(corner, self.sizes, strict=True):
            fits = mx.logical_and(position >= 0, position < size)
            row = row * size + mx.where(fits, position, 0).astype(mx.int32)
            is_inside = mx.logical_and(is_inside, fits)
        # The last row is zeros. float32 may have rounded a long axis's size up.
        row = mx.where(is_inside, mx.clip(row, 0, self._outside), self._outside)
        values = self._table[mx.stop_gradient(row)]
        if weights := [tap.weight for tap in corner if tap.weight is not None]:
            return values * reduce(mx.multiply, weights)[..., None].astype(self.dtype)
        return values
