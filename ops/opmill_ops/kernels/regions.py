"""Pool regions of interest."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, FiniteFloat

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import along
from opmill_ops.kernels.interpolation import FAR, Sampler, linear_taps
from opmill_ops.kernels.sliding import to_channels_first, to_channels_last
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Positive, Size
from opmill_ops.trace import checkpoint, guard_index, read, reserve


@op("RoiAlign", since=16)
def roi_align(
    x: Float,
    rois: Float,
    batch_indices: Index,
    /,
    *,
    output_height: Positive = 1,
    output_width: Positive = 1,
    mode: Literal["avg", "max"] = "avg",
    sampling_ratio: Size = 0,
    spatial_scale: FiniteFloat = 1.0,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
) -> mx.array:
    """Pool each of the boxes `rois` [count, 4], as x1, y1, x2, y2, to one size by interpolating."""
    if x.ndim != 4 or batch_indices.ndim != 1 or rois.shape != (batch_indices.size, 4):
        raise Invalid("roi_align takes shapes [N, C, H, W], [R, 4] and [R].", "invalid_shape")
    which, bins = guard_index(batch_indices, len(x), negative=False), (output_height, output_width)
    if rois.size == 0:
        return mx.zeros([0, x.shape[1], *bins], x.dtype)
    is_centered = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 * is_centered
    starts, extents = corners[:, 1::-1], (corners[:, 2:] - corners[:, :2])[:, ::-1]
    steps = (extents if is_centered else mx.maximum(extents, 1)) / mx.array(bins, x.dtype)
    images = Sampler(to_channels_last(x))
    if sampling_ratio:
        return _aligned(images, which, starts, steps, bins, [sampling_ratio] * 2, mode)
    # Each box takes about a sample a pixel. Boxes that take equally many are pooled together.
    samples = np.clip(np.ceil(_finite(steps)), 0, FAR).astype(np.int64)
    kinds, kind_of = np.unique(samples, axis=0, return_inverse=True)
    parts = []
    for index, kind in enumerate(kinds.tolist()):
        own = mx.array(np.flatnonzero(kind_of == index))
        parts.append(_aligned(images, which[own], starts[own], steps[own], bins, kind, mode))
        checkpoint(parts[-1])
    return mx.concatenate(parts)[mx.array(kind_of.ravel().argsort(kind="stable").argsort())]


@op("RoiAlign", until=15, pipeline=False)
def roi_align_10(
    x: Float,
    rois: Float,
    batch_indices: Index,
    /,
    *,
    output_height: Positive,
    output_width: Positive,
    mode: Literal["avg", "max"],
    sampling_ratio: Size,
    spatial_scale: FiniteFloat,
) -> mx.array:
    """Boxes are not shifted by half a pixel."""
    return roi_align(
        x,
        rois,
        batch_indices,
        output_height=output_height,
        output_width=output_width,
        mode=mode,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
        coordinate_transformation_mode="output_half_pixel",
    )


def _finite(boxes: mx.array) -> np.ndarray[Any, Any]:
    host: np.ndarray[Any, Any] = read(boxes)
    if not np.isfinite(host).all():
        raise Invalid("The boxes must be finite.", "invalid_value")
    return host


def _aligned(
    images: Sampler,
    which: mx.array,
    starts: mx.array,
    steps: mx.array,
    bins: tuple[int, int],
    samples: list[int],
    mode: str,
) -> mx.array:
    """Pool boxes over points of shape [row in bin, column in bin, box, bin row, bin column]."""
    if 0 in samples:
        return mx.zeros([len(which), images.channels, *bins], images.dtype)
    taps = []
    for axis, size in enumerate(images.sizes):
        start, step = (along(each[:, axis], 2, 5) for each in (starts, steps))
        within = along(mx.arange(samples[axis]) + 0.5, axis, 5) * step / samples[axis]
        points = start + along(mx.arange(bins[axis]), 3 + axis, 5) * step + within
        # A point within a pixel of the image counts as on its edge.
        is_near = mx.logical_and(points >= -1, points <= size)
        taps.append(linear_taps(mx.where(is_near, mx.clip(points, 0, size - 1), -2)))
    if mode == "avg":
        return to_channels_first(images.at(along(which, 2, 5), taps).mean((0, 1)))
    # ONNX takes the largest of the weighted corners, not of their sums.
    corners = mx.stack(images.weighted_corners(along(which, 2, 5), taps))
    return to_channels_first(corners.max((0, 1, 2)))


@op("MaxRoiPool")
def max_roi_pool(
    x: Float,
    rois: Float,
    /,
    *,
    pooled_shape: Annotated[list[Positive], Field(min_length=2, max_length=2)],
    spatial_scale: FiniteFloat = 1.0,
) -> mx.array:
    """Max-pool each of the boxes `rois` [count, 5], as sample, x1, y1, x2, y2, to one size."""
    if x.ndim != 4 or x.size == 0 or rois.ndim != 2 or rois.shape[1] != 5:
        raise Invalid("max_roi_pool takes shapes [N, C, H, W] and [R, 5].", "invalid_shape")
    reserve([len(rois), x.shape[1], *pooled_shape], 8)
    boxes = np.clip(_finite(rois), -FAR, FAR)
    if not np.all((boxes[:, 0] >= 0) & (boxes[:, 0] < len(x))):
        raise Invalid(f"A box's sample must be 0 to {len(x) - 1}.", "index_out_of_range")
    corners = np.clip(boxes[:, 1:] * np.float64(spatial_scale), -FAR, FAR).astype(np.float32)
    corners = np.trunc(corners + np.copysign(0.5, corners))
    images, parts = mx.contiguous(to_channels_last(x)), []
    for sample, (left, top, right, bottom) in zip(boxes[:, 0], corners, strict=True):
        # Only the box's own columns, and one more that rounding may reach.
        start = int(np.clip(left, 0, x.shape[3] - 1))
        stop = int(np.clip(max(left, right) + 2, start + 1, x.shape[3]))
        rows = _bin_maxima(images[int(sample), :, start:stop], top, bottom, pooled_shape[0])
        box = _bin_maxima(rows.swapaxes(0, 1), left - start, right - start, pooled_shape[1])
        parts.append(box.T)
        checkpoint(parts[-1])
    return mx.stack(parts) if parts else mx.zeros([0, x.shape[1], *pooled_shape], x.dtype)


def _bin_maxima(x: mx.array, first: float, last: float, bins: int) -> mx.array:
    """The largest entries in each of equal parts of the first axis, or zeros outside it."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    spans = np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])]) + first
    low, high = np.clip(spans, 0, len(x)).astype(np.int32)
    widest = max(int((high - low).max()), 1)
    reserve([widest, bins, *x.shape[1:]], 8)
    entries = np.minimum(low + np.arange(widest)[:, None], high - 1).clip(0)
    return mx.where(along(mx.array(high > low), 0, x.ndim), x[mx.array(entries)].max(0), 0)
