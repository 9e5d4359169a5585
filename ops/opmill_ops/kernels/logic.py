"""Comparisons, logic and bits."""

from typing import Annotated, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.dtypes import FLOATS, NARROW_FLOATS
from opmill_ops.kernels.arithmetic import is_signed
from opmill_ops.kernels.branches import select
from opmill_ops.op import op
from opmill_ops.params import Bool, Integer, Takes, Tensor
from opmill_ops.trace import current

AnyFloat: TypeAlias = Annotated[mx.array, Takes(FLOATS + NARROW_FLOATS)]


@op("Equal", since=7, aliases=("eq",))
def equal(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a == b."""
    return mx.equal(a, b)


@op(aliases=("ne",))
def not_equal(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a != b."""
    # MLX's own misplaces a batch's axis when only `b` has it.
    return ~equal(a, b)


@op("Greater", since=7, aliases=("gt",))
def greater(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a > b."""
    return a > b


@op("GreaterOrEqual", aliases=("ge", "greater_or_equal"))
def greater_equal(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a >= b."""
    return a >= b


@op("Less", since=7, aliases=("lt",))
def less(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a < b."""
    return a < b


@op("LessOrEqual", aliases=("le", "less_or_equal"))
def less_equal(a: Tensor, b: Tensor, /) -> mx.array:
    """Whether a <= b."""
    return a <= b


@op("IsNaN", aliases=("is_nan",))
def isnan(x: AnyFloat, /) -> mx.array:
    """Whether a value is NaN."""
    return mx.isnan(x)


@op("IsInf", aliases=("is_inf",))
def isinf(
    x: AnyFloat, /, *, detect_negative: bool = True, detect_positive: bool = True
) -> mx.array:
    """Whether a value is infinite."""
    negative = mx.logical_and(mx.isneginf(x), mx.array(detect_negative))
    return mx.logical_or(negative, mx.logical_and(mx.isposinf(x), mx.array(detect_positive)))


@op("Where")
def where(condition: Bool, a: Tensor, b: Tensor, /) -> mx.array:
    """Take `a` where the condition holds, and `b` elsewhere."""
    return select(condition, a, b)


@op("And", since=7, aliases=("and",))
def logical_and(a: Bool, b: Bool, /) -> mx.array:
    """Whether both are true."""
    return mx.logical_and(a, b)


@op("Or", since=7, aliases=("or",))
def logical_or(a: Bool, b: Bool, /) -> mx.array:
    """Whether either is true."""
    return mx.logical_or(a, b)


@op("Xor", since=7, aliases=("xor",))
def logical_xor(a: Bool, b: Bool, /) -> mx.array:
    """Whether exactly one is true."""
    return not_equal(a, b)


@op("Not", aliases=("not",))
def logical_not(x: Bool, /) -> mx.array:
    """Swap true and false."""
    return mx.logical_not(x)


@op("BitwiseAnd")
def bitwise_and(a: Integer, b: Integer, /) -> mx.array:
    """The bits that are set in both."""
    return mx.bitwise_and(*_alike(a, b))


@op("BitwiseOr")
def bitwise_or(a: Integer, b: Integer, /) -> mx.array:
    """The bits that are set in either."""
    return mx.bitwise_or(*_alike(a, b))


@op("BitwiseXor")
def bitwise_xor(a: Integer, b: Integer, /) -> mx.array:
    """The bits that are set in exactly one."""
    return mx.bitwise_xor(*_alike(a, b))


@op("BitwiseNot")
def bitwise_not(x: Integer, /) -> mx.array:
    """Flip every bit."""
    return mx.bitwise_invert(x)


@op("BitShift")
def bit_shift(x: Integer, count: Integer, /, *, direction: Literal["LEFT", "RIGHT"]) -> mx.array:
    """Shift bits. A count that is negative, or the type's width or more, shifts them all out."""
    last = 8 * x.itemsize - 1
    # In C such a count is undefined.
    within = mx.logical_and(count >= 0, count <= last)
    x, count = _alike(x, mx.where(within, count, last))
    if direction == "LEFT":
        return mx.where(within, x << count, 0)
    return x >> count if is_signed(x) else mx.where(within, x >> count, 0)


def _alike(a: mx.array, b: mx.array) -> tuple[mx.array, mx.array]:
    """Make each operand depend on both, so that in a batch both have the batch's axis.

    MLX's bitwise ops don't broadcast that axis, and would read past the end of a shared operand.
    """
    if current().run.batch_size == 1:
        return a, b
    zero = a * 0 * b
    return a + zero, b + zero
