"""BERT's fused layers, as ONNX Runtime's dynamic quantizer writes them."""

from typing import Literal

from opmill_ops.backend import mx
from opmill_ops.kernels.microsoft_attention import attend_to_projection
from opmill_ops.kernels.microsoft_layers import embed_words, embedded
from opmill_ops.kernels.microsoft_qlinear import real_values
from opmill_ops.kernels.quantize_linear import Byte, Float32
from opmill_ops.kernels.quantized_products import OtherByte, matmul_integer_to_float
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Positive


@op("com.microsoft.QAttention", differentiable=False)
def quantized_attention(
    x: Byte,
    weights: OtherByte,
    bias: Float,
    x_scale: Float,
    weight_scale: Float,
    mask: Index | None = None,
    x_zero_point: Byte | None = None,
    weight_zero_point: OtherByte | None = None,
    past: Float | None = None,
    /,
    *,
    num_heads: Positive,
    unidirectional: bool = False,
    scale: float = 0,
    mask_filter_value: float = -10_000,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """`projected_attention`, with a quantized input and quantized weights."""
    projection = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    return attend_to_projection(
        projection,
        mask,
        past,
        None,
        heads=num_heads,
        widths=None,
        causal=unidirectional,
        scale=scale,
        filter_value=mask_filter_value,
        gives_present=output_count > 1,
    )


@op("com.microsoft.QEmbedLayerNormalization", pipeline=False, differentiable=False)
def quantized_embed_layer_norm(
    ids: Index,
    segment_ids: Index | None = None,
    words: Byte | None = None,
    positions: Byte | None = None,
    segments: Byte | None = None,
    gamma: Byte | None = None,
    beta: Byte | None = None,
    mask: Index | None = None,
    word_scale: Float32 | None = None,
    position_scale: Float32 | None = None,
    segment_scale: Float32 | None = None,
    gamma_scale: Float32 | None = None,
    beta_scale: Float32 | None = None,
    word_zero_point: Byte | None = None,
    position_zero_point: Byte | None = None,
    segment_zero_point: Byte | None = None,
    gamma_zero_point: Byte | None = None,
    beta_zero_point: Byte | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> tuple[mx.array, ...]:
    """`embed_layer_norm`, with every table quantized."""
    return embed_words(
        real_values(embedded(words, ids), word_scale, word_zero_point),
        segment_ids,
        real_values(positions, position_scale, position_zero_point),
        None if segments is None else real_values(segments, segment_scale, segment_zero_point),
        real_values(gamma, gamma_scale, gamma_zero_point),
        real_values(beta, beta_scale, beta_zero_point),
        mask,
        None,
        epsilon,
    )
