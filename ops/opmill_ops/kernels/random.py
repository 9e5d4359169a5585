"""Random ops. Noise is fresh for each request, unless the request or the node has a `seed`."""

import struct
from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, FLOATS, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.branches import select
from opmill_ops.kernels.casts import convert
from opmill_ops.kernels.logic import AnyFloat
from opmill_ops.op import op
from opmill_ops.params import DTypeAttr, Float, Own, Positive, Size, Tensor
from opmill_ops.trace import random_key, require, reserve
from opmill_ops.values import Narrow, dtype_of, mx_dtype

_FLOAT32, _INT32 = DTYPES["float32"], DTYPES["int32"]


def _key(seed: float | None) -> mx.array:
    return random_key(None if seed is None else int.from_bytes(struct.pack(">d", seed)))


def _working_type(dtype: DType) -> mx.Dtype:
    if dtype.name not in FLOATS:
        raise Invalid(f"Noise is made of floats, not {dtype}: set `dtype`.", "wrong_dtype")
    return mx.float64 if dtype.name == "float64" else mx.float32


def _uniform(shape: Sequence[int], seed: float | None) -> mx.array:
    reserve(shape, 8)
    return mx.random.uniform(shape=shape, key=_key(seed))


@op("RandomNormal", aliases=("randn",), random=True)
def random_normal(
    *,
    shape: list[Size],
    dtype: DTypeAttr = _FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> mx.array:
    """Draw from a normal distribution whose standard deviation is `scale`."""
    reserve(shape, 8)
    noise = mx.random.normal(shape, key=_key(seed))
    wide = noise.astype(_working_type(dtype))
    return (wide * scale + mean).astype(mx_dtype(dtype))


@op("RandomUniform", aliases=("rand",), random=True)
def random_uniform(
    *,
    shape: list[Size],
    dtype: DTypeAttr = _FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> mx.array:
    """Draw evenly from `low` up to, but without, `high`."""
    share = _uniform(shape, seed).astype(_working_type(dtype))
    values = (low * (1 - share) + high * share).astype(mx_dtype(dtype))
    # Rounding may reach the open end.
    return mx.where(values == high, low, values)


@op("RandomNormalLike", aliases=("randn_like",), random=True)
def random_normal_like(
    x: Tensor,
    /,
    *,
    dtype: DTypeAttr | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> mx.array:
    """`random_normal` with the input's shape and, by default, its dtype."""
    dtype = dtype_of(x) if dtype is None else dtype
    return random_normal(shape=list(x.shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@op("RandomUniformLike", aliases=("rand_like",), random=True)
def random_uniform_like(
    x: Tensor,
    /,
    *,
    dtype: DTypeAttr | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> mx.array:
    """`random_uniform` with the input's shape and, by default, its dtype."""
    dtype = dtype_of(x) if dtype is None else dtype
    return random_uniform(shape=list(x.shape), dtype=dtype, low=low, high=high, seed=seed)


@op("Bernoulli", random=True, widen=False, differentiable=False)
def bernoulli(
    p: Float, /, *, dtype: DTypeAttr | None = None, seed: float | None = None
) -> mx.array | Narrow:
    """1 with probability `p`, and otherwise 0."""
    require(mx.logical_and(p >= 0, p <= 1), "A probability must be from 0 to 1.")
    return convert(_uniform(p.shape, seed) < p, dtype_of(p) if dtype is None else dtype)


@op("Multinomial", random=True, differentiable=False)
def multinomial(
    logits: Float,
    /,
    *,
    sample_size: Positive = 1,
    dtype: DTypeAttr = _INT32,
    seed: float | None = None,
) -> mx.array:
    """For each row of unnormalized log-probabilities, draw `sample_size` class numbers."""
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise Invalid("Give logits of shape [rows, classes], with at least one class.")
    if dtype.name not in ("int32", "int64"):
        raise Invalid(f"Class numbers are int32 or int64, not {dtype}.", "wrong_dtype")
    rows, classes = logits.shape
    if rows == 0:
        return mx.zeros((0, sample_size), mx_dtype(dtype))
    peak = mx.max(logits, 1, keepdims=True)
    require(mx.isfinite(peak), "Each row of logits needs a finite largest value, and no NaN.")
    reserve((rows, sample_size, classes), 12)
    shifted = (logits - peak).astype(mx.float32)
    draws = mx.random.categorical(shifted, num_samples=sample_size, key=_key(seed))
    return draws.astype(mx_dtype(dtype))


@op("Dropout", since=10, random="training_mode", widen=False)
def dropout(
    x: AnyFloat,
    ratio: Own[Float] | None = None,
    /,
    *,
    training_mode: bool = False,
    seed: float | None = None,
) -> tuple[mx.array, mx.array]:
    """With `training_mode`, zero a share `ratio` of the values, 0.5 by default, and scale the rest.

    Without it, change nothing. A second result is the mask of the values that were kept.
    """
    if not training_mode:
        return x, mx.ones(x.shape, mx.bool_)
    share = mx.array(0.5) if ratio is None else ratio.reshape(())
    share = share.astype(_working_type(dtype_of(x)))
    require(mx.floor(share) == 0, "Dropout's `ratio` must be at least 0 and below 1.")
    kept = _uniform(x.shape, seed) >= share
    return select(kept, x / (1 - share), 0).astype(x.dtype), kept


@op("Dropout", since=7, until=9, pipeline=False, widen=False)
def dropout_v7(x: Float, /, *, ratio: float = 0.5) -> tuple[mx.array, mx.array]:
    """It has no training mode, and its mask has the input's dtype."""
    return x, mx.ones_like(x)


@op("Dropout", until=6, pipeline=False, random=True)
def dropout_v6(
    x: Float, /, *, ratio: float = 0.5, is_test: bool = False
) -> tuple[mx.array, mx.array]:
    """It trains unless it is told not to."""
    result, kept = dropout(x, mx.array(ratio), training_mode=not is_test)
    return result, kept.astype(x.dtype)
