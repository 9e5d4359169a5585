"""Functions of one tensor, element by element."""

from opmill_ops.backend import mx
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.numerics import precisely
from opmill_ops.op import op
from opmill_ops.params import Float, Number


@op("Neg", widen=False, aliases=("negative",))
def neg(x: Number, /) -> mx.array:
    """Change the sign."""
    return -x


@op("Abs", widen=False, aliases=("absolute",))
def abs_(x: Number, /) -> mx.array:
    """The absolute value."""
    return mx.abs(x)


@op("Sign", widen=False)
def sign(x: Number, /) -> mx.array:
    """-1, 0 or 1. NaN stays NaN."""
    return mx.where(mx.isnan(x), x, mx.sign(x)) if is_float(x) else mx.sign(x)


@op("Ceil", widen=False)
def ceil(x: Number, /) -> mx.array:
    """Round up."""
    return mx.ceil(x) if is_float(x) else x


@op("Floor", widen=False)
def floor(x: Number, /) -> mx.array:
    """Round down."""
    return mx.floor(x) if is_float(x) else x


@op("Round")
def round_(x: Number, /) -> mx.array:
    """Round to the nearest integer, and halves to the even one."""
    return mx.round(x) if is_float(x) else x


@op("Reciprocal", widen=False)
def reciprocal(x: Float, /) -> mx.array:
    """1 / x."""
    return 1 / x


@op(widen=False)
def square(x: Number, /) -> mx.array:
    """x times x."""
    return mx.square(x)


@op("Sqrt")
def sqrt(x: Float, /) -> mx.array:
    """The square root."""
    return mx.sqrt(x)


@op()
def rsqrt(x: Float, /) -> mx.array:
    """1 / sqrt(x)."""
    return mx.rsqrt(x)


@op("Exp")
def exp(x: Float, /) -> mx.array:
    """e to the power of x."""
    return precisely(mx.exp, x)


@op("Expm1")
def expm1(x: Float, /) -> mx.array:
    """exp(x) - 1, accurate near 0."""
    return mx.expm1(x)


@op("Log")
def log(x: Float, /) -> mx.array:
    """The natural logarithm."""
    return mx.log(x)


@op("Log1p")
def log1p(x: Float, /) -> mx.array:
    """log(1 + x), accurate near 0."""
    return mx.log1p(x)


@op("Erf")
def erf(x: Float, /) -> mx.array:
    """The error function."""
    return precisely(mx.erf, x)


@op("Sin")
def sin(x: Float, /) -> mx.array:
    """The sine of an angle in radians."""
    return mx.sin(x)


@op("Cos")
def cos(x: Float, /) -> mx.array:
    """The cosine of an angle in radians."""
    return mx.cos(x)


@op("Tan")
def tan(x: Float, /) -> mx.array:
    """The tangent of an angle in radians."""
    return mx.tan(x)


@op("Asin", aliases=("arcsin",))
def asin(x: Float, /) -> mx.array:
    """The inverse sine, in radians."""
    return mx.arcsin(x)


@op("Acos", aliases=("arccos",))
def acos(x: Float, /) -> mx.array:
    """The inverse cosine, in radians."""
    return mx.arccos(x)


@op("Atan", aliases=("arctan",))
def atan(x: Float, /) -> mx.array:
    """The inverse tangent, in radians."""
    return mx.arctan(x)


@op("Sinh")
def sinh(x: Float, /) -> mx.array:
    """The hyperbolic sine."""
    return mx.sinh(x)


@op("Cosh")
def cosh(x: Float, /) -> mx.array:
    """The hyperbolic cosine."""
    return mx.cosh(x)


@op("Tanh")
def tanh(x: Float, /) -> mx.array:
    """The hyperbolic tangent."""
    return mx.tanh(x)


@op("Asinh", aliases=("arcsinh",))
def asinh(x: Float, /) -> mx.array:
    """The inverse hyperbolic sine."""
    return mx.arcsinh(x)


@op("Acosh", aliases=("arccosh",))
def acosh(x: Float, /) -> mx.array:
    """The inverse hyperbolic cosine."""
    return mx.arccosh(x)


@op("Atanh", aliases=("arctanh",))
def atanh(x: Float, /) -> mx.array:
    """The inverse hyperbolic tangent."""
    return mx.arctanh(x)
