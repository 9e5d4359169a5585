"""What flows along a graph's edges."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, NARROW_FLOATS, NARROW_INTEGERS, ORDINARY, DType
from opmill_ops.modes import wait_for
from opmill_ops.tensors import Quantized


@dataclass(frozen=True)
class Narrow:
    """A tensor of a type that MLX lacks, held exactly in the type that `mx_dtype` gives."""

    values: mx.array
    dtype: DType


# A list is a sequence, and None is an empty optional.
Value: TypeAlias = mx.array | Narrow | Quantized[mx.array] | list["Value"] | None

_ORDINARY: dict[str, mx.Dtype] = {
    name: mx.bool_ if name == "bool" else getattr(mx, name) for name in ORDINARY
}
_CARRIERS = dict.fromkeys(NARROW_FLOATS, mx.float32) | {
    name: mx.uint8 if name.startswith("u") else mx.int8 for name in NARROW_INTEGERS
}
_MX_DTYPES = {DTYPES[name]: dtype for name, dtype in (_ORDINARY | _CARRIERS).items()}
_DTYPES = {dtype: DTYPES[name] for name, dtype in _ORDINARY.items()}
_NAMES = {dtype: name for name, dtype in _ORDINARY.items()}


def mx_dtype(dtype: DType) -> mx.Dtype:
    """The MLX type that is `dtype`, or that carries it if it is narrow."""
    return _MX_DTYPES[dtype]


def dtype_of(tensor: mx.array | Narrow) -> DType:
    return tensor.dtype if isinstance(tensor, Narrow) else _DTYPES[tensor.dtype]


def type_name(value: Value) -> str:
    """A tensor's dtype, or what else the value is."""
    if isinstance(value, mx.array):
        return _NAMES[value.dtype]
    if isinstance(value, Narrow):
        return value.dtype.name
    if isinstance(value, Quantized):
        return "a quantized tensor"
    return "an empty optional" if value is None else "a sequence"


def typed(values: mx.array, dtype: DType) -> mx.array | Narrow:
    """Values that `dtype` holds exactly, as a tensor of that type."""
    values = values.astype(mx_dtype(dtype))
    return values if _DTYPES[values.dtype] == dtype else Narrow(values, dtype)


def arrays_in(values: Iterable[Value]) -> list[mx.array]:
    arrays: list[mx.array] = []
    for value in values:
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, Narrow):
            arrays.append(value.values)
        elif isinstance(value, Quantized):
            arrays += (value.values, value.scale, value.zero_point)
        elif value is not None:
            arrays += arrays_in(value)
    return arrays


def evaluate(values: Iterable[Value], *, wait: bool = True) -> None:
    """Compute these, or start to. MLX would join float64 and GPU results on the GPU, and raise."""
    arrays = arrays_in(values)
    if doubles := [array for array in arrays if array.dtype == mx.float64]:
        wait_for([array for array in arrays if array.dtype != mx.float64], finished=wait)
        arrays = doubles
    wait_for(arrays, finished=wait)


def layout_of(value: Value) -> Hashable:
    """All about a value but its elements."""
    if isinstance(value, mx.array):
        return value.dtype, value.shape
    if isinstance(value, Narrow):
        return Narrow, value.dtype, value.values.shape
    if isinstance(value, Quantized):
        return Quantized, value.axis, layout_of(value.values)
    return None if value is None else (list, *map(layout_of, value))


def assemble(layout: Any, arrays: Iterator[mx.array]) -> Value:
    """Undo `arrays_in`. Only the layout's structure counts: the arrays may have any shape."""
    if layout is None:
        return None
    kind = layout[0]
    if kind is Narrow:
        return Narrow(next(arrays), layout[1])
    if kind is Quantized:
        return Quantized(next(arrays), next(arrays), next(arrays), layout[1])
    if kind is list:
        return [assemble(item, arrays) for item in layout[1:]]
    return next(arrays)


def map_arrays(function: Callable[[mx.array], mx.array], value: Value) -> Value:
    if isinstance(value, mx.array):
        return function(value)
    return assemble(layout_of(value), map(function, arrays_in([value])))


def extent(shape: Iterable[int]) -> int:
    """Elements for budgeting, in Python ints, since MLX's own count can wrap.

    An empty axis counts as one, because shape [2**30, 0] still costs 2**30 lists in a reply.
    """
    return math.prod([size or 1 for size in shape])


def bytes_in(values: Iterable[Value]) -> int:
    return sum([extent(array.shape) * array.itemsize for array in arrays_in(values)])
