"""Seeded shapes, attributes, dtypes and opsets for the ops that move elements."""

import math
import os

import numpy as np
import pytest
from onnx import numpy_helper

from tests.ops.kernels.movement import (
    check_node,
    ints,
    random_axes,
    random_axis,
    random_shape,
    random_subset,
    random_tensor,
)

SEEDS = int(os.environ.get("OPMILL_TEST_SEEDS", "12"))
CASES = []


def case(function):
    CASES.append(function)
    return function


def opset_from(rng, *opsets):
    return int(rng.choice(opsets))


def any_tensor(rng, **bounds):
    return random_tensor(rng, random_shape(rng, **bounds))


@case
def shape_and_size(rng):
    x = any_tensor(rng, min_rank=0, smallest=0)
    check_node("Shape", x, start=int(rng.integers(-6, 6)), end=int(rng.integers(-6, 6)))
    check_node("Shape", x, opset=7)
    check_node("Size", x, opset=opset_from(rng, 7, 23))


@case
def reshape(rng):
    x = any_tensor(rng)
    shape = rng.permutation(x.shape)
    shape[shape == x.shape] = 0
    shape[rng.integers(x.ndim)] = -1
    check_node("Reshape", x, shape, opset=opset_from(rng, 7, 13, 23))
    empty = any_tensor(rng, smallest=0)
    check_node("Reshape", empty, rng.permutation(empty.shape), allowzero=1)


@case
def flatten(rng):
    x = any_tensor(rng, smallest=0)
    check_node("Flatten", x, axis=int(rng.integers(-x.ndim, x.ndim + 1)))


@case
def squeeze_and_unsqueeze(rng):
    x = any_tensor(rng, min_rank=0)
    axes = rng.permutation(x.ndim + 2)[:2] - (x.ndim + 2) * rng.integers(0, 2, 2)
    wide = np.expand_dims(x, axes.tolist())
    for name, tensor in (("Unsqueeze", x), ("Squeeze", wide)):
        check_node(name, tensor, axes)
        check_node(name, tensor, axes=axes.tolist(), opset=11)
    check_node("Squeeze", wide, opset=opset_from(rng, 7, 23))


@case
def transpose(rng):
    x = any_tensor(rng, smallest=0)
    check_node("Transpose", x, perm=rng.permutation(x.ndim).tolist())
    check_node("Transpose", x, opset=7)


@case
def expand_and_tile(rng):
    full = np.array(random_shape(rng))
    x = random_tensor(rng, np.where(rng.random(len(full)) < 0.5, 1, full)[rng.integers(2) :])
    shape = np.where(rng.random(len(full)) < 0.3, 1, full)[rng.integers(2) :]
    check_node("Expand", x, shape, opset=opset_from(rng, 8, 23))
    x = any_tensor(rng, smallest=0)
    check_node("Tile", x, rng.integers(0, 4, x.ndim), opset=opset_from(rng, 7, 23))


@case
def concat_and_split(rng):
    x = any_tensor(rng)
    axis = random_axis(rng, x.ndim)
    parts = np.split(x, np.sort(rng.integers(0, x.shape[axis] + 1, 2)), axis)
    check_node("Concat", *parts, fed=random_subset(rng, 3), axis=axis)
    sizes = [part.shape[axis] for part in parts]
    check_node("Split", x, ints(*sizes), axis=axis, outputs=3, opset=opset_from(rng, 13, 23))
    check_node("Split", x, split=sizes, axis=axis, outputs=3, opset=11)
    check_node("Split", x, axis=axis % x.ndim, outputs=x.shape[axis], opset=7)
    check_node("Split", np.concatenate([x, x, x], axis), axis=axis, outputs=2, num_outputs=2)


@case
def slice_(rng):
    x = random_tensor(rng, rng.integers(1, 9, rng.integers(1, 4)))
    axes = random_axes(rng, x.ndim)
    starts = rng.choice([*range(-9, 10), -(2**63), 2**63 - 1], len(axes))
    ends = rng.choice([*range(-9, 10), -(2**63), 2**40], len(axes))
    steps = rng.choice([1, 1, -1, -1, 2, -2, 3, -3, 7, 2**31 - 1, -(2**40)], len(axes))
    check_node("Slice", x, starts, ends, axes, steps, opset=opset_from(rng, 11, 23))
    check_node("Slice", x, starts, ends, opset=10)
    bounds = {"starts": starts.tolist(), "ends": ends.tolist(), "axes": (axes % x.ndim).tolist()}
    check_node("Slice", x, **bounds, opset=9)


@case
def pad(rng):
    x = random_tensor(rng, random_shape(rng, smallest=3))
    axes = random_axes(rng, x.ndim)
    pads, value = rng.integers(-1, 4, 2 * len(axes)), random_tensor(rng, (), x.dtype)
    check_node("Pad", x, pads, value, axes, fed=(0, 2)[: rng.integers(1, 3)])
    check_node("Pad", x, pads, None, axes, mode="edge")
    pads = rng.integers(0, 3, 2 * x.ndim)
    check_node("Pad", x, pads, mode=str(rng.choice(["reflect", "wrap"])))
    old = {"pads": pads.tolist(), "mode": str(rng.choice(["constant", "reflect", "edge"]))}
    check_node("Pad", x.astype(np.float32), **old, value=0.1, opset=10)


@case
def center_crop_pad(rng):
    x = any_tensor(rng)
    axes = random_axes(rng, x.ndim)
    check_node("CenterCropPad", x, rng.integers(1, 8, len(axes)), axes=axes.tolist(), opset=18)


@case
def depth_and_space(rng):
    size = int(rng.integers(1, 4))
    x = random_tensor(rng, rng.integers(1, 3, 4) * [1, size**2, size, size], np.float32)
    check_node("DepthToSpace", x, blocksize=size, mode=str(rng.choice(["DCR", "CRD"])))
    check_node("DepthToSpace", x, blocksize=size, opset=7)
    check_node("SpaceToDepth", x, blocksize=size, opset=opset_from(rng, 7, 23))


@case
def trilu(rng):
    x, k = any_tensor(rng, min_rank=2, smallest=0), rng.integers(-5, 6)
    check_node("Trilu", x, k, fed=random_subset(rng, 2), upper=int(rng.integers(2)))


@case
def reverse_sequence(rng):
    x, batch = any_tensor(rng, min_rank=2), int(rng.integers(2))
    lengths = rng.integers(1, x.shape[1 - batch] + 1, x.shape[batch])
    axes = {"batch_axis": batch, "time_axis": 1 - batch}
    check_node("ReverseSequence", x, lengths, fed=random_subset(rng, 2), **axes)


@case
def creation(rng):
    value = numpy_helper.from_array(random_tensor(rng, [1]))
    check_node("ConstantOfShape", ints(*random_shape(rng, smallest=0)), value=value, opset=9)
    x = any_tensor(rng, min_rank=2, max_rank=2)
    check_node("EyeLike", x, k=int(rng.integers(-5, 6)), opset=opset_from(rng, 9, 23))
    bounds = rng.choice([-7, -2, -1, 1, 3, 20], 3).astype(x.dtype)
    check_node("Range", *bounds, fed=random_subset(rng, 3))


@case
def one_hot(rng):
    indices = random_tensor(rng, random_shape(rng), rng.choice([np.int64, np.float32]))
    depth, values = indices.dtype.type(rng.integers(1, 8)), random_tensor(rng, [2], np.float32)
    axis = random_axis(rng, indices.ndim + 1)
    check_node("OneHot", indices, depth, values, fed=(0, 2)[: rng.integers(1, 3)], axis=axis)


@case
def gather(rng):
    x = any_tensor(rng)
    axis = random_axis(rng, x.ndim)
    length = x.shape[axis]
    scattered = np.asarray(rng.integers(-length, length, random_shape(rng, 0, 2, smallest=0)))
    spaced = np.arange(length)[:: rng.choice([1, 2, -1])]
    for indices in (scattered, spaced, np.full((2, 3), -1)):
        indices = indices.astype(rng.choice([np.int32, np.int64]))
        check_node("Gather", x, indices, fed=random_subset(rng, 2), axis=axis)


def element_indices(rng, shape, axis):
    """Distinct along the axis, and some of them negative."""
    order = rng.random(shape).argsort(axis) - shape[axis] * rng.integers(0, 2, shape)
    return order[tuple(slice(rng.choice([size, rng.integers(1, size + 1)])) for size in shape)]


@case
def gather_and_scatter_elements(rng):
    x = any_tensor(rng)
    axis = random_axis(rng, x.ndim)
    indices = element_indices(rng, x.shape, axis)
    check_node("GatherElements", x, indices, fed=random_subset(rng, 2), axis=axis)
    updates, fed = random_tensor(rng, indices.shape, x.dtype), random_subset(rng, 3)
    check_node("ScatterElements", x, indices, updates, fed=fed, axis=axis)
    check_node("Scatter", x, indices, updates, fed=fed, axis=axis, opset=9)
    reduction = str(rng.choice(["add", "mul", "max", "min"]))
    check_node("ScatterElements", x, indices // 2, updates, fed=fed, axis=axis, reduction=reduction)


def random_coordinates(rng, shape, leading):
    return np.stack([rng.integers(-size, size, leading) for size in shape], -1)


@case
def gather_nd(rng):
    x = any_tensor(rng)
    shared = int(rng.integers(x.ndim))
    indexed = x.shape[shared : rng.integers(shared, x.ndim) + 1]
    leading = [*x.shape[:shared], *random_shape(rng, 0, 2)]
    indices, others = (random_coordinates(rng, indexed, leading) for _ in range(2))
    fed = random_subset(rng, 2)
    check_node("GatherND", x, indices, fed=fed, other=[-x, others], batch_dims=shared)


@case
def scatter_nd(rng):
    x = any_tensor(rng)
    indexed = x.shape[: rng.integers(x.ndim) + 1]
    reduction = str(rng.choice(["none", "add", "mul", "max", "min"]))
    if reduction == "none":
        indices = np.stack(np.unravel_index(rng.permutation(math.prod(indexed))[:3], indexed), -1)
    else:
        indices = random_coordinates(rng, indexed, rng.integers(1, 3, rng.integers(3)))
    updates = random_tensor(rng, indices.shape[:-1] + x.shape[len(indexed) :], x.dtype)
    other, fed = [-x, -1 - indices, updates + 1], random_subset(rng, 3)
    check_node("ScatterND", x, indices, updates, fed=fed, other=other, reduction=reduction)


@case
def tensor_scatter(rng):
    cache = random_tensor(rng, random_shape(rng, min_rank=2), np.float32)
    axis, mode = int(rng.integers(1, cache.ndim)), str(rng.choice(["linear", "circular"]))
    steps = int(rng.integers(1, cache.shape[axis] + 1))
    update = np.take(cache, range(steps), axis) + 100
    starts = rng.integers(0, 9 if mode == "circular" else cache.shape[axis] - steps + 1, len(cache))
    attrs = {"axis": axis, "mode": mode, "opset": 24}
    check_node("TensorScatter", cache, update, starts, fed=random_subset(rng, 3), **attrs)
    check_node("TensorScatter", cache, update, **attrs)


@case
def top_k(rng):
    x = random_tensor(rng, rng.permutation([3, int(rng.integers(1, 60)), 2]))
    axis = random_axis(rng, 3)
    k = int(rng.integers(0, x.shape[axis] // rng.choice([1, 5]) + 1))
    check_node("TopK", x, ints(k), axis=axis, largest=int(rng.integers(2)), outputs=2)
    check_node("TopK", x.astype(np.float32), k=max(k, 1), axis=axis, outputs=2, opset=9)


@case
def unique(rng):
    x = (any_tensor(rng) > 5).astype(np.float32)
    check_node("Unique", x, axis=random_axis(rng, x.ndim), sorted=int(rng.integers(2)), outputs=4)
    x = random_tensor(rng, random_shape(rng), np.int64)
    check_node("Unique", x, sorted=int(rng.integers(2)), outputs=4)


@case
def nonzero_and_compress(rng):
    x = any_tensor(rng)
    check_node("NonZero", (x // 5).astype(rng.choice([np.float32, np.int64, bool])))
    axis = random_axis(rng, x.ndim)
    condition = rng.random(rng.integers(1, x.shape[axis] + 1)) < 0.6
    check_node("Compress", x, condition, fed=random_subset(rng, 2), axis=axis)
    check_node("Compress", x, condition, opset=9)


@case
def non_max_suppression(rng):
    batch, classes, count = rng.integers(1, 3), rng.integers(1, 3), rng.integers(1, 300)
    boxes = rng.random((batch, count, 4), np.float32)
    scores = rng.integers(0, 50, (batch, classes, count)).astype(np.float32)
    limits = ints(rng.choice([0, 3, 1000])), rng.random(1, np.float32), np.float32([10])
    given = limits[: rng.integers(1, 4)]
    check_node("NonMaxSuppression", boxes, scores, *given, center_point_box=int(rng.integers(2)))


@case
def split_to_sequence(rng):
    x = random_tensor(rng, random_shape(rng), rng.choice([np.float32, np.int64]))
    axis = random_axis(rng, x.ndim)
    check_node("SplitToSequence", x, axis=axis, keepdims=int(rng.integers(2)))
    check_node("SplitToSequence", x, rng.integers(1, 4), axis=axis)
    check_node("SplitToSequence", x, ints(x.shape[axis] - 1, 1), axis=axis)


@pytest.mark.parametrize("check", CASES, ids=lambda check: check.__name__)
def test_agrees_with_onnxruntime(check):
    for seed in range(SEEDS):
        try:
            check(np.random.default_rng(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
