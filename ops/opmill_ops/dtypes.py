"""Element types, under NumPy's and ml_dtypes' names."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opmill_ops.errors import Invalid, quote, suggest

DType: TypeAlias = np.dtype[Any]

BOOL = ("bool",)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = FLOATS + INTEGERS
ORDINARY = NUMBERS + BOOL
NARROW_INTEGERS = ("int4", "uint4", "int2", "uint2")
NARROW_FLOATS = (
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
NARROW = NARROW_FLOATS + NARROW_INTEGERS

DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in ORDINARY + NARROW
}

# What NumPy, PyTorch, ONNX and Triton print for the same types.
_SPELLINGS = {
    "half": "float16",
    "fp16": "float16",
    "f16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "f32": "float32",
    "double": "float64",
    "fp64": "float64",
    "f64": "float64",
    "long": "int64",
    "bool_": "bool",
    "boolean": "bool",
} | {name.replace("_", ""): name for name in NARROW_FLOATS}


def parse_dtype(spelling: str) -> DType:
    """Read a dtype's name, also as `np.float32`, `torch.float32` or `FP32`."""
    name = spelling.strip().lower().rpartition(".")[2]
    try:
        return DTYPES[_SPELLINGS.get(name, name)]
    except KeyError:
        raise Invalid(
            f"{quote(spelling)} is not a dtype.{suggest(name, DTYPES)}", "unknown_dtype"
        ) from None
