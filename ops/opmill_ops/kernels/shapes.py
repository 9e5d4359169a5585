"""Read a tensor's shape, or give its elements another."""

import math
from typing import Literal

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import check_length, resolve_axes, resolve_axis
from opmill_ops.op import op
from opmill_ops.params import Movable, Positive, Size
from opmill_ops.trace import current
from opmill_ops.views import reshaped


@op("Shape", shape_only=True)
def shape(x: Movable, /, *, start: int = 0, end: int | None = None) -> mx.array:
    """The sizes of the axes from `start` up to `end`, as int64."""
    return mx.array(x.shape[start:end], mx.int64)


@op("Size", shape_only=True)
def size(x: Movable, /) -> mx.array:
    """The number of elements, as int64."""
    return mx.array(math.prod(x.shape), mx.int64)


@op("Reshape")
def reshape(x: Movable, /, *, shape: list[int], allowzero: bool = False) -> mx.array:
    """Give the elements another shape.

    One size may be -1, for what is left. A 0 keeps the input's size, unless `allowzero` is set.
    """
    _check_rank(len(shape))
    sizes = list(shape)
    if not allowzero:
        for axis, old in enumerate(x.shape[: len(sizes)]):
            sizes[axis] = sizes[axis] or old
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // rest
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise Invalid(
            f"The {x.size} elements of shape {list(x.shape)} don't fill shape {shape}.",
            "invalid_shape",
        )
    check_length(max(sizes, default=0))
    return reshaped(x, sizes)


@op("Flatten")
def flatten(x: Movable, /, *, axis: int = 1) -> mx.array:
    """Make a matrix: the axes before `axis` become its rows, and the others its columns."""
    split = axis if axis == x.ndim else resolve_axis(axis, x.ndim)
    return reshaped(x, (math.prod(x.shape[:split]), math.prod(x.shape[split:])))


@op("Squeeze")
def squeeze(x: Movable, /, *, axes: list[int] | None = None) -> mx.array:
    """Remove these axes of size 1, or all such axes."""
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    removed = {resolve_axis(axis, x.ndim) for axis in axes} if axes else ones
    if not removed <= ones:
        detail = f"Only axes of size 1 can be removed, and the shape is {list(x.shape)}."
        raise Invalid(detail, "invalid_shape")
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in removed])


@op("Unsqueeze", aliases=("expand_dims",))
def unsqueeze(x: Movable, /, *, axes: list[int]) -> mx.array:
    """Add axes of size 1 at these positions of the result."""
    sizes = list(x.shape)
    for axis in sorted(resolve_axes(axes, _check_rank(x.ndim + len(axes)))):
        sizes.insert(axis, 1)
    return reshaped(x, sizes)


@op("Transpose", aliases=("permute",))
def transpose(x: Movable, /, *, perm: list[int] | None = None) -> mx.array:
    """Put the axes in the order `perm`, or reverse them."""
    if perm is None:
        return x.T
    if len(perm) != x.ndim:
        raise Invalid(f"`perm` must name each of the {x.ndim} axes once.", "invalid_axis")
    return mx.transpose(x, resolve_axes(perm, x.ndim))


@op(aliases=("swapaxes",))
def swap_axes(x: Movable, /, *, axis1: int = -2, axis2: int = -1) -> mx.array:
    """Exchange two axes, by default the last two."""
    return mx.swapaxes(x, resolve_axis(axis1, x.ndim), resolve_axis(axis2, x.ndim))


@op("Expand", aliases=("broadcast_to",))
def expand(x: Movable, /, *, shape: list[Size]) -> mx.array:
    """Broadcast against `shape`. A 1 there keeps the input's size."""
    _check_rank(len(shape))
    return mx.broadcast_to(x, mx.broadcast_shapes(x.shape, shape))


@op("DepthToSpace")
def depth_to_space(
    x: Movable, /, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR"
) -> mx.array:
    """Move channels of an NCHW tensor into square blocks. `CRD` is PyTorch's pixel shuffle."""
    if x.ndim != 4 or x.shape[1] % blocksize**2:
        detail = f"The input must be NCHW, with C a multiple of {blocksize**2}."
        raise Invalid(detail, "invalid_shape")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth")
def space_to_depth(
    x: Movable, /, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR"
) -> mx.array:
    """Move square blocks of an NCHW tensor into channels: the inverse of `depth_to_space`."""
    if x.ndim != 4 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        detail = f"The input must be NCHW, with H and W multiples of {blocksize}."
        raise Invalid(detail, "invalid_shape")
    batch, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)


def _check_rank(rank: int) -> int:
    """Refuse a result's rank before working out its shape, which takes longer with each axis."""
    current().run.limits.check("max_rank", rank, "A result has {} axes")
    return rank
