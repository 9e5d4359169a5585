"""An activation of the first input, times the second. In a GPU plan each is one kernel."""

from opmill_ops.backend import mx
from opmill_ops.kernels.activations import Approximation, gelu, relu, sigmoid, silu
from opmill_ops.op import op
from opmill_ops.params import Float, Number


@op("SwiGLU", aliases=("swiglu",))
def silu_mul(gate: Float, value: Float, /, *, alpha: float = 1.0) -> mx.array:
    """silu(gate) * value."""
    return silu(gate, alpha=alpha) * value


@op("GeGLU", aliases=("geglu",))
def gelu_mul(gate: Float, value: Float, /, *, approximate: Approximation = "none") -> mx.array:
    """gelu(gate) * value."""
    return gelu(gate, approximate=approximate) * value


@op(widen=False)
def relu_mul(gate: Number, value: Number, /) -> mx.array:
    """relu(gate) * value."""
    return relu(gate) * value


@op()
def sigmoid_mul(gate: Float, value: Float, /) -> mx.array:
    """sigmoid(gate) * value."""
    return sigmoid(gate) * value
