"""Rotary position embeddings from tables, so that positions need not be consecutive."""

from typing import Literal

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.attention_core import join_heads, split_heads
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Size
from opmill_ops.trace import guard_index


def look_up_angles(cos: mx.array, sin: mx.array, positions: mx.array) -> tuple[mx.array, mx.array]:
    """The tables' rows for positions of shape [batch, length]."""
    if cos.ndim != 2 or cos.shape != sin.shape:
        raise Invalid("The cos and sin tables must both be [positions, pairs].", "invalid_shape")
    rows = guard_index(positions, cos.shape[0], negative=False)
    return cos[rows], sin[rows]


def rotate(x: mx.array, cos: mx.array, sin: mx.array, interleaved: bool) -> mx.array:
    """Turn the leading pairs of each head of [batch, heads, length, head size]."""
    batch, heads, length, size = x.shape
    pairs = cos.shape[-1]
    fits = cos.shape == sin.shape and cos.shape[:-1] in ((batch, length), (1, length))
    if not fits or 2 * pairs > size:
        raise Invalid(
            f"The angles have shape {list(cos.shape)}, and need [{batch}, {length}, up to "
            f"{size // 2}].",
            "invalid_shape",
        )
    # With each pair on an axis of its own, the rotation is one elementwise kernel.
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = widened(x[..., : 2 * pairs]).reshape(batch, heads, length, *split)
    swapped = paired[..., ::-1] if interleaved else paired[..., ::-1, :]
    cos, sin = mx.expand_dims(cos, (1, axis)), mx.expand_dims(sin, (1, axis))
    signs = mx.array([-1.0, 1.0] if interleaved else [[-1.0], [1.0]])
    turned = (paired * cos + swapped * (sin * signs)).astype(x.dtype).flatten(3)
    return turned if 2 * pairs == size else mx.concatenate([turned, x[..., 2 * pairs :]], 3)


@op("RotaryEmbedding", widen=False)
def rotary_embedding(
    x: Float,
    cos: Float,
    sin: Float,
    position_ids: Index | None = None,
    /,
    *,
    interleaved: bool = False,
    num_heads: Size = 0,
    rotary_embedding_dim: Size = 0,
) -> mx.array:
    """Rotate pairs of each head's features by the angles of their positions.

    `x` is [batch, heads, length, head size], or [batch, length, heads * head size] with
    `num_heads`. `cos` and `sin` are [batch, length, pairs], or tables for `position_ids`.
    """
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if position_ids is not None:
        cos, sin = look_up_angles(cos, sin, position_ids)
    width = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[-1] != width:
        detail = f"Rotating {width} features takes half as many angles, not {cos.shape[-1]}."
        raise Invalid(detail, "invalid_shape")
    turned = rotate(heads, cos, sin, interleaved)
    return turned if x.ndim == 4 else join_heads(turned)


@op("com.microsoft.RotaryEmbedding", widen=False, pipeline=False)
def microsoft_rotary_embedding(
    x: Float,
    position_ids: Index,
    cos: Float,
    sin: Float,
    /,
    *,
    interleaved: bool = False,
    num_heads: Size = 0,
    rotary_embedding_dim: Size = 0,
    scale: float = 1,
    is_packed_batching: Literal[0] = 0,
) -> mx.array:
    """One position stands for a run that starts there. ONNX Runtime ignores `scale` too."""
    if position_ids.ndim < 2 and position_ids.size == 1:
        position_ids = position_ids.reshape(1, 1) + mx.arange(x.shape[-2])
    if rotary_embedding_dim:
        cos, sin = cos[:, : rotary_embedding_dim // 2], sin[:, : rotary_embedding_dim // 2]
    return rotary_embedding(
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
