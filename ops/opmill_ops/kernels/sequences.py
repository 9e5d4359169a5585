"""Sequences of tensors, and optional values."""

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import resolve_axis
from opmill_ops.kernels.slicing import concat, parts, stack
from opmill_ops.op import op
from opmill_ops.params import Anything, ArrayAttr, DTypeAttr, Tensor
from opmill_ops.trace import current
from opmill_ops.values import Value, arrays_in, dtype_of, type_name, typed


@op("SequenceEmpty")
def sequence_empty(*, dtype: DTypeAttr | None = None) -> list[Value]:
    """A sequence with no tensors."""
    return []


@op("SequenceConstruct")
def sequence_construct(*xs: Tensor) -> list[mx.array]:
    """A sequence of these tensors."""
    return list(xs)


@op("SequenceLength", shape_only=True)
def sequence_length(sequence: Anything, /) -> mx.array:
    """The number of tensors in a sequence, as int64."""
    return mx.array(len(items_of(sequence)), mx.int64)


@op("SequenceAt")
def sequence_at(sequence: Anything, /, *, position: int) -> Value:
    """The tensor at a position. A negative one counts from the end."""
    items = items_of(sequence)
    return items[_resolve(position, len(items), len(items) - 1)]


@op("SequenceInsert")
def sequence_insert(
    sequence: Anything, x: Tensor, /, *, position: int | None = None
) -> list[Value]:
    """The sequence with a tensor put before a position, or at its end."""
    items = items_of(sequence)
    check_same_dtype(items, x)
    index = len(items) if position is None else _resolve(position, len(items), len(items))
    return [*items[:index], x, *items[index:]]


@op("SequenceErase")
def sequence_erase(sequence: Anything, /, *, position: int = -1) -> list[Value]:
    """The sequence without the tensor at a position, by default the last."""
    items = items_of(sequence)
    index = _resolve(position, len(items), len(items) - 1)
    return items[:index] + items[index + 1 :]


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, /, *, split: ArrayAttr | None = None, axis: int = 0, keepdims: bool = False
) -> list[mx.array]:
    """Cut an axis into a sequence: `split` is the size of every part, or a list of sizes.

    Without it each entry is a part, which has the axis only with `keepdims`.
    """
    axis = resolve_axis(axis, x.ndim)
    sizes = np.ones((), np.int64) if split is None else split
    if sizes.ndim > 1 or not np.isfinite(sizes).all() or (sizes % 1).any():
        raise Invalid("`split` must be a whole number, or a list of them.", "invalid_attribute")
    if sizes.ndim:
        lengths = [int(size) for size in sizes]
    elif (size := int(sizes)) < 1:
        raise Invalid("`split` must be 1 or more.", "invalid_attribute")
    else:
        whole, rest = divmod(x.shape[axis], size)
        lengths = [size] * _check_count(whole) + [rest] * (rest > 0)
    items = parts(x, lengths, axis, _check_count(len(lengths)))
    return items if keepdims or split is not None else [item.squeeze(axis) for item in items]


@op("ConcatFromSequence")
def concat_from_sequence(sequence: Anything, /, *, axis: int = 0, new_axis: bool = False) -> Value:
    """Join a sequence's tensors along an axis that they have, or along a new one."""
    items = items_of(sequence)
    joined = (stack if new_axis else concat)(*arrays_in(items), axis=axis)
    return typed(joined, dtype_of(items[0]))  # type: ignore[arg-type]


@op("Optional", pipeline=False, forwards=True)
def optional(x: Anything = None, /, *, type: DTypeAttr | None = None) -> Value:
    """An optional that holds the input, if there is one."""
    return x


@op("OptionalHasElement", pipeline=False, shape_only=True)
def optional_has_element(x: Anything = None, /) -> mx.array:
    """Whether an optional holds a value."""
    return mx.array(x is not None)


@op("OptionalGetElement", pipeline=False, forwards=True)
def optional_get_element(x: Anything, /) -> Value:
    """The value that an optional holds."""
    if x is None:
        raise Invalid("The optional is empty: give it a value.", "invalid_value")
    return x


def items_of(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise Invalid(f"The op takes a sequence, not {type_name(sequence)}.", "wrong_dtype")
    return sequence


def check_same_dtype(items: list[Value], item: Value) -> None:
    """Refuse an item that can't join a sequence."""
    if items and type_name(items[0]) != type_name(item):
        detail = f"A sequence of {type_name(items[0])} can't hold {type_name(item)}. Cast it first."
        raise Invalid(detail, "wrong_dtype")


def _resolve(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        detail = f"Position {position} is out of range: the sequence has {length} tensors."
        raise Invalid(detail, "index_out_of_range")
    return position + length if position < 0 else position


def _check_count(count: int) -> int:
    """Each tensor of a sequence costs as much bookkeeping as a node does."""
    current().run.limits.check("max_nodes", count, "The sequence would have {} tensors")
    return count
