"""Matrix products and determinants."""

from collections.abc import Sequence
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.dtypes import FLOATS
from opmill_ops.errors import Invalid
from opmill_ops.kernels.arithmetic import is_float
from opmill_ops.kernels.integer_products import wrapping_matmul
from opmill_ops.kernels.products import float_matmul
from opmill_ops.modes import wait_for
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Number
from opmill_ops.trace import guard_index, is_known, on_gpu, reserve


def affine(x: mx.array, matrix: mx.array, bias: mx.array | None) -> mx.array:
    """`x @ matrix + bias` for floats, in the way that is fastest on this device."""
    if bias is None:
        return x @ matrix
    # The CPU's addmm spreads the bias one element at a time.
    if on_gpu() and x.ndim > 1 and x.size and matrix.size and bias.shape == matrix.shape[1:]:
        if x.ndim == 2 and is_known(bias):
            # The plan then holds the view, and need not make it on each run.
            bias = mx.broadcast_to(bias, (len(x), bias.size), stream=mx.cpu)
            wait_for([bias])
        return mx.addmm(bias, x, matrix)
    return x @ matrix + bias


def _rows_of_left(a: mx.array, b: mx.array, c: mx.array | None = None, **attrs: Any) -> list[int]:
    by_row = a.ndim >= 2 and b.ndim == 2 and not attrs.get("transA")
    return [0] if by_row and (c is None or c.ndim < a.ndim or c.shape[0] == 1) else []


@op("MatMul", widen="cpu", rows=_rows_of_left)
def matmul(a: Number, b: Number, /) -> mx.array:
    """Multiply matrices, with NumPy's rules for vectors and batches."""
    return float_matmul(a, b) if is_float(a) else wrapping_matmul(a, b)


@op("Gemm", since=7, widen="cpu", rows=_rows_of_left)
def gemm(
    a: Number,
    b: Number,
    c: Number | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> mx.array:
    """Compute `alpha * a @ b + beta * c` for a matrix `b`. Either factor may be transposed."""
    if a.ndim == 0 or b.ndim != 2:
        raise Invalid("gemm's 'b' must be a matrix. Use matmul for batches.", "invalid_shape")
    a, b, c = _transposed(a, transA), _transposed(b, transB), c if beta else None
    shape = (*a.shape[:-1], b.shape[1])
    if c is not None and mx.broadcast_shapes(c.shape, shape) != shape:
        raise Invalid(f"'c' must broadcast to the product's shape, {[*shape]}.", "invalid_shape")
    if is_float(a) and alpha == beta == 1:
        return affine(a, b, c)
    wide = mx.float32 if is_float(a) and a.itemsize == 2 else a.dtype
    y = _scaled(matmul(a.astype(wide), b.astype(wide)), alpha)
    return (y if c is None else y + _scaled(c.astype(wide), beta)).astype(a.dtype)


@op("Gemm", until=6, pipeline=False, widen="cpu", rows=_rows_of_left)
def gemm_6(
    a: Float,
    b: Float,
    c: Float,
    /,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: bool,
) -> mx.array:
    """Without `broadcast`, `c` has the product's shape, so broadcasting it changes nothing."""
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


def _transposed(x: mx.array, wanted: int) -> mx.array:
    return x.swapaxes(-1, -2) if wanted and x.ndim > 1 else x


def _scaled(x: mx.array, factor: float) -> mx.array:
    if factor == 1:
        return x
    if is_float(x):
        return x * mx.array(factor, x.dtype)
    if factor.is_integer():
        return x * mx.array(int(factor), mx.int64).astype(x.dtype)
    return x.astype(mx.float32) * factor


@op("com.microsoft.FusedMatMul", pipeline=False, widen="cpu")
def fused_matmul(
    a: Float,
    b: Float,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> mx.array:
    """A scaled matmul. `transBatch` says that an operand's rows come before its batch axes."""
    a = _transposed(mx.moveaxis(a, 0, -2) if transBatchA and a.ndim > 2 else a, transA)
    b = _transposed(mx.moveaxis(b, 0, -2) if transBatchB and b.ndim > 2 else b, transB)
    # A product of halves may overflow where the scaled one doesn't.
    return matmul(_scaled(a, alpha), b) if a.itemsize == 2 else _scaled(matmul(a, b), alpha)


@op("GroupedMatMul", widen="cpu")
def grouped_matmul(
    x: Float,
    weights: Float,
    group_indices: Index,
    bias: Float | None = None,
    /,
    *,
    transB: int = 0,
) -> mx.array:
    """Multiply each row of `x` by the matrices that its `group_indices` pick from `weights`."""
    weights = _transposed(weights, transB)
    groups, depth, width = weights.shape if weights.ndim == 3 else (-1, -1, -1)
    if (
        group_indices.ndim != 2
        or x.shape != (group_indices.shape[0], depth)
        or (bias is not None and bias.shape != (groups, width))
    ):
        raise Invalid(
            "grouped_matmul takes shapes [M, K], [G, K, N], [M, S] and, for a bias, [G, N].",
            "invalid_shape",
        )
    picks = guard_index(group_indices, groups, negative=False)
    if x.dtype == mx.float64 or 0 in (picks.size, weights.size):
        reserve([*picks.shape, depth, width + 1], x.itemsize)
        y = x[:, None, None] @ weights[picks]
    else:
        y = mx.gather_mm(x[:, None, None], weights, rhs_indices=picks)
    return y.squeeze(2) if bias is None else y.squeeze(2) + bias[picks]


def _rows_of_stack(x: mx.array) -> Sequence[int]:
    return [0] * (x.ndim > 2)


@op("Det", cpu_for=FLOATS, differentiable=False, rows=_rows_of_stack)
def det(x: Float, /) -> mx.array:
    """The determinant of each square matrix in the last two axes."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise Invalid(f"det takes square matrices, not shape {[*x.shape]}.", "invalid_shape")
    if x.size == 0:
        return mx.ones(x.shape[:-2], x.dtype)
    # MLX's own goes through logarithms, which have float32's precision. float64 keeps the
    # running product in range.
    factors, pivots = mx.linalg.lu_factor(x.astype(mx.float64))
    swapped = pivots != mx.arange(x.shape[-1])
    diagonal = factors.diagonal(0, -2, -1)
    return mx.where(swapped, -diagonal, diagonal).prod(-1).astype(x.dtype)
