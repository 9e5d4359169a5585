"""What an op is timed against: the plain MLX call, or else ONNX Runtime's node."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import defs, helper, numpy_helper

from opmill_ops.backend import mx
from opmill_ops.modes import on_device
from opmill_ops.op import Op

# `mlx.nn` must not load MLX before the backend has.
from mlx import nn  # isort: skip  # noqa: TID251

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

Peer = Callable[[], Any]
# The newest that ONNX Runtime loads, and one for the ops that it has only in an older version.
OPSET, OLD_OPSET = 28, 21

_IN_CORE = """abs ceil floor round sign reciprocal square sqrt rsqrt exp expm1 log log1p erf sin cos
tan sinh cosh tanh sigmoid maximum minimum matmul equal not_equal greater greater_equal less
less_equal isnan isinf where logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor
clip cumsum cumprod sort argsort transpose reshape zeros ones squeeze flip
sum mean max min logsumexp"""
_IN_NN = (
    "relu leaky_relu elu selu celu softplus softsign log_sigmoid silu mish gelu prelu log_softmax"
)
_RENAMED = {
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"},
    **{"neg": "negative", "mod": "remainder", "bitwise_not": "bitwise_invert"},
    **{"add_n": "add", "logical_xor": "not_equal", "unpack_weights": "dequantize"},
}


def _windowed(
    layer: Any, x: mx.array, kernel_shape: Any, strides: Any = 1, pads: Any = (0,)
) -> Any:
    return mx.moveaxis(layer(kernel_shape, strides, pads[0])(mx.moveaxis(x, 1, -1)), -1, 1)


def _convolved(function: Any, x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    x, weight = mx.moveaxis(x, 1, -1), mx.moveaxis(weight, 1, -1)
    return mx.moveaxis(function(x, weight, **options) + bias, -1, 1)


# Each takes the step's tensors and attributes.
PLAIN_MLX: dict[str, Callable[..., Any]] = {
    **{name: getattr(mx, name) for name in _IN_CORE.split()},
    **{name: getattr(nn, name) for name in _IN_NN.split()},
    **{name: getattr(mx, other) for name, other in _RENAMED.items()},
    "arange": lambda limit: mx.arange(limit),
    "argmax": lambda x: mx.argmax(x, 0),
    "argmin": lambda x: mx.argmin(x, 0),
    "attention": lambda q, k, v, is_causal: mx.fast.scaled_dot_product_attention(
        q, k, v, scale=q.shape[-1] ** -0.5, mask="causal"
    ),
    "cast": lambda x, to: x.astype(getattr(mx, to)),
    "concat": lambda *xs: mx.concatenate(xs),
    "conv": lambda *tensors, pads: _convolved(mx.conv2d, *tensors, padding=tuple(pads[:2])),
    "conv_transpose": lambda x, weight, bias, strides: _convolved(
        mx.conv_transpose2d, x, weight.swapaxes(0, 1), bias, stride=tuple(strides)
    ),
    "einsum": lambda *xs, equation: mx.einsum(equation, *xs),
    "expand": mx.broadcast_to,
    "gather": lambda x, indices: mx.take(x, indices, 0),
    "gather_elements": lambda x, indices: mx.take_along_axis(x, indices, 0),
    "gelu_backward": lambda x, grad: mx.vjp(nn.gelu, [x], [grad])[1][0],
    "gelu_mul": lambda gate, value: nn.gelu(gate) * value,
    "gemm": lambda a, b, c: mx.addmm(c, a, b),
    "hard_swish": nn.hardswish,
    "identity": lambda x: x,
    "layer_norm": lambda x, scale, bias: mx.fast.layer_norm(x, scale, bias, 1e-5),
    "max_pool": partial(_windowed, nn.MaxPool2d),
    "logcumsumexp": lambda x: mx.logcumsumexp(x, 0),
    "one_hot": lambda indices, depth: (indices[:, None] == mx.arange(depth)).astype(mx.float32),
    "pad": lambda x, pads, constant_value: mx.pad(
        x, [*zip(pads[:2], pads[2:], strict=True)], constant_values=constant_value
    ),
    "prod": lambda x, axes=None: mx.prod(x, axes),
    "constant_of_shape": mx.zeros,
    "model": lambda a, b, name: a + b,
    "pack_weights": lambda matrix: mx.quantize(matrix)[0],
    "quantized_matmul": mx.quantized_matmul,
    "random_normal": lambda shape: mx.random.normal(shape),
    "random_uniform": lambda shape: mx.random.uniform(shape=shape),
    "relu_backward": lambda x, grad: mx.vjp(nn.relu, [x], [grad])[1][0],
    "relu_mul": lambda gate, value: nn.relu(gate) * value,
    "rms_norm": lambda x, scale: mx.fast.rms_norm(x, scale, 1e-5),
    "scatter_elements": lambda x, indices, updates: mx.put_along_axis(x, indices, updates, 0),
    "sigmoid_mul": lambda gate, value: mx.sigmoid(gate) * value,
    "silu_mul": lambda gate, value: nn.silu(gate) * value,
    "softmax": lambda x: mx.softmax(x, -1),
    "stack": lambda *xs: mx.stack(xs),
    "swap_axes": lambda x: mx.swapaxes(x, -1, -2),
    "tile": lambda x, repeats: mx.tile(x, repeats),
    "topk": lambda x, k: mx.sort(mx.topk(x, k))[:, ::-1],
    "trilu": mx.triu,
}


def plain_mlx(op: Op, inputs: dict[str, Any], step: dict[str, Any], device: str) -> Peer:
    """From host arrays to a host array, as a run goes."""
    function = PLAIN_MLX[op.name]

    def call() -> Any:
        with on_device(device == "gpu"):
            result = mx.contiguous(function(*map(mx.array, inputs.values()), **step["attrs"]))
            mx.eval(result)
        return np.asarray(result)

    return call


def onnx_runtime_node(op: Op, inputs: dict[str, Any], step: dict[str, Any]) -> Peer | None:
    """The step as one node on the CPU, if ONNX Runtime has it."""
    domain, _, kind = op.onnx[0].rpartition(".") if op.onnx else ("", "", "")
    if not (domain or defs.has(kind, OPSET)):
        return None
    sources, attrs = [name or "" for name in step["inputs"]], dict(step["attrs"])
    slots = op.onnx_inputs or ()
    if not domain:
        schema = defs.get_schema(kind, OPSET)
        slots = tuple(parameter.name for parameter in schema.inputs)
        attrs = {n: v for n, v in attrs.items() if n in slots or n in schema.attributes}
        if "keepdims" in schema.attributes:
            attrs["keepdims"] = op.attr_params["keepdims"].default
    # The op's own reading turns a 1 into 1.0 where it is a float.
    attrs = {name: op.attr_params[name].read(value) for name, value in attrs.items()}
    for name in attrs.keys() & {"to", "dtype"}:
        attrs[name] = helper.np_dtype_to_tensor_dtype(attrs[name])
    constants = []
    for position, slot in enumerate(slots):
        if slot in attrs:
            sources += [""] * (position - len(sources))
            sources.insert(position, slot)
            value = np.asarray(attrs.pop(slot))
            dtype = np.float32 if value.dtype.kind == "f" else np.int32 if domain else np.int64
            constants.append(numpy_helper.from_array(value.astype(dtype), slot))
    outputs = [f"y{index}" for index in range(2 if op.name == "embed_layer_norm" else op.results)]
    node = helper.make_node(kind, sources, outputs, domain=domain, **attrs)
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph([node], kind, list(map(_port, inputs.items())), results, constants)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Its idle threads would take cores from the next measurement.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for opset in (OPSET, OLD_OPSET):
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        with suppress(onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
            run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
            return partial(lambda run: run(None, inputs)[0], run)
    return None


def _port(item: tuple[str, Any]) -> Any:
    name, value = item
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, 1, None)
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, value.shape)
