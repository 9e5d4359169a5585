"""Ops whose results' shapes depend on the data. MLX compares, and the host chooses the indices."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import check_length, pick, resolve_axis
from opmill_ops.kernels.sorting import argsort
from opmill_ops.op import op
from opmill_ops.params import Bool, Float, Movable, Tensor
from opmill_ops.trace import checkpoint, needs_data, read, reserve

Indices = np.ndarray[Any, Any]

# How many boxes are compared with each other, and with those kept, in one evaluation.
_BOXES_AT_ONCE = 128


@op("NonZero", differentiable=False)
def nonzero(x: Tensor, /) -> mx.array:
    """The int64 coordinates of the elements that are not 0, with a row for each axis."""
    mask = read(x.astype(mx.bool_))
    reserve([3, x.ndim, int(np.count_nonzero(mask))], 8)
    return mx.array(np.ascontiguousarray(np.argwhere(mask).T), mx.int64)


@op("Compress")
def compress(x: Movable, condition: Bool, /, *, axis: int | None = None) -> mx.array:
    """Keep the entries of an axis, or of the flattened input, for which `condition` is true."""
    x, axis = _along(x, axis)
    if condition.ndim != 1:
        raise Invalid("`condition` must have one axis.", "invalid_shape")
    mask = read(condition)
    if mask[x.shape[axis] :].any():
        detail = f"`condition` is true past the axis' {x.shape[axis]} entries."
        raise Invalid(detail, "index_out_of_range")
    reserve([int(np.count_nonzero(mask))], 24)
    return pick(x, np.flatnonzero(mask), axis)


@op("Unique", differentiable=False)
def unique(
    x: Tensor, /, *, axis: int | None = None, sorted: bool = True
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """The distinct elements, or the distinct entries of an axis: ascending, or as they first come.

    Further results are the first index of each, each input's index among them, and their counts.
    """
    needs_data()
    reserve(x.shape, 48)
    x, axis = _along(x, axis)
    length = x.shape[axis]
    if x.size:
        inverse = read(_row_ranks(mx.moveaxis(x, axis, 0).reshape(length, -1)))
    else:
        inverse = np.zeros(length, np.int64)
    counts = np.bincount(inverse)
    firsts = np.full(counts.size, length)
    np.minimum.at(firsts, inverse, np.arange(length))
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    first, which, count = (mx.array(table, mx.int64) for table in (firsts, inverse, counts))
    return pick(x, firsts, axis), first, which, count


def _along(x: mx.array, axis: int | None) -> tuple[mx.array, int]:
    return (x.reshape(check_length(x.size)), 0) if axis is None else (x, resolve_axis(axis, x.ndim))


def _row_ranks(rows: mx.array) -> mx.array:
    """Each row's place among the distinct ones. Columns merge in pairs until one is left."""
    ranks = _ranks(rows)
    while ranks.shape[1] > 1:
        even = mx.pad(ranks, [(0, 0), (0, ranks.shape[1] % 2)]).astype(mx.int64)
        ranks = _ranks(even[:, ::2] * ranks.size + even[:, 1::2])
    return ranks.squeeze(1)


def _ranks(x: mx.array) -> mx.array:
    """Each element's place among the distinct ones. All NaNs are one, and the last."""
    flat = x.reshape(check_length(x.size))
    order = argsort(flat)
    ascending = flat[order]
    rises = (ascending[1:] != ascending[:-1]) & ~mx.isnan(ascending[:-1])
    places = mx.cumsum(mx.pad(rises.astype(mx.int32), (1, 0)))
    return mx.put_along_axis(places, order, places, 0).reshape(x.shape)


@op("NonMaxSuppression", aliases=("nms",), differentiable=False)
def non_max_suppression(
    boxes: Float,
    scores: Float,
    /,
    *,
    max_output_boxes_per_class: int = 0,
    iou_threshold: Annotated[float, Field(ge=0, le=1)] = 0,
    score_threshold: float | None = None,
    center_point_box: bool = False,
) -> mx.array:
    """Choose the best boxes that don't overlap much, as int64 rows of batch, class and box.

    `boxes` is [batch, box, 4]: opposite corners, or centre and size. `scores` is
    [batch, class, box].
    """
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        detail = "`boxes` must be [batch, box, 4], and `scores` [batch, class, box]."
        raise Invalid(detail, "invalid_shape")
    needs_data()
    reserve(scores.shape, 40)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = mx.concatenate([mx.minimum(first, second), mx.maximum(first, second)], -1)
    limit = min(max_output_boxes_per_class, scores.shape[2])
    queue = _candidates(scores, score_threshold) if limit > 0 else np.zeros(0, np.int64)
    kept = _suppress(corners, scores.shape, queue, limit, iou_threshold)
    return mx.array(np.stack(np.unravel_index(kept, scores.shape), axis=1), mx.int64)


def _candidates(scores: mx.array, threshold: float | None) -> Indices:
    """The flat indices of the scores above the threshold: by batch and class, then best first."""
    flat = scores.reshape(check_length(scores.size))
    passing = ~mx.isnan(flat) if threshold is None else flat > mx.array(threshold, flat.dtype)
    found = np.flatnonzero(read(passing))
    found = found[read(argsort(pick(flat, found, 0), descending=True))]
    queue: Indices = found[np.argsort(found // scores.shape[2], kind="stable")]
    return queue


def _suppress(
    corners: mx.array, shape: tuple[int, ...], queue: Indices, limit: int, threshold: float
) -> Indices:
    """Go down the queue, and keep each box that no kept one of its batch and class overlaps."""
    batches, classes, count = shape
    corners = corners.reshape(batches * count, 4).T
    groups = queue // count
    boxes = groups // classes * count + queue % count
    dropped = np.zeros(len(queue), bool)
    # Places in the queue: the next to look at, and those kept in the group that it may continue.
    start, kept = 0, queue[:0]
    while start < len(queue):
        checkpoint()
        block = np.arange(start, min(start + _BOXES_AT_ONCE, len(queue)))
        rivals = np.concatenate([kept, block])
        reserve([len(rivals), len(block)], 32)
        overlaps = _iou(pick(corners, boxes[rivals], 1), pick(corners, boxes[block], 1))
        behind = (rivals[:, None] < block) & (groups[rivals, None] == groups[block])
        clashes = read(overlaps > threshold) & behind
        for row in np.flatnonzero(clashes.any(axis=1)):
            if not dropped[rivals[row]]:
                dropped[start : start + len(block)] |= clashes[row]
        group, start = groups[block[-1]], start + len(block)
        kept = rivals[~dropped[rivals] & (groups[rivals] == group)]
        if len(kept) >= limit:
            start = int(np.searchsorted(groups, group, side="right"))
    # What was skipped lies past its group's limit.
    groups = groups[~dropped]
    survivors: Indices = queue[~dropped]
    return survivors[np.arange(len(groups)) - np.searchsorted(groups, groups) < limit]


def _iou(rows: mx.array, columns: mx.array) -> mx.array:
    """Intersection over union for each pair. Both are [4, box]: the low corner, then the high."""
    a, b = rows[:, :, None], columns[:, None, :]
    sides = mx.maximum(mx.minimum(a[2:], b[2:]) - mx.maximum(a[:2], b[:2]), 0)
    shared = _area(sides)
    return shared / (_area(a[2:] - a[:2]) + _area(b[2:] - b[:2]) - shared)


def _area(sides: mx.array) -> mx.array:
    return sides[:1].squeeze(0) * sides[1:].squeeze(0)
