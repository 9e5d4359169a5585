"""Arithmetic on tensors that broadcast against each other.

One operation on halves is already rounded once, so most of these leave halves as they are.
"""

import math
from collections.abc import Sequence
from functools import reduce

from opmill_ops.backend import mx
from opmill_ops.dtypes import INTEGERS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.branches import larger, select, smaller
from opmill_ops.op import op
from opmill_ops.params import Float, Number, Own
from opmill_ops.trace import is_known, read, require


def is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def is_signed(x: mx.array) -> bool:
    return not mx.issubdtype(x.dtype, mx.unsignedinteger)


@op("Add", since=7, widen=False)
def add(a: Number, b: Number, /) -> mx.array:
    """Add two tensors."""
    return a + b


@op("Sub", since=7, widen=False, aliases=("subtract",))
def sub(a: Number, b: Number, /) -> mx.array:
    """Subtract the second tensor from the first."""
    return a - b


@op("Mul", since=7, widen=False, aliases=("multiply",))
def mul(a: Number, b: Number, /) -> mx.array:
    """Multiply two tensors, element by element."""
    return a * b


@op("Div", since=7, widen=False, aliases=("divide",))
def div(a: Number, b: Number, /) -> mx.array:
    """Divide the first tensor by the second. Integers round towards zero."""
    if is_float(a):
        return a / b
    divisor = _safe_divisor(b)
    if not is_signed(a):
        return a // divisor
    return mx.where(b == -1, -a, (a - _truncated_remainder(a, divisor)) // divisor)


@op("Mod", aliases=("remainder",))
def mod(a: Number, b: Number, /, *, fmod: bool = False) -> mx.array:
    """The remainder of a division, with the divisor's sign; with `fmod`, the dividend's."""
    if not is_float(a):
        divisor = _safe_divisor(b)
        return _truncated_remainder(a, divisor) if fmod and is_signed(a) else a % divisor
    if fmod:
        return mx.where(a == 0, a, mx.sign(a)) * (mx.abs(a) % mx.abs(b))
    remainder = a % b
    # A zero takes the divisor's sign too.
    return mx.where(remainder == 0, mx.sign(b) * 0, remainder)


def _safe_divisor(b: mx.array) -> mx.array:
    """With 1 for 0, and for -1: dividing the lowest integer by that traps too."""
    require(b != 0, "An integer is divided by zero: change the divisor.", "division_by_zero")
    return mx.where(mx.logical_or(b == 0, b == -1) if is_signed(b) else b == 0, 1, b)


def _truncated_remainder(a: mx.array, b: mx.array) -> mx.array:
    floored = a % b
    return mx.where(mx.logical_and(floored != 0, (a < 0) == (b > 0)), floored - b, floored)


@op("Pow", since=7, aliases=("power",), cpu_for=INTEGERS)
def pow_(x: Number, exponent: Own[Number], /) -> mx.array:
    """Raise to a power, which may have another dtype. Integers round towards zero."""
    if not is_float(x):
        if is_float(exponent):
            return mx.power(x.astype(mx.float64), exponent).astype(x.dtype)
        return _integer_power(x, exponent)
    # Models square and cube this way, at twenty times the cost of multiplying.
    is_scalar = exponent.size == 1 and exponent.ndim <= x.ndim and is_known(exponent)
    if is_scalar and (count := read(exponent).item()) in (2, 3):
        return mx.square(x) if count == 2 else mx.square(x) * x
    result = mx.power(x, exponent).astype(x.dtype)
    if is_float(exponent):
        return result
    # A large odd exponent is even as a float.
    made_even = mx.logical_and(exponent % 2 == 1, exponent.astype(x.dtype) % 2 == 0)
    return mx.where(mx.logical_and(made_even, x < 0), -result, result)


def _integer_power(x: mx.array, exponent: mx.array) -> mx.array:
    # Unsigned arithmetic wraps, and leaves the right low bits for every type.
    power = mx.power(x.astype(mx.uint64), exponent.astype(mx.uint64)).astype(x.dtype)
    if not is_signed(exponent):
        return power
    negative = exponent < 0
    require(mx.logical_or(~negative, x != 0), "0 has no negative power.", "division_by_zero")
    return mx.where(mx.logical_and(negative, mx.abs(x) != 1), 0, power)


@op("Clip", widen=False, aliases=("clamp",), since=11)
def clip(x: Number, min: Number | None = None, max: Number | None = None, /) -> mx.array:
    """Keep values from `min` to `max`. Each is optional, and an attribute or an input."""
    x = x if min is None else larger(x, min)
    return x if max is None else smaller(x, max)


@op("Clip", until=10, pipeline=False)
def clip_v6(x: Float, min: Float | None = None, max: Float | None = None, /) -> mx.array:
    """Its bounds are float32, whatever the input is."""
    return clip(x, min, max)


@op("Max", widen=False)
def maximum(*tensors: Number) -> mx.array:
    """The largest of several tensors, element by element."""
    return reduce(larger, _some(tensors))


@op("Min", widen=False)
def minimum(*tensors: Number) -> mx.array:
    """The smallest of several tensors, element by element."""
    return reduce(smaller, _some(tensors))


@op("Sum")
def add_n(*tensors: Number) -> mx.array:
    """Add several tensors."""
    return reduce(mx.add, _some(tensors))


@op("Mean")
def mean_n(*tensors: Float) -> mx.array:
    """The mean of several tensors, element by element."""
    sums = add_n(*tensors)
    # Dividing first rounds more often, but can't overflow.
    shares = add_n(*(tensor / len(tensors) for tensor in tensors))
    return select(mx.abs(sums) < math.inf, sums / len(tensors), shares)


def _some(tensors: Sequence[mx.array]) -> Sequence[mx.array]:
    if not tensors:
        raise Invalid("Give at least one input.", "wrong_inputs")
    return tensors
