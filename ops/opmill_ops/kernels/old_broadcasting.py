"""Before opset 7, a second input was lined up with the first at `axis`, and not at its end."""

from collections.abc import Callable
from inspect import get_annotations

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.activations import prelu
from opmill_ops.kernels.arithmetic import add, div, mul, pow_, sub
from opmill_ops.kernels.axes import along, resolve_axis
from opmill_ops.kernels.logic import equal, greater, less, logical_and, logical_or, logical_xor
from opmill_ops.op import op, op_of
from opmill_ops.params import Float


def _register_old_form(kernel: Callable[[mx.array, mx.array], mx.array]) -> None:
    def old_form(
        a: mx.array, b: mx.array, /, *, broadcast: bool = False, axis: int | None = None
    ) -> mx.array:
        if broadcast and axis is not None:
            trailing = a.ndim - resolve_axis(axis, a.ndim) - b.ndim
            if trailing < 0:
                raise Invalid(f"The second input doesn't fit the first from axis {axis} on.")
            b = b.reshape(b.shape + (1,) * trailing)
        return kernel(a, b)

    new = op_of(kernel)
    old_form.__name__ = f"{new.name}_v6"
    old_form.__annotations__.update(zip("ab", get_annotations(kernel).values(), strict=False))
    op(*new.onnx, until=6, pipeline=False, widen=new.widen, cpu_for=new.cpu_for)(old_form)


for _kernel in (
    add,
    sub,
    mul,
    div,
    pow_,
    equal,
    greater,
    less,
    logical_and,
    logical_or,
    logical_xor,
):
    _register_old_form(_kernel)


@op("PRelu", until=6, pipeline=False)
def prelu_v6(x: Float, slope: Float, /) -> mx.array:
    """A vector of slopes has one for each channel."""
    per_channel = slope.ndim == 1 and x.shape[1:2] == slope.shape
    return prelu(x, along(slope, 1, x.ndim) if per_channel else slope)
