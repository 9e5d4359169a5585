"""Layers that ONNX Runtime's optimizer fuses with what comes before or after them."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels import activations
from opmill_ops.kernels.attention_core import of_rank
from opmill_ops.kernels.axes import resolve_axis, take
from opmill_ops.kernels.convolution import conv_channels_last
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.linalg import gemm
from opmill_ops.kernels.normalization import layer_norm, rms_norm
from opmill_ops.kernels.reductions import average
from opmill_ops.kernels.sliding import AutoPad, to_channels_first, to_channels_last
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Own, Positive, Size
from opmill_ops.trace import guard_index, on_gpu


def _skip_rows(x: mx.array, skip: mx.array, *_: Any, **__: Any) -> list[int]:
    return [] if x.ndim < 2 else [0, 1] if skip.ndim == x.ndim else [0]


def _with_skip(x: mx.array, skip: mx.array, bias: mx.array | None) -> mx.array:
    total = x + mx.broadcast_to(skip, x.shape)
    return total if bias is None else total + bias.reshape(x.shape[-1:])


def _inverse_rms(x: mx.array, axis: int, epsilon: float) -> mx.array:
    axes = range(resolve_axis(axis, x.ndim), x.ndim)
    return mx.rsqrt(average(mx.square(x.astype(mx.float32)), axes) + epsilon)


@op("com.microsoft.SkipLayerNormalization", widen="cpu", rows=_skip_rows)
def skip_layer_norm(
    x: Float,
    skip: Float,
    scale: Float,
    shift: Float | None = None,
    bias: Float | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    output_count: int = 1,
) -> tuple[mx.array, ...]:
    """`layer_norm` of `x + skip + bias` over its last axis, with that sum as a fourth result."""
    total = _with_skip(x, skip, bias)
    (y,) = layer_norm(total, scale, shift, epsilon=epsilon)
    if output_count == 1:
        return (y,)
    return y, *layer_norm(total, epsilon=epsilon, output_count=3)[1:], total


@op("com.microsoft.SkipSimplifiedLayerNormalization", widen="cpu", rows=_skip_rows)
def skip_rms_norm(
    x: Float,
    skip: Float,
    scale: Float,
    bias: Float | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> tuple[mx.array, ...]:
    """`rms_norm` of `x + skip + bias` over its last axis, with that sum as a fourth result."""
    total = _with_skip(x, skip, bias)
    inverse = _inverse_rms(total, -1, epsilon)
    return rms_norm(total, scale, epsilon=epsilon), mx.zeros_like(inverse), inverse, total


@op("SimplifiedLayerNormalization", widen=False, pipeline=False)
def simplified_layer_norm(
    x: Float, scale: Own[Float], /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[mx.array, mx.array]:
    """ONNX Runtime writes this in the default domain."""
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), _inverse_rms(x, axis, epsilon)


@op(
    "com.microsoft.EmbedLayerNormalization",
    widen=False,
    rows=lambda *tensors, **_: of_rank(tensors, 2, 0, 1, 7, 8),
)
def embed_layer_norm(
    ids: Index,
    segment_ids: Index | None = None,
    words: Float | None = None,
    positions: Float | None = None,
    segments: Float | None = None,
    scale: Float | None = None,
    shift: Float | None = None,
    mask: Index | None = None,
    position_ids: Index | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[mx.array, mx.array, mx.array]:
    """BERT's input layer: `layer_norm` of the sum of word, position and segment embeddings.

    The further results are each sample's length by `mask`, and that sum.
    """
    tables = (positions, segments, scale, shift)
    vectors = embedded(words, ids)
    # A CPU computes in float32, but need not widen the rows that it doesn't take.
    wide = vectors if on_gpu() else widened(vectors)
    y, lengths, total = embed_words(wide, segment_ids, *tables, mask, position_ids, epsilon)
    return y.astype(vectors.dtype), lengths, total.astype(vectors.dtype)


def embed_words(
    total: mx.array,
    segment_ids: mx.array | None,
    positions: mx.array | None,
    segments: mx.array | None,
    scale: mx.array | None,
    shift: mx.array | None,
    mask: mx.array | None,
    position_ids: mx.array | None,
    epsilon: float,
) -> tuple[mx.array, mx.array, mx.array]:
    """The rest of `embed_layer_norm`, from the words' vectors."""
    if total.ndim != 3 or positions is None:
        raise Invalid("Give ids of shape [batch, length], and a position table.", "wrong_inputs")
    shape = total.shape[:2]
    if position_ids is not None:
        total = _with_skip(total, embedded(positions, position_ids), None)
    elif shape[1] <= positions.shape[0]:
        total = _with_skip(total, positions[: shape[1]], None)
    else:
        raise Invalid(f"The model takes up to {positions.shape[0]} tokens.", "index_out_of_range")
    if segment_ids is not None and segments is not None:
        total = _with_skip(total, embedded(segments, segment_ids), None)
    kept = mx.zeros(shape) if mask is None else mx.broadcast_to(mask == 1, shape)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], kept.sum(1).astype(mx.int32), total


def embedded(table: mx.array | None, ids: mx.array) -> mx.array:
    if table is None or table.ndim != 2:
        raise Invalid("An embedding table must be a matrix.", "invalid_shape")
    return take(table, guard_index(ids, table.shape[0], negative=False), 0)


Activation: TypeAlias = Literal[
    "", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "LeakyRelu", "Elu", "HardSigmoid", "Clip"
]
# Each takes the input and two parameters.
_ACTIVATIONS: dict[Activation, Callable[[mx.array, float, float], mx.array]] = {
    "": lambda x, _, __: x,
    "Relu": lambda x, _, __: activations.relu(x),
    "Tanh": lambda x, _, __: mx.tanh(x),
    "Sigmoid": lambda x, _, __: activations.sigmoid(x),
    "Softplus": lambda x, _, __: activations.softplus(x),
    "Softsign": lambda x, _, __: activations.softsign(x),
    "LeakyRelu": lambda x, alpha, _: activations.leaky_relu(x, alpha=alpha),
    "Elu": lambda x, alpha, _: activations.elu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta),
    "Clip": mx.clip,
}


@op(
    "com.microsoft.FusedConv",
    pipeline=False,
    widen="cpu",
    rows=lambda *tensors, **_: of_rank(tensors, tensors[0].ndim, 0, 3),
)
def conv_with_activation(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    skip: Float | None = None,
    /,
    *,
    activation: Activation = "",
    activation_params: list[float] | None = None,
    group: Positive = 1,
    kernel_shape: list[Positive] | None = None,
    strides: list[Positive] | None = None,
    dilations: list[Positive] | None = None,
    pads: list[Size] | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> mx.array:
    y = conv_channels_last(
        to_channels_last(x),
        to_channels_last(weight),
        bias,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    y = y if skip is None else _with_skip(y, to_channels_last(skip), None)
    alpha, beta = (*(activation_params or ()), 0.0, 0.0)[:2]
    return to_channels_first(_ACTIVATIONS[activation](y, alpha, beta))


@op("com.microsoft.FusedGemm", pipeline=False, widen="cpu")
def gemm_with_activation(
    a: Float,
    b: Float,
    c: Float | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: Activation = "",
    activation_alpha: float = 0.0,
    activation_beta: float = 0.0,
) -> mx.array:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _ACTIVATIONS[activation](y, activation_alpha, activation_beta)
