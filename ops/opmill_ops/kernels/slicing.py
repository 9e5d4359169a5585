"""Cut tensors into parts, and join parts."""

import itertools
from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import check_length, cut, resolve_axes, resolve_axis
from opmill_ops.op import op
from opmill_ops.params import Movable, Positive, Size


@op("Slice")
def slice_(
    x: Movable,
    /,
    *,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> mx.array:
    """Take `start:end:step` along each of `axes`, by default the first ones.

    Negative bounds count from the end, and bounds past either end are clamped.
    """
    return cut(x, slice_spans(x.shape, starts, ends, axes, steps))


def slice_spans(
    shape: Sequence[int],
    starts: list[int],
    ends: list[int],
    axes: list[int] | None,
    steps: list[int] | None,
) -> dict[int, range]:
    """The positions that a slice takes along each axis that it names."""
    resolved = resolve_axes(axes or range(len(starts)), len(shape))
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(resolved) == len(steps):
        detail = "`starts`, `ends`, `axes` and `steps` must be equally long."
        raise Invalid(detail, "invalid_attribute")
    if 0 in steps:
        raise Invalid("A slice's step can't be 0.", "invalid_attribute")
    # Unlike Python, ONNX clamps a start before the front to the first entry, backwards too.
    return {
        axis: range(shape[axis])[max(start, -shape[axis]) : end : step]
        for axis, start, end, step in zip(resolved, starts, ends, steps, strict=True)
    }


@op()
def flip(x: Movable, /, *, axes: list[int] | None = None) -> mx.array:
    """Reverse the order of the entries along these axes, or along all."""
    return cut(x, {axis: range(x.shape[axis])[::-1] for axis in resolve_axes(axes, x.ndim)})


@op("Concat", aliases=("concatenate", "cat"), since=4)
def concat(*xs: Movable, axis: int = 0) -> mx.array:
    """Join tensors along an axis that they have."""
    if not xs:
        raise Invalid("There must be at least one tensor to join.", "wrong_inputs")
    axis = resolve_axis(axis, xs[0].ndim)
    check_length(sum([x.shape[axis] for x in xs]))
    return mx.concatenate(list(xs), axis)


@op()
def stack(*xs: Movable, axis: int = 0) -> mx.array:
    """Join tensors of one shape along a new axis."""
    if len({x.shape for x in xs}) != 1:
        raise Invalid("There must be tensors to stack, and all of one shape.", "invalid_shape")
    return mx.stack(list(xs), resolve_axis(axis, xs[0].ndim + 1))


@op("Split", since=2)
def split(
    x: Movable,
    /,
    *,
    axis: int = 0,
    split: list[Size] | None = None,
    num_outputs: Positive | None = None,
    output_count: int,
) -> tuple[mx.array, ...]:
    """Cut an axis into parts of the sizes in `split`, or into `num_outputs` equal ones.

    Name the parts in the step's `outputs`; by default there is an equal one for each name. Where
    equal parts don't fit, the last is smaller.
    """
    axis = resolve_axis(axis, x.ndim)
    if split:
        return tuple(parts(x, split, axis, output_count))
    length, count = x.shape[axis], num_outputs or output_count
    size = -(-length // count)
    spans = (range(length)[i * size : (i + 1) * size] for i in range(min(count, output_count)))
    return tuple(cut(x, {axis: span}) for span in spans)


def parts(x: mx.array, sizes: Sequence[int], axis: int, count: int) -> list[mx.array]:
    """The first `count` of the parts with these sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        detail = f"The sizes in `split` must be 0 or more, and add up to {x.shape[axis]}."
        raise Invalid(detail, "invalid_attribute")
    bounds = itertools.pairwise(itertools.accumulate(sizes[:count], initial=0))
    return [cut(x, {axis: range(start, stop)}) for start, stop in bounds]


@op("Tile", since=6)
def tile(x: Movable, /, *, repeats: list[Size]) -> mx.array:
    """Repeat the whole tensor along each axis."""
    if len(repeats) != x.ndim:
        raise Invalid(f"`repeats` needs a count for each of the {x.ndim} axes.", "invalid_shape")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape([size for old in x.shape for size in (1, old)])
    repeated = mx.broadcast_to(spaced, list(itertools.chain(*pairs)))
    return repeated.reshape([check_length(count * old) for count, old in pairs])
