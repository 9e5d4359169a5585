"""Tensors in opmill's JSON form, which the LitServe peers speak too. Needs little installed."""

import json
from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray


def write_tensor(array: NDArray[Any], encoding: str) -> dict[str, Any]:
    values: dict[str, Any] = (
        {"base64": pybase64.b64encode_as_string(array.tobytes())}
        if encoding == "base64"
        else {"data": array.tolist()}
    )
    return {"dtype": array.dtype.name, "shape": array.shape, **values}


def read_tensor(tensor: dict[str, Any]) -> NDArray[Any]:
    if "base64" in tensor:
        raw = pybase64.b64decode_as_bytearray(tensor["base64"], validate=True)
        return np.frombuffer(raw, tensor["dtype"]).reshape(tensor["shape"])
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def write_run(inputs: dict[str, NDArray[Any]], encoding: str, **fields: Any) -> bytes:
    tensors = {name: write_tensor(array, encoding) for name, array in inputs.items()}
    return json.dumps({"inputs": tensors, **fields}).encode()


def read_output(body: bytes, headers: object = None) -> NDArray[Any]:
    return read_tensor(json.loads(body)["outputs"]["output"])
