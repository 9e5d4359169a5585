"""Exact products of integer matrices.

MLX multiplies only floats, which add whole numbers exactly while the sums fit their significand.
"""

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.products import float_matmul
from opmill_ops.trace import on_gpu, reserve

_EXACT_UP_TO = {mx.float32: 1 << 24, mx.float64: 1 << 53}


def is_exact(depth: int, bound: int) -> bool:
    """Whether float32 adds so many whole numbers exactly, if their mean size is within `bound`."""
    return depth * bound <= _EXACT_UP_TO[mx.float32]


def bounded_matmul(a: mx.array, b: mx.array, bound: int = 255 * 255) -> mx.array:
    """`a @ b` in int32, for whole numbers of any dtype whose products lie within ±`bound`.

    Where `is_exact`, it is enough that the products of each sum do so on average.
    """
    return _in_pieces(a.astype(mx.float32), b.astype(mx.float32), bound, mx.int32)


def wrapping_matmul(a: mx.array, b: mx.array) -> mx.array:
    """`a @ b` for any integers, modulo their dtype's range: long multiplication on their digits."""
    digit, real = (mx.uint8, mx.float32) if on_gpu() or a.itemsize == 1 else (mx.uint16, mx.float64)
    whole = mx.uint32 if real == mx.float32 and a.itemsize < 8 else mx.uint64
    base = 256**digit.size
    # Not shifts and masks: MLX's misread a shared operand in a batch.
    places = [mx.array(base**power, whole) for power in range(a.itemsize // digit.size)]
    reserve([a.size + b.size, len(places)], real.size)
    left, right = (
        [(x.astype(whole) // place).astype(digit).astype(real) for place in places] for x in (a, b)
    )
    terms = [
        _in_pieces(left[i], right[j], (base - 1) ** 2, whole) * places[i + j]
        for i in range(len(places))
        for j in range(len(places) - i)
    ]
    return sum(terms[1:], terms[0]).astype(a.dtype)


def _in_pieces(a: mx.array, b: mx.array, bound: int, whole: mx.Dtype) -> mx.array:
    """Cut the inner axis into pieces that floats sum exactly, and add those as integers."""
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise Invalid(f"Can't multiply shapes {[*a.shape]} and {[*b.shape]}.", "invalid_shape")
    depth = a.shape[-1]
    pieces = -(-depth // (_EXACT_UP_TO[a.dtype] // bound))
    if pieces <= 1:
        return float_matmul(a, b).astype(whole)
    if b.ndim == 1:
        return _in_pieces(a, b[:, None], bound, whole).squeeze(-1)
    if a.ndim == 1:
        return _in_pieces(a[None], b, bound, whole).squeeze(-2)
    if a.ndim > 2 and b.ndim == 2:
        return _in_pieces(a.flatten(0, -2), b, bound, whole).reshape(*a.shape[:-1], b.shape[1])
    length = -(-depth // pieces)
    if spare := pieces * length - depth:
        a = mx.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, spare)])
        b = mx.pad(b, [(0, 0)] * (b.ndim - 2) + [(0, spare), (0, 0)])
    a = mx.unflatten(a, -1, (pieces, length)).swapaxes(-2, -3)
    partial = float_matmul(a, mx.unflatten(b, -2, (pieces, length)))
    reserve(partial.shape, a.itemsize + whole.size)
    return partial.astype(whole).sum(-3)
