"""The LSTM that ONNX Runtime's dynamic quantizer writes."""

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Invalid
from opmill_ops.kernels.quantize_linear import (
    Byte,
    Float32,
    calibrate,
    dequantize_values,
    quantize_values,
)
from opmill_ops.kernels.recurrence import Direction, Recurrence
from opmill_ops.kernels.recurrent import Threshold, run_lstm
from opmill_ops.op import op
from opmill_ops.params import Index, Positive


def _at_eight_bits(x: mx.array, axes: tuple[int, ...] | None = (1, 2)) -> mx.array:
    """What dynamic quantization leaves of the values."""
    if x.size == 0:
        return x
    dtype = DTYPES["uint8"]
    scale, zero_point = calibrate(x.min(axes, keepdims=True), x.max(axes, keepdims=True), dtype)
    return dequantize_values(quantize_values(x, scale, zero_point, dtype), scale, zero_point)


def _matrices(codes: mx.array, scale: mx.array | None, zero_point: mx.array | None) -> mx.array:
    """From [directions, in, gates] to the LSTM's [directions, gates, in]."""
    if scale is None or zero_point is None or codes.ndim != 3:
        raise Invalid("Each weight needs three axes, a scale and a zero point.", "wrong_inputs")
    scale, zero_point = (
        mx.broadcast_to(each.reshape(codes.shape[0], 1, -1), codes.shape)
        for each in (scale, zero_point)
    )
    return dequantize_values(codes, scale, zero_point).swapaxes(1, 2)


@op("com.microsoft.DynamicQuantizeLSTM", results=3, differentiable=False)
def dynamic_quantize_lstm(
    x: Float32,
    w: Byte,
    r: Byte,
    b: Float32 | None = None,
    sequence_lens: Index | None = None,
    initial_h: Float32 | None = None,
    initial_c: Float32 | None = None,
    p: Float32 | None = None,
    w_scale: Float32 | None = None,
    w_zero_point: Byte | None = None,
    r_scale: Float32 | None = None,
    r_zero_point: Byte | None = None,
    /,
    *,
    hidden_size: Positive | None = None,
    direction: Direction = "forward",
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: Threshold | None = None,
    input_forget: bool = False,
) -> tuple[mx.array, ...]:
    """`lstm` with transposed 8-bit weights. `x` and each state are quantized as they meet them."""
    x = _at_eight_bits(x, None)
    w, r = _matrices(w, w_scale, w_zero_point), _matrices(r, r_scale, r_zero_point)
    initial = [initial_h, initial_c]
    layer = Recurrence(4, x, w, r, b, sequence_lens, initial, direction, hidden_size, False)
    return run_lstm(
        layer, p, activations, activation_alpha, activation_beta, clip, input_forget, _at_eight_bits
    )
