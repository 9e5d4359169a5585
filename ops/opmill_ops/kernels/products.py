"""MLX's matmul, with its hidden copies kept within the run's budget."""

from opmill_ops.backend import mx
from opmill_ops.trace import reserve
from opmill_ops.values import extent

_HARMLESS_BYTES = 1 << 24


def float_matmul(a: mx.array, b: mx.array) -> mx.array:
    """`a @ b`. MLX copies an operand that BLAS can't read, and only after it has broadcast it."""
    if b.ndim <= 2:
        return a @ b
    batch = mx.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def readable(x: mx.array) -> mx.array:
        spread = (*batch, *x.shape[-2:])
        if x.shape == spread or extent(spread) * x.itemsize <= _HARMLESS_BYTES:
            return x
        # Broadcasting leaves a single row or column unreadable, however dense it was.
        if x.ndim == 1 or 1 in x.shape[-2:]:
            reserve(spread, x.itemsize)
        return mx.contiguous(x)

    return readable(a) @ readable(b)
