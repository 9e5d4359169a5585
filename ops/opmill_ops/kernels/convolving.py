"""The ways to convolve `x` [batch, *space, channels] with `weight` [out, *kernel, channels/group].

A GPU has kernels for it. On the CPU, MLX's are slow loops unless the case is plain, so there it
is all matmuls and whole-tensor arithmetic.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from opmill_ops.backend import mx
from opmill_ops.kernels.branches import is_differentiating
from opmill_ops.kernels.fused_linear import widened
from opmill_ops.kernels.integer_products import bounded_matmul, is_exact
from opmill_ops.kernels.linalg import affine
from opmill_ops.kernels.sliding import Slide, padded, spaced, windows
from opmill_ops.modes import Using, wait_for
from opmill_ops.trace import current, is_known, on_cuda, on_gpu, reserve
from opmill_ops.views import reshaped

Multiply: TypeAlias = Callable[[mx.array, mx.array], mx.array]

# Windows are copied out in pieces of about this size, which stay in the CPU's cache.
PIECE_BYTES = 1 << 20
GPU_PIECE_BYTES = 256 << 20
MAX_PIECES = 256
# MLX holds about this many pieces at once.
LIVE_PIECES = 32
# On CUDA, small kernels over many channels go to one matmul.
MAX_GEMM_TAPS, MIN_GEMM_CHANNELS = 9, 32
# Up to this many taps, a depthwise convolution is a sum of shifted inputs.
MAX_SHIFTS = 64
# MLX holds about this many of them at once.
LIVE_SHIFTS = 10


def convolve(
    x: mx.array, weight: mx.array, bias: mx.array | None, slides: Sequence[Slide], group: int
) -> mx.array:
    if x.size == 0 or weight.size == 0:
        y = _zeros(x, weight, slides, x.dtype)
    elif suits_one_gemm(x, weight, slides, group):
        return by_one_gemm(x, weight, bias, slides)
    elif group == 1 and all(slide.kernel == 1 for slide in slides):
        seen = _shifted(padded(x, slides), slides, [0] * len(slides))
        return affine(x if seen is x else _dense(seen), weight.flatten(1).T, bias)
    elif on_gpu() and _suits_mlx(weight, slides, group):
        y = by_mlx(x, weight, slides, group)
    elif _is_small_depthwise(weight, group):
        y = _by_shifts(x, weight, slides)
    else:
        y = _by_matmul(x, weight, slides, group, mx.matmul)
    return y if bias is None else y + bias


def convolve_integers(
    x: mx.array, weight: mx.array, slides: Sequence[Slide], group: int, bound: int = 255 * 255
) -> mx.array:
    """Exactly, in int32, for whole numbers of any dtype whose products lie within ±`bound`.

    A GPU's own kernels may use Winograd's or Fourier's transform, and then round.
    """
    reserve([x.size + weight.size])
    x, weight = x.astype(mx.float32), weight.astype(mx.float32)
    if x.size == 0 or weight.size == 0:
        return _zeros(x, weight, slides, mx.int32)
    if _is_small_depthwise(weight, group) and is_exact(MAX_SHIFTS, bound):
        return _by_shifts(x, weight, slides).astype(mx.int32)
    return _by_matmul(x, weight, slides, group, lambda a, b: bounded_matmul(a, b, bound))


def suits_one_gemm(x: mx.array, weight: mx.array, slides: Sequence[Slide], group: int) -> bool:
    """cuDNN has true float32 only with channels first, so it would transpose three tensors."""
    is_plain = group == 1 and x.dtype == mx.float32 and x.size > 0 and not is_differentiating()
    taps, places = math.prod(s.kernel for s in slides), math.prod(s.stops for s in slides)
    is_deep = taps <= MAX_GEMM_TAPS and min(len(weight), x.shape[-1]) >= MIN_GEMM_CHANNELS
    fits = len(x) * places * taps * x.shape[-1] * x.itemsize <= GPU_PIECE_BYTES
    return on_cuda() and is_plain and is_deep and fits


def _suits_mlx(weight: mx.array, slides: Sequence[Slide], group: int) -> bool:
    if group == 1:
        return len(slides) <= 3
    # `mx.vmap` mixes up the groups of weights that differ between requests, as a gradient's do.
    is_shared = current().run.batch_size == 1 or (is_known(weight) and not is_differentiating())
    return len(slides) <= 2 and is_shared


def by_one_gemm(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    slides: Sequence[Slide],
    around: Callable[[mx.array], mx.array] = lambda x: x,
) -> mx.array:
    """`around` works on each element of the input and of the result, and must keep zeros."""
    view = windows(x, slides)
    reserve(view.shape, x.itemsize)
    if is_known(weight):
        # The plan then holds the view, and need not make it on each run.
        with Using(mx.cpu):
            matrix = weight.flatten(1).T
        wait_for([matrix])
    else:
        matrix = weight.flatten(1).T
    y = around(affine(around(view).reshape(-1, len(matrix)), matrix, bias))
    return reshaped(y, (*view.shape[: len(slides) + 1], len(weight)))


def by_mlx(x: mx.array, weight: mx.array, slides: Sequence[Slide], group: int) -> mx.array:
    padding = [slide.before for slide in slides]
    reserve([x.shape[0], *(slide.reach for slide in slides), x.shape[-1]], x.itemsize)
    # MLX's gradient is wrong where the padding is uneven, or wider than the window.
    if any(slide.before != slide.after or slide.before >= slide.span for slide in slides):
        x, padding = padded(x, slides), [0] * len(slides)
    return mx.conv_general(
        x,
        # CUDA mistakes a strided weight for a gradient's. Stored ones are dense.
        weight if is_known(weight) else mx.contiguous(weight),
        stride=[slide.stride for slide in slides],
        padding=padding,
        kernel_dilation=[slide.dilation for slide in slides],
        groups=group,
    )


def _zeros(x: mx.array, weight: mx.array, slides: Sequence[Slide], dtype: mx.Dtype) -> mx.array:
    return mx.zeros([x.shape[0], *(slide.stops for slide in slides), weight.shape[0]], dtype)


def _dense(view: mx.array) -> mx.array:
    """The CPU copies one element at a time, but multiplies by one with SIMD: four times as fast."""
    return view if on_gpu() else view * 1


def _shifted(x: mx.array, slides: Sequence[Slide], tap: Sequence[int]) -> mx.array:
    """What one tap of the kernel sees of the padded input."""
    for axis, (slide, offset) in enumerate(zip(slides, tap, strict=True), start=1):
        x = spaced(x, axis, offset * slide.dilation, slide.stops, slide.stride)
    return x


def _is_small_depthwise(weight: mx.array, group: int) -> bool:
    return weight.shape[0] == group and weight.shape[-1] == 1 and weight.size <= group * MAX_SHIFTS


def _by_shifts(x: mx.array, weight: mx.array, slides: Sequence[Slide]) -> mx.array:
    x, by_tap = mx.contiguous(padded(widened(x), slides)), mx.contiguous(weight.flatten(1).T)
    taps = itertools.product(*(range(slide.kernel) for slide in slides))
    terms = [_shifted(x, slides, tap) * by_tap[index] for index, tap in enumerate(taps)]
    reserve([*terms[0].shape, min(len(terms), LIVE_SHIFTS)], x.itemsize)
    return reduce(mx.add, terms).astype(weight.dtype)


def _by_matmul(
    x: mx.array, weight: mx.array, slides: Sequence[Slide], group: int, multiply: Multiply
) -> mx.array:
    view, rank = windows(x, slides), len(slides)
    total = math.prod(view.shape) * view.itemsize
    # Each piece reads the whole weight again, which must not be the larger cost.
    piece = max(
        GPU_PIECE_BYTES if on_gpu() else PIECE_BYTES, 4 * weight.nbytes, total // MAX_PIECES
    )
    reserve([min(total, LIVE_PIECES * piece)], 1)
    matrices = weight.reshape(group, weight.shape[0] // group, -1).swapaxes(1, 2)

    def product(part: mx.array) -> mx.array:
        places = part.shape[: rank + 1]
        grouped = mx.moveaxis(mx.unflatten(_dense(part), -1, (group, -1)), -2, 0)
        y = multiply(grouped.reshape(group, math.prod(places), -1), matrices)
        return y.swapaxes(0, 1).reshape(*places, -1)

    def in_pieces(part: mx.array, axis: int) -> mx.array:
        if axis > rank or part.nbytes <= piece:
            return product(part)
        length = part.shape[axis]
        count = min(length, -(-part.nbytes // piece))
        cuts = [length * index // count for index in range(1, count)]
        parts = mx.split(part, cuts, axis) if cuts else [part]
        return mx.concatenate([in_pieces(each, axis + 1) for each in parts], axis)

    return in_pieces(view, 0)
