"""Parsed JSON values to arrays, refusing whatever the dtype can't hold."""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from opmill_ops.dtypes import DTYPES, FLOATS, NARROW_FLOATS, DType
from opmill_ops.errors import Invalid, quote
from opmill_ops.tensors import HostArray

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
FLOAT32 = DTYPES["float32"]
FLOAT_DTYPES = frozenset(DTYPES[name] for name in FLOATS + NARROW_FLOATS)
# Some of these saturate, or have no NaN, so a cast hides what they can't hold.
_NARROW_FLOAT_DTYPES = frozenset(DTYPES[name] for name in NARROW_FLOATS)
_EXACT_FLOATS_END = 2**53

# ml_dtypes leaves these untyped.
float_info: Callable[[DType], Any] = ml_dtypes.finfo
integer_info: Callable[[DType], Any] = ml_dtypes.iinfo


def ragged() -> Invalid:
    return Invalid("The data is ragged: give every row the same length and depth.", "ragged_data")


def flatten(data: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The elements of nested lists in row-major order, and their shape."""
    if type(data) is not list:
        return [data], ()
    shape = [len(data)]
    while data and type(data[0]) is list:
        if set(map(type, data)) != {list} or len(set(map(len, data))) != 1:
            raise ragged()
        shape.append(len(data[0]))
        data = list(chain.from_iterable(data))
    return data, tuple(shape)


def to_array(elements: list[Any], dtype: DType) -> HostArray:
    """A flat array of `dtype`."""
    kinds = set(map(type, elements))
    if list in kinds:
        raise ragged()
    if dtype in FLOAT_DTYPES:
        if not kinds <= {float, int}:
            elements = [_as_float(element, dtype) for element in elements]
        if dtype is FLOAT32:
            with suppress(OverflowError):  # quicker for a few values than checking an array
                return np.frombuffer(struct.pack(f"<{len(elements)}f", *elements), dtype)
        return narrow_floats(np.frombuffer(struct.pack(f"{len(elements)}d", *elements)), dtype)
    if not kinds <= ({int, bool} if dtype.kind == "b" else {int}):
        elements = [_as_integer(element, dtype) for element in elements]
    if elements:
        check_integer_range(min(elements), max(elements), dtype)
    return np.array(elements, dtype)


def narrow_floats(wide: HostArray, dtype: DType) -> HostArray:
    """Round float64 values to `dtype`."""
    with np.errstate(all="ignore"):
        rounded = wide.astype(dtype)
        if dtype not in _NARROW_FLOAT_DTYPES and np.isfinite(rounded).all():
            return rounded
        lost = (np.isnan(wide) != np.isnan(rounded)) | (np.isinf(wide) != np.isinf(rounded))
    if dtype in _NARROW_FLOAT_DTYPES:
        lost |= np.isfinite(wide) & (np.abs(wide) > float(float_info(dtype).max))
    if lost.any():
        raise _misfit(float(wide[lost][0]), dtype, "Choose a dtype with a wider range.")
    return rounded


def check_integer_range(smallest: int, largest: int, dtype: DType) -> None:
    low, high = _integer_range(dtype)
    if smallest < low or largest > high:
        value = smallest if smallest < low else largest
        raise _misfit(value, dtype, f"Its range is {low} to {high}.")


@cache
def _integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    info = integer_info(dtype)
    return int(info.min), int(info.max)


def _as_float(element: Any, dtype: DType) -> Any:
    if type(element) in (float, int):
        return element
    if type(element) is str and element in NON_FINITE:
        return NON_FINITE[element]
    raise _not_a_number(element, dtype)


def _as_integer(element: Any, dtype: DType) -> int:
    if type(element) is int or (type(element) is bool and dtype.kind == "b"):
        return element
    if type(element) is not float:
        raise _not_a_number(element, dtype)
    if not element.is_integer():
        raise _misfit(element, dtype, "Send whole numbers, or choose a float dtype.")
    if abs(element) >= _EXACT_FLOATS_END:
        raise _misfit(element, dtype, "Write large integers in full, with no point or exponent.")
    return int(element)


def _not_a_number(element: Any, dtype: DType) -> Invalid:
    if type(element) is bool:
        return _misfit(str(element).lower(), dtype, 'Send numbers, or set "dtype" to "bool".')
    if type(element) is str:
        return _misfit(f"the string {quote(element)}", dtype, "Send numbers without quotes.")
    if element is None:
        return _misfit("null", dtype, 'Send a number, or "NaN" for a missing float.')
    return _misfit("an object", dtype, "Send numbers.")


def _misfit(value: object, dtype: DType, advice: str) -> Invalid:
    return Invalid(f"{dtype.name} can't hold {value}. {advice}", "invalid_value")
