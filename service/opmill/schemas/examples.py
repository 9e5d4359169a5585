"""The examples on the docs page. Tried from the top down, each succeeds."""

from typing import Any

MODEL_NAME = "classifier"

_LAYER = {
    "inputs": {"x": [[1, -2]], "w": [[1, 0], [0, 1]]},
    "steps": [
        {"op": "matmul", "inputs": ["x", "w"]},
        {"op": "leaky_relu", "attrs": {"alpha": 0.1}, "outputs": ["hidden"]},
        {"op": "mul", "inputs": ["_", 2]},
        "softmax",
    ],
}

RUN: dict[str, Any] = {
    "A layer and a softmax": _LAYER | {"outputs": ["hidden", "output"]},
    "float16 as base64": {
        "inputs": {"x": {"dtype": "float16", "shape": [2], "base64": "ADwAQA=="}},
        "steps": ["neg"],
    },
    "Gradients": {
        "inputs": {"x": [-1, 0, 1]},
        "steps": ["gelu"],
        "gradients": {"of": "output", "wrt": ["x"]},
    },
    "A quantized tensor": {
        "inputs": {
            "q": {
                "dtype": "int8",
                "data": [[1, 2], [3, 4]],
                "quantization": {"scale": 0.5, "zero_point": 1},
            }
        },
        "steps": ["transpose", "dequantize"],
    },
    "A profile": _LAYER | {"profile": True},
}
BATCH: dict[str, Any] = {
    "Two runs": {
        "requests": [
            {"inputs": {"x": [1, -2]}, "steps": ["relu"]},
            {"inputs": {"x": [[1, 2], [3, 4]]}, "steps": ["sum"]},
        ]
    }
}
STREAM: dict[str, Any] = {"Four steps": _LAYER}
SAVED_PIPELINE: dict[str, Any] = {
    "A pipeline with its weights": {
        "inputs": {"x": {"dtype": "float32", "shape": ["batch", 2]}},
        "constants": {"w": [[1, 0, -1], [0, 1, -1]]},
        "steps": [{"op": "matmul", "inputs": ["x", "w"]}, "softmax"],
    }
}
MODEL_RUN: dict[str, Any] = {"Two rows": {"inputs": {"x": [[1, -2], [0.5, 3]]}}}
_ROWS = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, -2, 0.5, 3]}
INFER: dict[str, Any] = {
    "Two rows": {"inputs": [_ROWS]},
    "The two best classes": {
        "inputs": [_ROWS],
        "outputs": [{"name": "output", "parameters": {"classification": 2}}],
    },
}


def onnx_file() -> bytes:
    """A model for the file pickers, which takes MODEL_RUN's input."""
    from onnx import parser  # slow to import, and wanted only here

    text = """
        <ir_version: 10, opset_import: ["" : 21]>
        classifier (float[batch, 2] x) => (float[batch, 3] output)
        <float[2, 3] w = {1, 0, -1, 0, 1, -1}>
        { logits = MatMul(x, w)  output = Softmax(logits) }
    """
    return bytes(parser.parse_model(text).SerializeToString())
