"""Activations. Each is written in few steps, since MLX fuses only chains of up to 11."""

import math
from typing import Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.dtypes import INTEGERS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.branches import clamp, is_differentiating, larger, select, smaller
from opmill_ops.kernels.numerics import logistic, precisely, quick_exp, takes_cpu_shortcut
from opmill_ops.op import op
from opmill_ops.params import Float, Number

Approximation: TypeAlias = Literal["none", "tanh"]

# A minimax fit of log2 of the normal distribution's tail, from the highest power down. It gives
# GELU to 2e-7, keeps falling beyond its range, and underflows to 0 before _TAIL_END.
_LOG2_TAIL = (
    -5.1290743e-07,
    8.582671e-06,
    -2.2874632e-05,
    -0.00058000017,
    0.007716166,
    -0.053006552,
    -0.4590173,
    -1.1511316,
    -0.9999994,
)
_TAIL_END = 16


def _gate(x: mx.array, weight: mx.array) -> mx.array:
    """x times a weight that vanishes towards -inf, where the plain product is NaN."""
    return larger(x, mx.finfo(x.dtype).min) * weight


def _tamed(x: mx.array) -> mx.array:
    """The argument of a function that is flat far from 0, where its gradient would be 0 * inf."""
    return clamp(x, -1e6, 1e6) if is_differentiating() else x


@op("Relu", widen=False)
def relu(x: Number, /) -> mx.array:
    """Replace negative values with 0."""
    return larger(0, x)


@op("LeakyRelu")
def leaky_relu(x: Float, /, *, alpha: float = 0.01) -> mx.array:
    """Scale negative values by `alpha`."""
    if alpha == 0:
        return relu(x)
    if is_differentiating():
        return select(x > 0, x, alpha * x)
    # On a CPU these take a tenth of the time of `where`.
    return mx.maximum(alpha * x, x) if alpha <= 1 else mx.minimum(alpha * x, x)


@op("PRelu", since=7)
def prelu(x: Number, slope: Number, /) -> mx.array:
    """Scale negative values by a tensor of slopes, which broadcasts."""
    return relu(x) + slope * smaller(x, 0)


@op("ThresholdedRelu")
def thresholded_relu(x: Float, /, *, alpha: float = 1.0) -> mx.array:
    """Replace values up to `alpha` with 0."""
    return select(x <= alpha, 0, x)


@op("Shrink", cpu_for=INTEGERS)
def shrink(x: Number, /, *, bias: float = 0.0, lambd: float = 0.5) -> mx.array:
    """Replace values within `lambd` of 0 with 0, and move the others towards it by `bias`."""
    real = x if is_float(x) else x.astype(mx.float64)
    shrunk = select(real < -lambd, real + bias, select(real <= lambd, 0, real - bias))
    return shrunk.astype(x.dtype)


@op("Elu")
def elu(x: Float, /, *, alpha: float = 1.0) -> mx.array:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return relu(x) + alpha * mx.expm1(smaller(x, 0))


@op("Selu")
def selu(
    x: Float, /, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> mx.array:
    """`elu`, scaled by `gamma`."""
    return gamma * elu(x, alpha=alpha)


@op("Celu")
def celu(x: Float, /, *, alpha: float = 1.0) -> mx.array:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    if alpha == 0:
        raise Invalid("celu divides by `alpha`, so it can't be 0.", "invalid_attribute")
    return relu(x) + alpha * mx.expm1(smaller(x, 0) / alpha)


@op("Sigmoid")
def sigmoid(x: Float, /) -> mx.array:
    """1 / (1 + exp(-x))."""
    return logistic(x)


@op("HardSigmoid", aliases=("hardsigmoid",))
def hard_sigmoid(x: Float, /, *, alpha: float = 0.2, beta: float = 0.5) -> mx.array:
    """alpha * x + beta, kept from 0 to 1."""
    return clamp(alpha * x + beta, 0, 1)


@op(aliases=("logsigmoid",))
def log_sigmoid(x: Float, /) -> mx.array:
    """The logarithm of the sigmoid."""
    return -softplus(-x)


@op("Softplus")
def softplus(x: Float, /) -> mx.array:
    """log(1 + exp(x))."""
    if not takes_cpu_shortcut(x):
        return mx.logaddexp(x, 0)
    # `log` takes a third of `log1p`'s time, and the last term is what the sum rounded away.
    small = quick_exp(-mx.abs(x))
    rounded = 1 + small
    return relu(x) + (mx.log(rounded) + (small - (rounded - 1)) / rounded)


@op("Softsign")
def softsign(x: Float, /) -> mx.array:
    """x / (1 + |x|)."""
    # The result is 1 long before this bound, and inf / inf is NaN.
    x = clamp(x, -1e18, 1e18)
    return x / (1 + mx.abs(x))


@op("Swish", aliases=("swish",))
def silu(x: Float, /, *, alpha: float = 1.0) -> mx.array:
    """x * sigmoid(alpha * x)."""
    return _gate(x, logistic(_tamed(x if alpha == 1 else alpha * x)))


@op("HardSwish", aliases=("hardswish",))
def hard_swish(x: Float, /) -> mx.array:
    """x * clip(x / 6 + 1 / 2, 0, 1)."""
    return _gate(x, clamp((x + 3) / 6, 0, 1))


@op("Mish")
def mish(x: Float, /) -> mx.array:
    """x * tanh(softplus(x))."""
    if not takes_cpu_shortcut(x):
        return _gate(x, mx.tanh(softplus(_tamed(x))))
    # The same, with one transcendental function for three. From 20 on the weight is 1.
    power = quick_exp(mx.minimum(x, 20))
    excess = power * (power + 2)
    return _gate(x, excess / (excess + 2))


@op("Gelu", "com.microsoft.Gelu")
def gelu(x: Float, /, *, approximate: Approximation = "none") -> mx.array:
    """x times the normal distribution function of x: exact, or in its `tanh` approximation."""
    z = _tamed(x)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel for negative u.
        scale = math.sqrt(8 / math.pi)
        return _gate(x, logistic(z * (scale + 0.044715 * scale * mx.square(z))))
    if takes_cpu_shortcut(x):
        return _gelu_from_tail(x)
    return _gate(x, 0.5 + 0.5 * precisely(mx.erf, z * math.sqrt(0.5)))


def _gelu_from_tail(x: mx.array) -> mx.array:
    """These passes vectorize, and together take a fraction of the time of `erf` on a CPU."""
    distance = mx.minimum(mx.abs(x), _TAIL_END)
    exponent = mx.array(_LOG2_TAIL[0])
    for coefficient in _LOG2_TAIL[1:]:
        exponent = exponent * distance + coefficient
    return relu(x) - distance * mx.power(2.0, exponent)


@op("com.microsoft.BiasGelu", pipeline=False)
def bias_gelu(x: Float, bias: Float, /) -> mx.array:
    return gelu(x + bias)


@op("com.microsoft.FastGelu", pipeline=False)
def fast_gelu(x: Float, bias: Float | None = None, /) -> mx.array:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@op("com.microsoft.QuickGelu")
def quick_gelu(x: Float, /, *, alpha: float = 1.702) -> mx.array:
    """x * sigmoid(alpha * x), a rough GELU that some models were trained with."""
    return silu(x, alpha=alpha)
