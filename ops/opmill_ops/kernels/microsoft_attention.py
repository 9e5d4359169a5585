"""ONNX Runtime's fused attention ops."""

from typing import Any, Literal

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.attention import Window
from opmill_ops.kernels.attention_core import (
    attend,
    band_mask,
    extend_cache,
    join_heads,
    merge_masks,
    of_rank,
    split_heads,
)
from opmill_ops.kernels.linalg import affine
from opmill_ops.kernels.rotary import look_up_angles, rotate
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Positive, Size
from opmill_ops.trace import require, reserve, variable


def _rows_with_mask(tensors: tuple[mx.array | None, ...], mask_at: int, *others: int) -> list[int]:
    """A mask of ends followed by starts has no row for each sample. Input 5 is a bias."""
    first, mask = tensors[0], tensors[mask_at] if len(tensors) > mask_at else None
    if first is not None and mask is not None and mask.shape[:1] != first.shape[:1]:
        return []
    return [0, mask_at, *of_rank(tensors, 4, 5), *others]


def _projected_rows(*tensors: mx.array | None, output_count: int = 2, **_: Any) -> list[int]:
    # The cache's first axis is not the batch.
    has_past = len(tensors) > 4 and tensors[4] is not None
    return [] if has_past or output_count > 1 else _rows_with_mask(tensors, 3)


@op("com.microsoft.Attention", widen="cpu", rows=_projected_rows)
def projected_attention(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    mask: Index | None = None,
    past: Float | None = None,
    attention_bias: Float | None = None,
    /,
    *,
    num_heads: Positive,
    qkv_hidden_sizes: list[Positive] | None = None,
    unidirectional: bool = False,
    scale: float = 0,
    mask_filter_value: float = -10_000,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """Self-attention on `x @ weights + bias`, which is the query, key and value side by side.

    `mask` holds each sample's length, or 1 for each key to keep. `past` and the second result
    are the keys and values, stacked.
    """
    if weights.ndim != 2:
        raise Invalid("The weights must be a matrix.", "invalid_shape")
    return attend_to_projection(
        affine(x, weights, bias),
        mask,
        past,
        attention_bias,
        heads=num_heads,
        widths=qkv_hidden_sizes,
        causal=unidirectional,
        scale=scale,
        filter_value=mask_filter_value,
        gives_present=output_count > 1,
    )


def attend_to_projection(
    projection: mx.array,
    mask: mx.array | None,
    past: mx.array | None,
    bias: mx.array | None,
    *,
    heads: int,
    widths: list[int] | None,
    causal: bool,
    scale: float,
    filter_value: float,
    gives_present: bool,
) -> tuple[mx.array, ...]:
    parts = _three_parts(projection, widths or [projection.shape[-1] // 3] * 3)
    query, key, value = (split_heads(part, heads) for part in parts)
    if past is not None:
        if past.shape[:1] != (2,):
            raise Invalid("'past' must be [2, batch, heads, length, head size].", "invalid_shape")
        key, value = extend_cache(past[0], past[1], key, value)
    mask = merge_masks(_padding_bias(mask, key, filter_value), bias)
    output = join_heads(attend(query, key, value, scale=scale or None, mask=mask, causal=causal))
    return (output, mx.stack([key, value])) if gives_present else (output,)


@op(
    "com.microsoft.MultiHeadAttention",
    widen="cpu",
    rows=lambda *tensors, **_: _rows_with_mask(tensors, 4, 1, 2, 6, 7),
)
def multi_head_attention(
    query: Float,
    key: Float | None = None,
    value: Float | None = None,
    bias: Float | None = None,
    mask: Index | None = None,
    attention_bias: Float | None = None,
    past_key: Float | None = None,
    past_value: Float | None = None,
    /,
    *,
    num_heads: Positive,
    unidirectional: bool = False,
    scale: float = 0,
    mask_filter_value: float = -10_000,
) -> tuple[mx.array, mx.array, mx.array]:
    """Attention on [batch, length, heads * head size], with `bias` added to the three inputs.

    `mask` holds each sample's length, or 1 for each key to keep. Further results are the keys and
    values with the past ones.
    """
    if query.ndim == 5 and key is None:
        query, key, value = (part.flatten(2) for part in mx.split(query, 3, 3))
    elif key is not None and key.ndim == 5 and value is None:
        key, value = (part.flatten(2) for part in mx.split(key, 2, 3))
    if key is None or value is None:
        raise Invalid("Give a key and a value, or pack them in five axes.", "wrong_inputs")
    parts = [query, key, value]
    # Keys and values that are in heads already come from a cache, and have their bias.
    if bias is not None:
        widths = [part.shape[-1] * (num_heads if part.ndim == 4 else 1) for part in parts]
        biases = zip(parts, _three_parts(bias.flatten(), widths), strict=True)
        parts = [part if part.ndim == 4 else part + own for part, own in biases]
    query, key, value = (p if p.ndim == 4 else split_heads(p, num_heads) for p in parts)
    if unidirectional and query.shape[2] not in (1, key.shape[2]):
        raise Invalid("unidirectional needs a new key for each query.", "invalid_shape")
    key, value = extend_cache(past_key, past_value, key, value)
    mask = merge_masks(_padding_bias(mask, key, mask_filter_value), attention_bias)
    output = attend(query, key, value, scale=scale or None, mask=mask, causal=unidirectional)
    return join_heads(output), key, value


def _three_parts(x: mx.array, widths: list[int]) -> list[mx.array]:
    if len(widths) != 3 or sum(widths) != x.shape[-1]:
        detail = f"An axis of {x.shape[-1]} doesn't split into a query, key and value of {widths}."
        raise Invalid(detail, "invalid_shape")
    return list(mx.split(x, [widths[0], widths[0] + widths[1]], -1))


def _padding_bias(mask: mx.array | None, key: mx.array, filter_value: float) -> mx.array | None:
    if mask is None or mask.shape[1:] == (1,):
        return None
    batch, positions = key.shape[0], mx.arange(key.shape[2])
    if mask.ndim in (2, 3):
        keep = mx.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    elif mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,)):
        bounds = mask[:, None, None, None]
        keep = positions < bounds[:batch]
        if mask.size == 2 * batch:
            keep = mx.logical_and(keep, positions >= bounds[batch:])
    else:
        detail = "The mask must hold lengths, or be [batch, keys] or [batch, queries, keys]."
        raise Invalid(detail, "invalid_shape")
    return mx.where(keep, 0.0, filter_value)


@op(
    "com.microsoft.GroupQueryAttention",
    widen="cpu",
    results=3,
    onnx_inputs=("",) * 6 + ("total_sequence_length",),
)
def group_query_attention(
    query: Float,
    key: Float | None = None,
    value: Float | None = None,
    past_key: Float | None = None,
    past_value: Float | None = None,
    last_positions: Index | None = None,
    cos: Float | None = None,
    sin: Float | None = None,
    position_ids: Index | None = None,
    attention_bias: Float | None = None,
    head_sink: Float | None = None,
    /,
    *,
    total_sequence_length: Positive,
    num_heads: Positive,
    kv_num_heads: Positive,
    scale: float = 0,
    softcap: float = 0,
    causal: bool = True,
    local_window_size: Window = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Size = 0,
) -> tuple[mx.array, mx.array, mx.array]:
    """A decoder's attention, with its rotary embedding and the update of its key-value cache.

    `last_positions` holds each sample's length, past and new, less one. Without `key` and
    `value`, `query` holds all three. The results are the output and the new cache.
    """
    if key is None and value is None:
        size = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = _three_parts(query, [num_heads * size, *[kv_num_heads * size] * 2])
    if key is None or value is None or last_positions is None:
        raise Invalid("Give last_positions, and both or neither of key and value.", "wrong_inputs")
    query = split_heads(query, num_heads)
    key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, length, _ = query.shape
    total, is_prompt = total_sequence_length, length == total_sequence_length
    held = 0 if past_key is None else past_key.shape[2]
    if key.shape[2] != length or not 0 < length <= total or total > held + length:
        detail = f"total_sequence_length must be from {length} to {held + length} for these inputs."
        raise Invalid(detail, "invalid_shape")
    ends = last_positions.astype(mx.int64).reshape(batch, 1, 1, 1) + 1
    require(
        mx.logical_and(ends >= (0 if is_prompt else length), ends <= variable(total, mx.int64)),
        "Each sample's length must cover the new tokens and fit total_sequence_length.",
    )
    starts = 0 if is_prompt else ends - length
    if do_rotary:
        if cos is None or sin is None:
            raise Invalid("do_rotary needs the cos and sin tables.", "wrong_inputs")
        if position_ids is None:
            position_ids = (mx.arange(length) + starts).reshape(-1, length)
        angles = look_up_angles(cos, sin, position_ids)
        query, key = (rotate(each, *angles, rotary_interleaved) for each in (query, key))
    key = _written(past_key, key, starts, max(total, held))
    value = _written(past_value, value, starts, max(total, held))
    before = local_window_size - 1 if local_window_size > 0 else -1
    is_plain = causal and is_prompt
    mask = merge_masks(
        band_mask(length, total, starts, before, 0 if causal and not is_plain else -1),
        None if causal else mx.arange(total) < ends,
        None if attention_bias is None else attention_bias[..., :total],
    )
    if head_sink is None and smooth_softmax == 1:
        head_sink = mx.zeros(num_heads, query.dtype)
    output = attend(
        query,
        key[:, :, :total],
        value[:, :, :total],
        scale=scale or None,
        mask=mask,
        causal=is_plain,
        softcap=softcap,
        sinks=head_sink,
    )
    return join_heads(output), key, value


def _written(past: mx.array | None, new: mx.array, starts: int | mx.array, size: int) -> mx.array:
    """A cache of this size: a sample's past up to its start, the new entries, then zeros."""
    batch, heads, length, width = new.shape
    reserve((batch, heads, size, width), 3 * new.itemsize)

    def to_size(x: mx.array) -> mx.array:
        spare = size - x.shape[2]
        return mx.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0)]) if spare else x

    if past is None or isinstance(starts, int):
        return to_size(new)
    if (*past.shape[:2], *past.shape[3:]) != (batch, heads, width):
        detail = f"The past keys and values must be [{batch}, {heads}, length, {width}]."
        raise Invalid(detail, "invalid_shape")
    offsets = mx.arange(size)[:, None] - starts
    if length > 1:
        new = mx.take_along_axis(new, mx.clip(offsets, 0, length - 1), 2)
    return mx.where(offsets < 0, to_size(past), mx.where(offsets < length, new, 0))
