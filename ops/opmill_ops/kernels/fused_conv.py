"""A convolution with the relus around it."""

from opmill_ops.backend import mx
from opmill_ops.kernels.activations import relu
from opmill_ops.kernels.convolution import conv_slides
from opmill_ops.kernels.convolving import by_one_gemm, convolve, suits_one_gemm
from opmill_ops.kernels.sliding import AutoPad, each_sample
from opmill_ops.op import op
from opmill_ops.params import Float, Positive, Size


@op(pipeline=False, widen="cpu", rows=each_sample)
def fused_conv(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    /,
    *,
    group: Positive,
    kernel_shape: list[Positive] | None,
    strides: list[Positive] | None,
    dilations: list[Positive] | None,
    pads: list[Size] | None,
    auto_pad: AutoPad,
) -> mx.array:
    """`relu(conv_channels_last(relu(x)))`. The first relu can be what copies the windows out."""
    slides = conv_slides(
        x,
        weight,
        bias,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    if suits_one_gemm(x, weight, slides, group):
        return by_one_gemm(x, weight, bias, slides, around=relu)
    return relu(convolve(relu(x), weight, bias, slides, group))
