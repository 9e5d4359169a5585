"""A linear layer with what follows it, and what the passes build around one.

These ops work on matrices and hand on views, so that a run of them has no reshape inside.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.activations import gelu, relu, silu
from opmill_ops.kernels.axes import cut
from opmill_ops.kernels.linalg import affine
from opmill_ops.op import op
from opmill_ops.params import Float, Tensor
from opmill_ops.trace import on_gpu
from opmill_ops.views import reshaped

Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "relu": relu,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def as_matrix(x: mx.array) -> mx.array:
    return reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def widened(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if x.itemsize < 4 else x


def each_row(x: mx.array, residual: mx.array | None = None, *_: Any, **__: Any) -> list[int]:
    if x.ndim < 2 or (residual is not None and residual.shape[:-1] != x.shape[:-1]):
        return []
    return [0, 1]


def linear_layer(
    x: mx.array,
    residual: mx.array | None,
    width: int,
    product: Callable[[mx.array], mx.array],
    activation: Activation = "none",
    adds_first: bool = False,
) -> mx.array:
    """`fused_linear`, with a `product` that takes a matrix of that width."""
    if x.shape[-1:] != (width,):
        detail = f"Shape {list(x.shape)} must end in {width}, as the weights begin."
        raise Invalid(detail, "invalid_shape")
    y = product(as_matrix(x))
    shape = (*x.shape[:-1], y.shape[1])
    if residual is None:
        return reshaped(_activated(y, activation), shape)
    if residual.shape == shape:
        residual = as_matrix(residual)
    else:
        y, shape = reshaped(y, shape), mx.broadcast_shapes(shape, residual.shape)
    y = _activated(y + residual, activation) if adds_first else _activated(y, activation) + residual
    return reshaped(y, shape)


def _activated(x: mx.array, activation: Activation) -> mx.array:
    return x if activation == "none" else _ACTIVATIONS[activation](widened(x)).astype(x.dtype)


@op(pipeline=False, widen="cpu", rows=each_row)
def fused_linear(
    x: Float,
    residual: Float | None,
    weight: Float,
    bias: Float | None = None,
    /,
    *,
    activation: Activation = "none",
    adds_first: bool = False,
) -> mx.array:
    """`activation(x @ weight + bias) + residual`, for a weight [in, out] and a bias [out].

    With `adds_first`, the activation comes last.
    """
    # A GPU's GEMM takes one addend at no cost.
    is_free = on_gpu() and bias is None and activation == "none" and x.size > 0
    if is_free and residual is not None and residual.shape == (*x.shape[:-1], weight.shape[1]):
        addend = as_matrix(residual)
        return linear_layer(x, None, len(weight), lambda rows: mx.addmm(addend, rows, weight))
    product = partial(affine, matrix=weight, bias=bias)
    return linear_layer(x, residual, len(weight), product, activation, adds_first)


@op(pipeline=False)
def fused_row(x: Tensor, /, *, shape: list[int], axis: int, index: int) -> mx.array:
    """What `x` contributes to one entry along an axis of a row-wise result with that shape."""
    from_end = axis - len(shape) if axis >= 0 else axis
    if not -min(x.ndim, len(shape)) <= from_end < -1 or (length := x.shape[from_end]) < 2:
        return x
    return cut(x, {from_end: range(index % length, index % length + 1)})
