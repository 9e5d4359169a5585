"""ONNX's attention ops."""

import math
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.attention_core import (
    apply_mask,
    attend,
    band_mask,
    cap_scores,
    extend_cache,
    join_heads,
    merge_masks,
    of_rank,
    open_masked_rows,
    scaled_scores,
    split_heads,
)
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.softmax import softmax
from opmill_ops.op import op
from opmill_ops.params import DTypeAttr, Float, Index, Own, Positive, Size, Tensor
from opmill_ops.trace import checkpoint, needs_data, reserve

# A number of positions, or -1 for all.
Window: TypeAlias = Annotated[int, Field(ge=-1, lt=2**31)]
# A longer recurrence runs outside a plan, and is evaluated in stretches of this many tokens.
_TOKENS_AT_ONCE = 64


def _attention_rows(*tensors: mx.array | None, **_: Any) -> list[int]:
    return [0, 1, 2, 4, 5, 6, *of_rank(tensors, 4, 3)]


@op("Attention", aliases=("scaled_dot_product_attention",), widen="cpu", rows=_attention_rows)
def attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Own[Tensor] | None = None,
    past_key: Float | None = None,
    past_value: Float | None = None,
    key_lengths: Index | None = None,
    /,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    q_num_heads: Positive | None = None,
    kv_num_heads: Positive | None = None,
    softcap: float = 0,
    left_window_size: Window = -1,
    right_window_size: Window = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: DTypeAttr | None = None,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """Scaled dot-product attention on [batch, heads, length, head size].

    With the numbers of heads, it takes [batch, length, heads * head size]. A boolean mask keeps
    keys and any other adds to the scores; a query with no key gives zeros. Further results are
    the keys and values with the past ones, and the scores. Softmax sums in float32 at least.
    """
    packed = query.ndim == 3
    if packed:
        if q_num_heads is None or kv_num_heads is None:
            raise Invalid("Inputs with three axes need q_num_heads and kv_num_heads.")
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    key, value = extend_cache(past_key, past_value, key, value)
    queries, keys = query.shape[2], key.shape[2]
    offset: int | mx.array = 0 if past_key is None else past_key.shape[2]
    mask = None if mask is None else _padded_mask(mask, keys, query.dtype)
    if key_lengths is not None:
        if past_key is not None:
            raise Invalid("Give key lengths or past keys, not both.", "wrong_inputs")
        lengths = key_lengths.astype(mx.int64).reshape(query.shape[0], 1, 1, 1)
        mask, offset = merge_masks(mask, mx.arange(keys) < lengths), lengths - queries
    # MLX's own causal mask, which costs nothing, lets the last query see the last key.
    causal = is_causal and isinstance(offset, int) and offset + queries == keys and output_count < 4
    after = -1 if causal else 0 if is_causal else right_window_size
    mask = merge_masks(mask, band_mask(queries, keys, offset, left_window_size, after))
    output = attend(
        query,
        key,
        value,
        scale=scale,
        mask=mask,
        causal=causal,
        softcap=softcap,
        zero_masked_rows=True,
    )
    results = (join_heads(output) if packed else output, key, value)
    if output_count < 4:
        return results
    scores = scaled_scores(query, key, scale)
    capped = cap_scores(scores, softcap)
    masked = apply_mask(capped, mask)
    opened, has_keys = open_masked_rows(masked)
    weights = mx.where(has_keys, softmax(opened), 0)
    return *results, (scores, capped, masked, weights)[qk_matmul_output_mode]


def _padded_mask(mask: mx.array, keys: int, dtype: mx.Dtype) -> mx.array:
    """Keys past the end of the mask are hidden."""
    is_bool = mask.dtype == mx.bool_
    mask = mask if is_bool else mask.astype(dtype)
    if mask.ndim == 0 or mask.shape[-1] >= keys:
        return mask
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return mx.pad(mask, widths, constant_values=False if is_bool else -math.inf)


@op("LinearAttention", widen=False, results=2, rows=lambda *_, **__: range(6))
def linear_attention(
    query: Float,
    key: Float,
    value: Float,
    past_state: Own[Float] | None = None,
    decay: Float | None = None,
    beta: Float | None = None,
    /,
    *,
    q_num_heads: Positive,
    kv_num_heads: Positive,
    v_num_heads: Size = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    scale: float = 0,
    chunk_size: int = 64,
    output_count: int = 2,
) -> tuple[mx.array, ...]:
    """Recurrent linear attention on [batch, length, heads * head size].

    Gated rules take `decay`, in log space, and delta rules take `beta`. The results are the
    output, the last state, and the state after each token.
    """
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise Invalid("Give decay for just the gated rules, and beta for just the delta rules.")
    heads = v_num_heads or kv_num_heads
    if q_num_heads % kv_num_heads or heads % kv_num_heads or min(heads, q_num_heads) > kv_num_heads:
        raise Invalid("One of q_num_heads and v_num_heads may be a multiple of kv_num_heads.")
    if any(x.shape[:2] != query.shape[:2] for x in (key, value, decay, beta) if x is not None):
        raise Invalid("All inputs need the query's batch size and length.", "invalid_shape")

    def by_token(x: mx.array, count: int) -> mx.array:
        """As [length, batch, state heads, heads for each of those, head size]."""
        x = mx.repeat(split_heads(widened(x), count), max(heads // count, 1), 1)
        return mx.unflatten(x, 1, (heads, x.shape[1] // heads)).transpose(3, 0, 1, 2, 4)

    q, k, v = by_token(query, q_num_heads), by_token(key, kv_num_heads), by_token(value, heads)
    shape = (query.shape[0], heads, k.shape[4], v.shape[4])
    state = mx.zeros(shape, query.dtype) if past_state is None else past_state
    gates = None if decay is None else mx.exp(by_token(decay, heads)).swapaxes(3, 4)
    rates = None if beta is None else by_token(beta, 1 if beta.shape[-1] == 1 else heads)
    if (
        state.shape != shape
        or q.shape[4] != shape[2]
        or (gates is not None and gates.shape[3] not in (1, shape[2]))
        or (rates is not None and rates.shape[4] != 1)
    ):
        raise Invalid(f"The inputs don't all fit a state of shape {list(shape)}.", "invalid_shape")
    q = q * mx.array(scale or 1 / math.sqrt(shape[2]), q.dtype)
    outputs, states = _recur(q, k, v, widened(state), gates, rates, output_count > 2)
    output = mx.stack(outputs, 1) if outputs else mx.zeros((shape[0], 0, *q.shape[2:4], shape[3]))
    results = (output.flatten(2).astype(query.dtype), states[-1].astype(state.dtype))
    return (*results, mx.stack(states, 1)[:, 1:].astype(state.dtype))[:output_count]


def _recur(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    state: mx.array,
    gates: mx.array | None,
    rates: mx.array | None,
    keep_states: bool,
) -> tuple[list[mx.array], list[mx.array]]:
    """Each token's output, and the last state or all of them from the one given."""
    length = q.shape[0]
    if length > _TOKENS_AT_ONCE:
        needs_data()
    reserve((length if keep_states else 1, *state.shape), 8)
    outputs, states = [], [state]
    for token in range(length):
        if gates is not None:
            state = state * gates[token]
        update = v[token] if rates is None else rates[token] * (v[token] - k[token] @ state)
        state = state + k[token].swapaxes(2, 3) * update
        outputs.append(q[token] @ state)
        if not keep_states:
            states.clear()
        states.append(state)
        if token and token % _TOKENS_AT_ONCE == 0:
            checkpoint(*outputs[-_TOKENS_AT_ONCE - 1 :], state)
    return outputs, states
