"""The gradients of activations, as steps of their own."""

from collections.abc import Callable
from functools import partial

from opmill_ops.backend import mx
from opmill_ops.kernels.activations import Approximation, gelu, relu
from opmill_ops.kernels.branches import differentiating
from opmill_ops.op import op
from opmill_ops.params import Float


@op()
def relu_backward(x: Float, grad: Float, /) -> mx.array:
    """The gradient at relu's input `x`, given the gradient at its output."""
    return _pull_back(relu, x, grad)


@op()
def gelu_backward(x: Float, grad: Float, /, *, approximate: Approximation = "none") -> mx.array:
    """The gradient at gelu's input `x`, given the gradient at its output."""
    # Scaled last, since autodiff's own terms would give inf - inf for an infinite gradient.
    return _pull_back(partial(gelu, approximate=approximate), x, mx.array(1, x.dtype)) * grad


def _pull_back(activation: Callable[[mx.array], mx.array], x: mx.array, grad: mx.array) -> mx.array:
    x, grad = mx.broadcast_arrays(x, grad)
    with differentiating():
        return mx.vjp(activation, [x], [grad])[1][0]
