"""Annotations with which kernels declare what they take.

Tensor parameters that have the same annotation must have the same dtype; `Own[Float]` frees one
from that. `Float` and `Number` parameters reach the kernel as float32 if they were halves.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from onnx import helper
from pydantic import Field, PlainValidator, WithJsonSchema

from opmill_ops.backend import mx
from opmill_ops.dtypes import (
    BOOL,
    DTYPES,
    FLOATS,
    INTEGERS,
    NARROW,
    NUMBERS,
    ORDINARY,
    DType,
    parse_dtype,
)
from opmill_ops.errors import Invalid
from opmill_ops.values import Value


@dataclass(frozen=True, eq=False)
class Takes:
    """The dtypes of a tensor parameter."""

    dtypes: tuple[str, ...]
    # Halves are computed in float32, and the results rounded once.
    widens: bool = False
    # The value is passed as it is: narrow, quantized, a sequence or an empty optional.
    raw: bool = False


UNTIED = object()
_T = TypeVar("_T")
Own: TypeAlias = Annotated[_T, UNTIED]

Float: TypeAlias = Annotated[mx.array, Takes(FLOATS, widens=True)]
Number: TypeAlias = Annotated[mx.array, Takes(NUMBERS, widens=True)]
Integer: TypeAlias = Annotated[mx.array, Takes(INTEGERS)]
Index: TypeAlias = Annotated[mx.array, Takes(INTEGERS), UNTIED]
Bool: TypeAlias = Annotated[mx.array, Takes(BOOL)]
Tensor: TypeAlias = Annotated[mx.array, Takes(ORDINARY)]
# For ops that only move elements: a narrow tensor arrives in its carrier type, and is restored.
Movable: TypeAlias = Annotated[mx.array, Takes(ORDINARY + NARROW)]
Anything: TypeAlias = Annotated[Value, Takes(ORDINARY + NARROW, raw=True)]


class Body(Protocol):
    """A subgraph attribute, bound to the outer values that it reads."""

    @property
    def graph(self) -> Any: ...

    def __call__(self, *inputs: Value) -> list[Value]: ...


def _read_dtype(value: object) -> DType:
    if isinstance(value, np.dtype):
        return value
    if isinstance(value, str):
        return parse_dtype(value)
    if isinstance(value, int) and value in helper.get_all_tensor_dtypes():
        return parse_dtype(helper.tensor_dtype_to_np_dtype(value).name.replace("object", "string"))
    raise Invalid("Give a dtype's name, such as 'float32'.", "unknown_dtype")


def _read_array(value: object) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray):
        return value
    # NumPy would take null for NaN.
    with suppress(TypeError, ValueError, ArithmeticError), np.errstate(over="raise"):
        if None not in np.asarray(value, object):
            return np.asarray(value, np.float32)
    raise ValueError("give a number that float32 holds, or a list of them")


# A dtype's name in a pipeline, or its number in ONNX.
DTypeAttr: TypeAlias = Annotated[
    DType, PlainValidator(_read_dtype), WithJsonSchema({"type": "string", "enum": list(DTYPES)})
]
# An ONNX tensor attribute or host input with its dtype, or float32 numbers in a pipeline.
ArrayAttr: TypeAlias = Annotated[
    np.ndarray[Any, Any], PlainValidator(_read_array), WithJsonSchema({"type": ["number", "array"]})
]
# MLX holds dimensions in 32 bits.
Size: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
Positive: TypeAlias = Annotated[int, Field(gt=0, lt=2**31)]
