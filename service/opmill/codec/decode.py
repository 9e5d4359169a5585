"""The wire's tensors to arrays."""

import math
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
import pybase64
from pydantic import Field, NonNegativeInt, WithJsonSchema, model_validator

from opmill.codec import elements
from opmill.codec.array_text import ArrayText
from opmill.codec.elements import FLOAT32
from opmill.validation import Items, Schema, validate
from opmill_ops.dtypes import DTYPES, NARROW_FLOATS, NARROW_INTEGERS, DType, parse_dtype
from opmill_ops.errors import Invalid, OpmillError
from opmill_ops.limits import Limits
from opmill_ops.tensors import HostArray, HostTensor, HostValue, Quantized

_DEFAULT_LIMITS = Limits()
_MAX_ELEMENTS = 2**31 - 1
_MAX_BARE_SEQUENCE_BYTES = 4 << 20  # such a one is parsed in one piece
# Types of less than a byte travel one to a byte, in its low bits.
_BITS = (
    {DTYPES["bool"]: 1}
    | {DTYPES[name]: elements.integer_info(DTYPES[name]).bits for name in NARROW_INTEGERS}
    | {DTYPES[name]: elements.float_info(DTYPES[name]).bits for name in NARROW_FLOATS}
)

# The codec checks these in bulk; pydantic would visit every element.
Data = Annotated[Any, WithJsonSchema({"type": ["array", "number", "boolean", "string", "null"]})]
Base64 = Annotated[Any, WithJsonSchema({"type": ["string", "null"], "contentEncoding": "base64"})]
Numbers = Annotated[Any, WithJsonSchema({"type": ["number", "array"], "items": {"type": "number"}})]


class Quantization(Schema):
    """The integers stand for `(data - zero_point) * scale`."""

    scale: Numbers = Field(description="One number, or one for each index along `axis`.")
    zero_point: Numbers = 0
    axis: int | None = None


class Tensor(Schema):
    """Elements in `data` or in `base64`. A bare array or number is short for `{"data": ...}`."""

    dtype: str | None = Field(
        None,
        description=f"One of {', '.join(DTYPES)}. "
        "By default the model's declared type, or float32 in a pipeline.",
    )
    shape: Items[NonNegativeInt] | None = Field(None, description="Optional beside `data`.")
    data: Data = Field(
        None, description='Nested or flat. "NaN", "Infinity" and "-Infinity" are numbers.'
    )
    base64: Base64 = Field(None, description="Little-endian and row-major.")
    quantization: Quantization | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_data(cls, value: Any) -> Any:
        return value if type(value) is dict else {"data": value}


def decode_value(
    tensor: Tensor | None,
    dtype: DType | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    sequence: bool = False,
) -> HostValue:
    """A tensor, a sequence (a list of tensors) or an empty optional (null)."""
    if tensor is None:
        return None
    items = tensor.data
    if not sequence and not (type(items) is list and items and type(items[0]) is dict):
        return decode_tensor(tensor, dtype, limits)
    if isinstance(items, ArrayText):
        if items.end - items.start > _MAX_BARE_SEQUENCE_BYTES:
            raise Invalid('In so long a sequence, send each tensor as {"data": ...}.')
        items = items.parse()
    if type(items) is not list or tensor.model_fields_set != {"data"}:
        raise Invalid("Send a sequence as a JSON list of tensors.", "invalid_tensor")
    decoded = [decode_tensor(validate(Tensor, item), dtype, limits) for item in items]
    arrays = [array for array in decoded if isinstance(array, np.ndarray)]
    if len(arrays) < len(decoded) or len({array.dtype for array in arrays}) > 1:
        raise Invalid("A sequence takes unquantized tensors of one dtype.", "invalid_tensor")
    return arrays


def decode_tensor(
    tensor: Tensor, dtype: DType | None = None, limits: Limits = _DEFAULT_LIMITS
) -> HostTensor:
    """`dtype` is the type of a tensor that names none; float32 if that is None too."""
    if tensor.dtype is not None:
        dtype = parse_dtype(tensor.dtype)
    elif dtype is None:
        dtype = FLOAT32
    if (tensor.data is None) == (tensor.base64 is None):
        raise Invalid('Give a tensor either "data" or "base64".', "invalid_tensor")
    if tensor.base64 is None:
        array = decode_data(tensor.data, dtype, tensor.shape, limits)
    elif tensor.shape is None:
        raise Invalid('Give a "shape" beside "base64".', "invalid_tensor")
    else:
        array = decode_bytes(_unbase64(tensor.base64), dtype, tensor.shape, limits)
    return array if tensor.quantization is None else _quantized(array, tensor.quantization)


def decode_data(
    data: Any, dtype: DType, shape: list[int] | None = None, limits: Limits = _DEFAULT_LIMITS
) -> HostArray:
    """Nested or flat elements, as `read_json` gives them."""
    if isinstance(data, ArrayText):
        flat, nesting = data.read(dtype)
    else:
        values, nesting = elements.flatten(data)
        flat = elements.to_array(values, dtype)
    limits.check("max_rank", len(nesting), "The data has rank {}")
    if shape is None:
        return flat.reshape(nesting)
    if (size := _count_elements(shape, limits)) != flat.size:
        raise Invalid(
            f"Shape {shape} takes {size:,} values, but the data has {flat.size:,}.",
            "shape_mismatch",
        )
    # Nesting stops at an empty axis.
    if len(nesting) > 1 and nesting != tuple(shape if size else shape[: len(nesting)]):
        raise Invalid(
            f"The shape is {shape}, but the data is nested as {list(nesting)}.", "shape_mismatch"
        )
    return flat.reshape(shape)


def decode_bytes(
    raw: bytes | memoryview, dtype: DType, shape: list[int], limits: Limits = _DEFAULT_LIMITS
) -> HostArray:
    """Little-endian, row-major bytes. The array shares their memory."""
    if (needed := _count_elements(shape, limits) * dtype.itemsize) != len(raw):
        raise Invalid(
            f"Shape {shape} of {dtype.name} takes {needed:,} bytes, but {len(raw):,} were sent.",
            "shape_mismatch",
        )
    if (
        dtype in _BITS
        and needed
        and np.frombuffer(raw, np.uint8).max() >= (end := 1 << _BITS[dtype])
    ):
        raise Invalid(
            f"Send {dtype.name} as one byte for each element, from 0 to {end - 1}.", "invalid_value"
        )
    return np.frombuffer(raw, dtype).reshape(shape)


def _count_elements(shape: list[int], limits: Limits) -> int:
    limits.check("max_rank", len(shape), "The shape has rank {}")
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise Invalid(
            f"Shape {shape} is too large: a tensor has at most {_MAX_ELEMENTS:,} elements.",
            "shape_mismatch",
        )
    return math.prod(shape)


def _unbase64(text: Any) -> bytes:
    if isinstance(text, str | memoryview):
        with suppress(ValueError):
            return pybase64.b64decode(text, validate=True)
        wrapped = text.encode() if isinstance(text, str) else bytes(text)
        with suppress(ValueError):
            return pybase64.b64decode(wrapped.translate(None, b" \t\r\n"), validate=True)
    raise Invalid(
        '"base64" must be a string of A-Z, a-z, 0-9, + and /, padded with = to a multiple of '
        "four characters.",
        "invalid_base64",
    )


def _quantized(values: HostArray, parameters: Quantization) -> Quantized[HostArray]:
    def refuse(detail: str) -> Invalid:
        return Invalid(detail, "invalid_quantization")

    if values.dtype not in (np.int8, np.uint8):
        raise refuse(f'A quantized tensor\'s "dtype" is int8 or uint8, not {values.dtype.name}.')
    try:
        scale = decode_data(parameters.scale, FLOAT32)
        zero_point = decode_data(parameters.zero_point, values.dtype)
    except OpmillError as error:
        raise refuse(f'In "quantization": {error.detail}') from None
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise refuse('"scale" must be positive and finite.')
    axis, shape = parameters.axis, tuple[int, ...]()
    if axis is not None:
        if not -values.ndim <= axis < values.ndim:
            raise refuse(f'"axis" {axis} is out of range for a tensor of rank {values.ndim}.')
        axis %= values.ndim
        shape = (values.shape[axis],)
    if scale.shape not in ((), shape) or zero_point.shape not in ((), shape):
        raise refuse(
            'Give "scale" and "zero_point" as numbers, or as lists with "axis" and one entry '
            "for each index along it."
        )
    return Quantized(values, np.full(shape, scale), np.full(shape, zero_point), axis)
