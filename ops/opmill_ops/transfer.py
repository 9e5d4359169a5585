"""Copy values between NumPy and MLX."""

from typing import Any

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, NARROW
from opmill_ops.modes import wait_for
from opmill_ops.tensors import HostArray, HostValue, Quantized
from opmill_ops.values import Narrow, Value, mx_dtype

_BFLOAT16 = DTYPES["bfloat16"]
_NARROW = {DTYPES[name] for name in NARROW}


def to_device(value: HostValue) -> Value:
    """An evaluated copy, which any thread may use."""
    if isinstance(value, np.ndarray):
        if value.dtype in _NARROW:
            return Narrow(mx.array(value.astype(np.float32), mx_dtype(value.dtype)), value.dtype)
        return array_to_device(value)
    if isinstance(value, Quantized):
        values, scale, zero_point = (
            array_to_device(np.asarray(part))
            for part in (value.values, value.scale, value.zero_point)
        )
        return Quantized(values, scale, zero_point, value.axis)
    return None if value is None else [to_device(item) for item in value]


def array_to_device(array: HostArray) -> mx.array:
    """`to_device` for an array of an ordinary dtype."""
    if not array.flags.c_contiguous:
        array = array.copy()
    if array.dtype == _BFLOAT16:
        bits = mx.array(array.view(np.uint16)).view(mx.bfloat16, stream=mx.cpu)
        wait_for([bits])
        return bits
    return mx.array(array, mx_dtype(array.dtype))


def to_host(value: Value) -> Any:
    """The `HostValue` for a value. It shares memory with MLX where it can: don't write to it."""
    if isinstance(value, mx.array):
        if value.dtype == mx.bfloat16:
            return to_host(value.view(mx.uint16)).view(_BFLOAT16)
        # Without this, NumPy would be handed junk if the evaluation failed.
        wait_for([value])
        return np.asarray(value, order="C")
    if isinstance(value, Narrow):
        return to_host(value.values).astype(value.dtype)
    if isinstance(value, Quantized):
        parts = (value.values, value.scale, value.zero_point)
        values, scale, zero_point = map(to_host, parts)
        return Quantized(values, scale, zero_point, value.axis)
    return None if value is None else [to_host(item) for item in value]
