"""Requests and replies of the Open Inference Protocol."""

import json

import numpy as np

from opmill_ops.dtypes import parse_dtype

LENGTH = "Inference-Header-Content-Length"
_DATATYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}


def request(inputs, binary):
    """The body and its headers."""
    tensors = [
        {
            "name": name,
            "datatype": _DATATYPES.get(array.dtype.name, array.dtype.name.upper()),
            "shape": array.shape,
        }
        | (
            {"parameters": {"binary_data_size": array.nbytes}}
            if binary
            else {"data": array.reshape(-1).tolist()}
        )
        for name, array in inputs.items()
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": binary}}).encode()
    tail = b"".join(array.tobytes() for array in inputs.values() if binary)
    return head + tail, {LENGTH: str(len(head))}


def outputs(response):
    """The one output, by name."""
    content = response.read()
    length = int(response.headers.get(LENGTH, len(content)))
    (output,) = json.loads(content[:length])["outputs"]
    dtype = parse_dtype(output["datatype"])
    is_listed = "data" in output
    flat = np.array(output["data"], dtype) if is_listed else np.frombuffer(content[length:], dtype)
    return {output["name"]: flat.reshape(output["shape"])}
