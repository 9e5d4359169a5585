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
    corners = corners.reshape(boxes.size // 4, 4).T
    _, classes, count = scores.shape
    rows = [np.zeros((0, 3), np.int64)]
    for ranked in _candidates(scores, score_threshold) if max_output_boxes_per_class > 0 else ():
        batch, label = divmod(int(ranked[0]) // count, classes)
        queue = batch * count + ranked % count
        kept = _suppress(corners, queue, max_output_boxes_per_class, iou_threshold)
        rows.append(np.stack(np.broadcast_arrays(batch, label, kept % count), axis=1))
    return mx.array(np.concatenate(rows), mx.int64)


def _candidates(scores: mx.array, threshold: float | None) -> list[Indices]:
    """For each batch and class with scores above the threshold, their flat indices, best first."""
    flat = scores.reshape(check_length(scores.size))
    passing = ~mx.isnan(flat) if threshold is None else flat > mx.array(threshold, flat.dtype)
    found = np.flatnonzero(read(passing))
    if not found.size:
        return []
    found = found[read(argsort(pick(flat, found, 0), descending=True))]
    found = found[np.argsort(found // scores.shape[2], kind="stable")]
    return np.split(found, np.flatnonzero(np.diff(found // scores.shape[2])) + 1)


def _suppress(corners: mx.array, queue: Indices, limit: int, threshold: float) -> Indices:
    """Go down the queue, and keep each box that no kept one overlaps by more than `threshold`."""
    kept = queue[:0]
    for start in range(0, len(queue), _BOXES_AT_ONCE):
        checkpoint()
        block = queue[start : start + _BOXES_AT_ONCE]
        rivals = np.concatenate([kept, block])
        reserve([len(rivals), len(block)], 32)
        clashes = read(_iou(pick(corners, rivals, 1), pick(corners, block, 1)) > threshold)
        dropped = clashes[: len(kept)].any(axis=0)
        for index, row in enumerate(clashes[len(kept) :]):
            if not dropped[index]:
                dropped[index + 1 :] |= row[index + 1 :]
        kept = np.concatenate([kept, block[~dropped]])
        if len(kept) >= limit:
            break
    return kept[:limit]


def _iou(rows: mx.array, columns: mx.array) -> mx.array:
    """Intersection over union for each pair. Both are [4, box]: the low corner, then the high."""
    a, b = rows[:, :, None], columns[:, None, :]
    sides = mx.maximum(mx.minimum(a[2:], b[2:]) - mx.maximum(a[:2], b[:2]), 0)
    shared = _area(sides)
    return shared / (_area(a[2:] - a[:2]) + _area(b[2:] - b[:2]) - shared)


def _area(sides: mx.array) -> mx.array:
    return sides[:1].squeeze(0) * sides[1:].squeeze(0)
