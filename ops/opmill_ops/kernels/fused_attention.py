"""Attention that a model spelled out. Each op computes what was written for any other shapes."""

import math
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.kernels.attention_core import attend
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.products import float_matmul
from opmill_ops.kernels.shapes import reshape, swap_axes, transpose
from opmill_ops.kernels.slicing import concat, slice_
from opmill_ops.kernels.softmax import masked_softmax, softmax, softmax_v11
from opmill_ops.op import op
from opmill_ops.params import Float, Number, Own
from opmill_ops.trace import on_gpu, reserve
from opmill_ops.views import reshaped

# From [batch, length, heads, head size] to [batch, heads, length, head size].
HEADS_FIRST = [0, 2, 1, 3]


def _is_usual(
    query: mx.array, key: mx.array, value: mx.array, mask: mx.array | None, axis: int
) -> bool:
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and axis in (-1, 3)
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
        and min(query.size, key.size, value.size) > 0
        and query.dtype != mx.float64
    ):
        return False
    scores = (*query.shape[:3], key.shape[2])
    return mask is None or mx.broadcast_shapes(mask.shape, scores) == scores


def _each_sample(
    query: mx.array,
    key: mx.array,
    value: mx.array,
    mask: mx.array | None = None,
    *,
    axis: int,
    **_: Any,
) -> list[int]:
    if not _is_usual(query, key, value, mask, axis):
        return []
    return [0, 1, 2, 3] if mask is not None and mask.ndim == 4 else [0, 1, 2]


@op(pipeline=False, widen="cpu", rows=_each_sample)
def fused_attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Own[Float] | None = None,
    /,
    *,
    scale: float,
    per_root_of_size: bool,
    axis: int,
    joins_later_axes: bool,
    zero_masked_rows: bool,
) -> mx.array:
    """`softmax(query @ key.T * scale + mask, axis) @ value`."""
    if per_root_of_size and query.ndim and query.size:
        scale /= math.sqrt(query.shape[-1])
    is_usual = _is_usual(query, key, value, mask, axis)
    if is_usual and _has_fused_kernel(query):
        return attend(query, key, value, scale=scale, mask=mask, zero_masked_rows=zero_masked_rows)
    query, transposed = widened(query), swap_axes(widened(key))
    if is_usual and mask is not None and on_gpu():
        # One GEMM scales and masks. It needs whole matrices, which all layers then share.
        rows = mx.broadcast_to(mask, (*mask.shape[:-2], query.shape[2], key.shape[2]))
        scores = mx.addmm(mx.contiguous(rows), query, transposed, alpha=scale)
    else:
        scores = float_matmul(query * mx.array(scale, query.dtype), transposed)
        scores = scores if mask is None else scores + mask
    reserve(scores.shape, 2 * scores.itemsize)
    if is_usual and mask is not None:
        weights = masked_softmax(scores)
    else:
        weights = (softmax_v11 if joins_later_axes else softmax)(scores, axis=axis)
    if zero_masked_rows:
        weights = mx.where(mx.isnan(weights), 0, weights)
    return float_matmul(weights.astype(value.dtype), value)


def _has_fused_kernel(query: mx.array) -> bool:
    """CUDA has one only for halves, and for a single query."""
    return on_gpu() and (mx.metal.is_available() or query.itemsize == 2 or query.shape[2] == 1)


@op(pipeline=False, widen=False)
def fused_heads(
    packed: Float, /, *, part: int, parts: int, shape: list[int], allowzero: bool
) -> mx.array:
    """One of the last axis' equal parts, reshaped and with its heads first.

    The parts are made together: a plan merges what their nodes have in common.
    """
    width = packed.shape[-1] // parts
    own = reshape(packed[..., part * width : (part + 1) * width], shape=shape, allowzero=allowzero)
    if own.ndim != 4 or own.shape[:2] != packed.shape[:-1] or own.size == 0:
        return transpose(own, perm=HEADS_FIRST)
    batch, length, heads, size = own.shape
    together = reshaped(packed, (batch, length, parts * heads, size)).transpose(HEADS_FIRST)
    # The kernels for halves take any strides, where matmuls would copy each part.
    return mx.split(together if packed.itemsize == 2 else mx.contiguous(together), parts, 1)[part]


@op(pipeline=False, widen=False)
def fused_rotary(
    x: Number, cos: Number, sin: Number, /, *, axis: int, ends: list[int], starts: list[int]
) -> mx.array:
    """`x * cos + concat(-x[start:], x[:end]) * sin`, sliced along `axis` and joined on the last."""
    half = x.shape[-1] // 2 if x.ndim else 0
    halves = x.shape[-1:] == cos.shape[-1:] == sin.shape[-1:] == (2 * half,)
    if not (halves and starts == ends == [half] and axis in (-1, x.ndim - 1)):
        first = slice_(x, starts=[0], ends=ends, axes=[axis])
        second = slice_(x, starts=starts, ends=[2**63], axes=[axis])
        return x * cos + concat(-second, first, axis=-1) * sin
    # With the halves on an axis of their own, the rotation is one elementwise kernel.
    x, cos, sin = (reshaped(each, (*each.shape[:-1], 2, half)) for each in (x, cos, sin))
    turned = x * cos + x[..., ::-1, :] * (sin * mx.array([[-1], [1]]).astype(x.dtype))
    return reshaped(turned, (*turned.shape[:-2], 2 * half))
