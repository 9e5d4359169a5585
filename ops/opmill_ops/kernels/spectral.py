"""Fourier transforms and their windows. A last axis of two holds real and imaginary parts."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, NUMBERS, DType
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import resolve_axis
from opmill_ops.kernels.sliding import each_sample, slides_over, windows
from opmill_ops.op import op
from opmill_ops.params import DTypeAttr, Float, Positive, Size
from opmill_ops.trace import is_known, read, reserve
from opmill_ops.transfer import array_to_device

Hertz = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Metal refuses transforms that need more than 2**24 points, and some need four times their length.
_MAX_GPU_LENGTH = 1 << 22
# Up to this length, a float64 transform is one matmul.
_MAX_DIRECT_LENGTH = 64


@op("DFT")
def dft(
    x: Float,
    /,
    *,
    dft_length: Positive | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> mx.array:
    """The Fourier transform along `axis` of real `x` [..., 1] or complex `x` [..., 2]."""
    axis = resolve_axis(axis, x.ndim)
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise Invalid("The last axis is for 1 real or 2 complex parts, and can't be transformed.")
    if onesided and x.shape[-1] != 1 + inverse:
        raise Invalid("A one-sided transform takes real input, and its inverse complex input.")
    size = x.shape[axis]
    length = dft_length or (2 * (size - 1) if onesided and inverse else size)
    if length < 1:
        raise Invalid("The signal is too short to transform.", "invalid_shape")
    x = mx.moveaxis(x, axis, -2)
    reserve([*x.shape[:-2], length], 8 * x.itemsize)
    transform = _by_matmul if x.dtype == mx.float64 or x.size == 0 else _by_fft
    return mx.moveaxis(mx.stack(transform(x, length, inverse, onesided), -1), -2, axis)


def _by_fft(x: mx.array, length: int, inverse: bool, onesided: bool) -> list[mx.array]:
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + x[..., 1] * 1j
    stream = mx.cpu if length > _MAX_GPU_LENGTH else None
    if onesided and inverse:
        return [mx.fft.irfft(signal, length, stream=stream)]
    is_real = x.shape[-1] == 1 and not inverse
    fft = mx.fft.rfft if is_real else mx.fft.ifft if inverse else mx.fft.fft
    spectrum = fft(signal, length, stream=stream)
    if is_real and not onesided and length > 2:
        mirrored = mx.conj(spectrum[..., (length - 1) // 2 : 0 : -1])
        spectrum = mx.concatenate([spectrum, mirrored], -1)
    return [mx.real(spectrum), mx.imag(spectrum)]


def _by_matmul(x: mx.array, length: int, inverse: bool, onesided: bool) -> list[mx.array]:
    """MLX has no complex type of double precision."""
    half = length // 2 + 1
    x = x[..., : half if onesided and inverse else length, :]
    x = mx.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, length - x.shape[-2]), (0, 2 - x.shape[-1])])
    if onesided and inverse:
        # A bin that has a mirror image counts for it too.
        x = x * mx.array(1 + (2 * np.arange(length) % length > 0), x.dtype)[:, None]
    parts = _transformed([x[..., 0], x[..., 1]], 1 if inverse else -1)
    if inverse:
        return [part / mx.array(length, x.dtype) for part in parts[: 2 - onesided]]
    return [part[..., :half] for part in parts] if onesided else parts


def _transformed(parts: Sequence[mx.array], sign: int) -> list[mx.array]:
    """Cooley and Tukey's: the last axis as a matrix, transformed one way and then the other."""
    *batch, length = parts[0].shape
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)

    def turned(parts: Sequence[mx.array], height: int, width: int, apply: Any) -> list[mx.array]:
        reserve([height, width], 40)
        angles = np.outer(np.arange(height), np.arange(width)) % length * (math.tau / length)
        cos, sin = (mx.array(f(sign * angles), parts[0].dtype) for f in (np.cos, np.sin))
        real, imag = parts
        return [apply(real, cos) - apply(imag, sin), apply(real, sin) + apply(imag, cos)]

    if rows == 1 or length <= _MAX_DIRECT_LENGTH:
        return turned(parts, length, length, mx.matmul)
    columns = length // rows
    parts = _transformed([p.reshape(*batch, rows, columns).swapaxes(-1, -2) for p in parts], sign)
    parts = turned([p.swapaxes(-1, -2) for p in parts], rows, columns, mx.multiply)
    return [p.swapaxes(-1, -2).reshape(*batch, length) for p in _transformed(parts, sign)]


@op(rows=each_sample)
def stft(
    signal: Float,
    window: Float | None = None,
    /,
    *,
    frame_step: Positive,
    frame_length: Positive | None = None,
    onesided: bool = True,
) -> mx.array:
    """Transform frames of `signal` [batch, time, 1 or 2], to [batch, frames, bins, 2]."""
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3:
        raise Invalid("The signal needs shape [batch, time, 1 or 2].", "invalid_shape")
    length = frame_length or (signal.shape[1] if window is None else window.size)
    if window is not None and window.shape != (length,):
        raise Invalid(f"The window needs shape [{length}].", "invalid_shape")
    frames = windows(signal, slides_over([signal.shape[1]], [length], [frame_step]))
    onesided = onesided and signal.shape[2] == 1
    reserve(frames.shape, 2 * frames.itemsize)
    frames = mx.contiguous(frames)
    if window is None:
        return dft(frames, onesided=onesided)
    if not (onesided and is_known(window)):
        return dft(frames * window[:, None], onesided=onesided)
    # A frame's mean is transformed in float64. Otherwise a flat frame's faint bins may round to
    # zero, and a vocoder's atan(imaginary / real) is then NaN.
    mean, bins = frames.mean(2, keepdims=True), np.fft.rfft(read(window).astype(np.float64))
    flat = mx.array(np.stack([bins.real, bins.imag], -1), frames.dtype)
    return dft((frames - mean) * window[:, None], onesided=True) + mean * flat


@op("STFT", pipeline=False, rows=each_sample)
def stft_17(
    signal: Float,
    window: Float | None = None,
    /,
    *,
    frame_step: Positive,
    frame_length: Positive | None = None,
    onesided: bool,
) -> mx.array:
    """ONNX has the step before the window, where a pipeline wouldn't expect it."""
    return stft(signal, window, frame_step=frame_step, frame_length=frame_length, onesided=onesided)


def _table(values: np.ndarray[Any, Any], dtype: DType) -> mx.array:
    if dtype.name not in NUMBERS:
        raise Invalid(f"The result can't be {dtype.name}.", "wrong_dtype")
    return array_to_device(values.astype(dtype))


def _cosine_window(size: int, periodic: bool, dtype: DType, *terms: float) -> mx.array:
    reserve([size], 32)
    period = size if periodic else size - 1
    angles = np.arange(size) * (math.tau / period) if period > 0 else np.full(size, math.pi)
    window = np.sum([c * np.cos(n * angles) for n, c in enumerate(terms)], 0)
    # A peak of 1 less a rounding error would be cut to 0.
    return _table(window.round(12) if dtype.kind in "iu" else window, dtype)


@op("HannWindow")
def hann_window(
    *, size: Size, periodic: bool = True, output_datatype: DTypeAttr = DTYPES["float32"]
) -> mx.array:
    """A Hann window."""
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@op("HammingWindow", since=29)
def hamming_window(
    *,
    size: Size,
    periodic: bool = True,
    alpha: FiniteFloat = 0.54,
    beta: FiniteFloat = 0.46,
    output_datatype: DTypeAttr = DTYPES["float32"],
) -> mx.array:
    """A Hamming window."""
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@op("HammingWindow", until=28, pipeline=False)
def hamming_window_17(*, size: Size, periodic: bool, output_datatype: DTypeAttr) -> mx.array:
    """The coefficients are fixed, and not rounded."""
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@op("BlackmanWindow")
def blackman_window(
    *, size: Size, periodic: bool = True, output_datatype: DTypeAttr = DTYPES["float32"]
) -> mx.array:
    """A Blackman window."""
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@op("MelWeightMatrix")
def mel_weight_matrix(
    *,
    num_mel_bins: Size,
    dft_length: Positive,
    sample_rate: Positive,
    lower_edge_hertz: Hertz,
    upper_edge_hertz: Hertz,
    output_datatype: DTypeAttr = DTYPES["float32"],
) -> mx.array:
    """Triangular filters that take the bins of a one-sided spectrum to the mel scale."""
    if not lower_edge_hertz <= upper_edge_hertz <= sample_rate:
        raise Invalid("The edges must be in order, and within the sample rate.")
    reserve([dft_length // 2 + 1, num_mel_bins + 2], 48)
    low, high = np.log1p(np.array([lower_edge_hertz, upper_edge_hertz]) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, num_mel_bins + 2, endpoint=False))
    edges = (dft_length + 1) * hertz // sample_rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    past_peak = np.arange(dft_length // 2 + 1)[:, None] - peak
    slope = np.maximum(np.where(past_peak < 0, peak - left, right - peak), 1)
    return _table(np.maximum(1 - np.abs(past_peak) / slope, 0), output_datatype)
