"""What the attention ops share. Tensors here are [batch, heads, length, head size]."""

import math
from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.softmax import softmax
from opmill_ops.trace import on_cuda, on_gpu, reserve

# Smaller heads gain nothing from halves, which would round the scores or their weights.
MIN_HALF_HEAD_SIZE = 32


def of_rank(tensors: Sequence[mx.array | None], rank: int, *positions: int) -> list[int]:
    """For `rows`: a tensor with fewer axes broadcasts, and its first is not the batch."""
    given = ((i, each) for i, each in enumerate(tensors) if each is not None)
    return [i for i, each in given if i in positions and each.ndim == rank]


def split_heads(x: mx.array, heads: int) -> mx.array:
    """From [batch, length, heads * head size]."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise Invalid(
            f"Shape {list(x.shape)} is not [batch, length, {heads} heads * head size].",
            "invalid_shape",
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def extend_cache(
    past_key: mx.array | None, past_value: mx.array | None, key: mx.array, value: mx.array
) -> tuple[mx.array, mx.array]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise Invalid("Give both past_key and past_value, or neither.", "wrong_inputs")
    return mx.concatenate([past_key, key], 2), mx.concatenate([past_value, value], 2)


def band_mask(
    queries: int, keys: int, offset: int | mx.array, before: int, after: int
) -> mx.array | None:
    """Let query i see the keys from `before` to `after` key `i + offset`; -1 is no bound."""
    if before < 0 and after < 0:
        return None
    reserve((1 if isinstance(offset, int) else offset.size, queries, keys), 8)
    ahead = mx.arange(keys) - (mx.arange(queries)[:, None] + offset)
    return merge_masks(
        ahead >= -before if before >= 0 else None, ahead <= after if after >= 0 else None
    )


def merge_masks(*masks: mx.array | None) -> mx.array | None:
    """One mask with the effect of all. A boolean one keeps keys, and any other adds to scores."""
    merged = None
    for mask in masks:
        if mask is None or merged is None:
            merged = merged if mask is None else mask
        elif merged.dtype != mx.bool_:
            merged = apply_mask(merged, mask)
        else:
            both = mask.dtype == mx.bool_
            merged = mx.logical_and(merged, mask) if both else apply_mask(mask, merged)
    return merged


def apply_mask(scores: mx.array, mask: mx.array | None) -> mx.array:
    if mask is None:
        return scores
    # A mask is smaller than the scores, and a CPU adds far faster than it selects.
    zero = mx.array(0, scores.dtype)
    return scores + (mx.where(mask, zero, -math.inf) if mask.dtype == mx.bool_ else mask)


def scaled_scores(query: mx.array, key: mx.array, scale: float | None) -> mx.array:
    return _by_key_head(query * mx.array(_scale(query, scale), query.dtype), key.swapaxes(2, 3))


def cap_scores(scores: mx.array, softcap: float) -> mx.array:
    return softcap * mx.tanh(scores / softcap) if softcap > 0 else scores


def open_masked_rows(mask: mx.array) -> tuple[mx.array, mx.array]:
    """The mask with no row that hides every key, and which rows had one to see."""
    is_bool, axes = mask.dtype == mx.bool_, -1 if mask.ndim else None
    has_keys = mx.any(mask if is_bool else mask != -math.inf, axes, keepdims=True)
    return mx.where(has_keys, mask, is_bool), has_keys


def attend(
    query: mx.array,
    key: mx.array,
    value: mx.array,
    *,
    scale: float | None = None,
    mask: mx.array | None = None,
    causal: bool = False,
    zero_masked_rows: bool = False,
    softcap: float = 0,
    sinks: mx.array | None = None,
) -> mx.array:
    """softmax(query @ key.T * scale + mask) @ value. Adjacent query heads may share a key head.

    With `causal`, the last query sees the last key. A head's sink is the score of one more key,
    whose value is zero.
    """
    shape = _scores_shape(query, key, value, mask)
    queries, keys = shape[2:]
    if 0 in (*shape, value.size):
        return mx.zeros((*shape[:3], value.shape[3]), query.dtype)
    dtype = query.dtype
    if query.shape[3] < MIN_HALF_HEAD_SIZE:
        query, key, value = widened(query), widened(key), widened(value)
    # Only some head sizes and dtypes have a kernel that never holds the scores.
    reserve(shape, query.itemsize)
    if mask is not None and mask.dtype != mx.bool_:
        mask = _as_bias(mask, query.dtype)
    # On a CPU, MLX's attention is slower than its steps, and has float32 precision at most.
    fused = on_gpu() and softcap <= 0
    causal = causal and queries > 1
    if causal and (mask is not None or queries > keys or not fused):
        mask, causal = merge_masks(mask, band_mask(queries, keys, keys - queries, -1, 0)), False
    has_keys = None
    if zero_masked_rows and mask is not None:
        mask, has_keys = open_masked_rows(mask)
    if fused:
        if on_cuda() and query.itemsize == 2:
            # The result takes the query's layout, and cuDNN refuses that of a broadcast one.
            query = mx.contiguous(query.swapaxes(1, 2)).swapaxes(1, 2)
        output = mx.fast.scaled_dot_product_attention(
            query,
            key,
            value,
            scale=_scale(query, scale),
            mask="causal" if causal else mask,
            sinks=sinks,
        )
    else:
        scores = apply_mask(cap_scores(scaled_scores(query, key, scale), softcap), mask)
        output = _by_key_head(_softmax_with_sinks(scores, sinks), value)
    return (output if has_keys is None else mx.where(has_keys, output, 0)).astype(dtype)


def _by_key_head(rows: mx.array, matrices: mx.array) -> mx.array:
    """A matmul in which the query heads that share a key head are more rows for it."""
    batch, heads, length, width = rows.shape
    shared = rows.reshape(batch, matrices.shape[1], heads // matrices.shape[1] * length, width)
    return (shared @ matrices).reshape(batch, heads, length, matrices.shape[3])


def _softmax_with_sinks(scores: mx.array, sinks: mx.array | None) -> mx.array:
    if sinks is None:
        return softmax(scores)
    column = mx.broadcast_to(sinks.reshape(scores.shape[1], 1, 1), (*scores.shape[:3], 1))
    return softmax(mx.concatenate([scores, column], 3))[..., :-1]


def _scale(query: mx.array, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[3]) if scale is None else scale


def _scores_shape(
    query: mx.array, key: mx.array, value: mx.array, mask: mx.array | None
) -> tuple[int, ...]:
    """MLX's fused kernels trust the shapes."""
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and query.shape[3] == key.shape[3] > 0
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
    ):
        raise Invalid(
            f"As [batch, heads, length, head size], the query {list(query.shape)}, key "
            f"{list(key.shape)} and value {list(value.shape)} don't fit together.",
            "invalid_shape",
        )
    shape = (*query.shape[:3], key.shape[2])
    if mask is not None and mx.broadcast_shapes(mask.shape, shape) != shape:
        detail = f"The mask {list(mask.shape)} must broadcast to the scores' shape, {list(shape)}."
        raise Invalid(detail, "invalid_shape")
    return shape


def _as_bias(mask: mx.array, dtype: mx.Dtype) -> mx.array:
    if not on_gpu():
        return mask.astype(dtype)
    # Exporters mask with the lowest float, which overflows in a half or in the fused kernels'
    # base-2 softmax. A row of nothing else would be NaN.
    floor = mx.array(mx.finfo(dtype).min / 2, dtype)
    return mx.where(mask == -math.inf, mask, mx.maximum(mask, floor)).astype(dtype)
