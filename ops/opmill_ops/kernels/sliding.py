"""What convolution and pooling share: sliding windows over tensors whose channels come last."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.op import Kernel, Op, op, op_of
from opmill_ops.trace import reserve

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

# For an op whose channels come second: its twin that takes them last, and how many of the
# leading inputs that concerns. The twins have the same attributes.
CHANNELS_LAST: dict[Op, tuple[Op, int]] = {}


def in_both_layouts(*onnx: str, moved: int = 1, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Register a kernel named `x_channels_last` as an internal op, and `x` for ONNX's layout.

    `x` moves axis 1 of its first `moved` inputs to the end, and that of its results back.
    """

    def register(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def channels_first(*tensors: mx.array, **attrs: Any) -> Any:
            results = kernel(*map(to_channels_last, tensors[:moved]), *tensors[moved:], **attrs)
            if isinstance(results, tuple):
                return tuple(map(to_channels_first, results))
            return to_channels_first(results)

        channels_first.__name__ = kernel.__name__.removesuffix("_channels_last")
        op(*onnx, **traits)(channels_first)
        op(pipeline=False, **traits)(kernel)
        CHANNELS_LAST[op_of(channels_first)] = op_of(kernel), moved
        return kernel

    return register


def to_channels_last(x: mx.array) -> mx.array:
    if x.ndim < 3:
        raise Invalid(
            f"Shape {[*x.shape]} needs a batch axis, a channel axis and at least one more.",
            "invalid_shape",
        )
    return mx.moveaxis(x, 1, -1)


def to_channels_first(x: mx.array) -> mx.array:
    return mx.moveaxis(x, -1, 1)


def each_sample(*tensors: mx.array | None, **attrs: Any) -> Sequence[int]:
    """`rows` for an op that treats the samples of its first input independently."""
    return (0,)


class Slide(NamedTuple):
    """How a window moves along one axis of `size` entries, to stop at `stops` places."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    stops: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """Where the last window ends, counted from the start of the padding."""
        return (self.stops - 1) * self.stride + self.span


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> list[int]:
    """An attribute's value for each axis. A single one serves for all."""
    if values and len(values) not in (1, count):
        raise Invalid(f"'{name}' needs {count} values, not {len(values)}.", "invalid_attribute")
    return [*(values or [default])] * (count // len(values or [default]))


def split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def slides_over(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
) -> list[Slide]:
    rank = len(sizes)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    slides = []
    for size, kernel, stride, dilation, before, after in zip(
        sizes,
        per_axis("kernel_shape", kernel_shape, rank, 0),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
        strict=True,
    ):
        span = (kernel - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = (size - 1) // stride * stride + span - size
            before, after = split_padding(max(total, 0), auto_pad)
        padded = before + size + after
        stops = (padded - span) // stride + 1
        if ceil_mode and (padded - span) % stride and stops * stride < before + size:
            stops += 1
        if kernel < 1 or stops < 1:
            raise Invalid(
                f"A window of {max(span, 0)} doesn't fit an axis of {padded}, padding included.",
                "invalid_shape",
            )
        # MLX overflows on huge steps, even if they are never taken.
        stride, dilation = min(stride, max(padded, 1)), min(dilation, span)
        slides.append(Slide(size, kernel, stride, dilation, before, after, stops))
    return slides


def spaced(x: mx.array, axis: int, start: int, count: int, step: int = 1) -> mx.array:
    """`count` entries of one axis, as a view."""
    if (start, step, count) == (0, 1, x.shape[axis]):
        return x
    stop = start + (count - 1) * step + 1 if count else start
    return x[(slice(None),) * axis + (slice(start, stop, step if count > 1 else 1),)]


def padded(x: mx.array, slides: Sequence[Slide], value: float = 0) -> mx.array:
    """`x`, with as much padding as the windows reach."""
    widths = [(s.before, max(0, s.reach - s.before - s.size)) for s in slides]
    if not any(map(any, widths)):
        return x
    sizes = [slide.size + sum(width) for slide, width in zip(slides, widths, strict=True)]
    reserve([x.shape[0], *sizes, x.shape[-1]], x.itemsize)
    return mx.pad(x, [(0, 0), *widths, (0, 0)], constant_values=mx.array(value, x.dtype))


def windows(x: mx.array, slides: Sequence[Slide]) -> mx.array:
    """A view of shape [batch, *stops, *kernel, channels], with zeros for padding."""
    wider = padded(x, slides)
    x = mx.contiguous(x) if wider is x else wider
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    moves = [(s.stops, s.stride * step) for s, step in zip(slides, steps[1:], strict=False)]
    taps = [(s.kernel, s.dilation * step) for s, step in zip(slides, steps[1:], strict=False)]
    shape, strides = zip((x.shape[0], steps[0]), *moves, *taps, (x.shape[-1], 1), strict=True)
    return mx.as_strided(x, shape, strides)
