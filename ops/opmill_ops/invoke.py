"""Call a kernel, under the rules that all of them share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, FLOATS, NUMBERS, ORDINARY
from opmill_ops.errors import Invalid, quote
from opmill_ops.graph import Inline
from opmill_ops.op import Op
from opmill_ops.signature import TensorParam
from opmill_ops.tensors import Quantized
from opmill_ops.trace import Mode, Trace, off_gpu, variable
from opmill_ops.transfer import array_to_device
from opmill_ops.values import Narrow, Value, arrays_in, type_name

_HALVES = (mx.float16, mx.bfloat16)
_MLX_PREFIX = re.compile(r"^\[[\w:.]+\]\s*")


def invoke(
    op: Op, arguments: Sequence[Value | Inline], attrs: Mapping[str, Any], trace: Trace
) -> tuple[Value, ...]:
    if op.forwards:
        return _as_tuple(op.kernel(*_with_numbers(op, arguments, trace), **attrs))
    try:
        if _leaves_gpu(op, arguments, attrs, trace):
            with off_gpu(_arrays(arguments)):
                return _call(op, arguments, attrs, trace)
        return _call(op, arguments, attrs, trace)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        reason = _MLX_PREFIX.sub("", str(error))[:300].rstrip(". ")
        raise Invalid(f"{_describe(op, arguments)}: {reason}.", "invalid_shape") from error
    except (TypeError, OverflowError) as error:
        detail = f"{_describe(op, arguments)}: an attribute or a dimension is out of range."
        raise Invalid(detail, "invalid_attribute") from error


def check_dtypes(op: Op, names: Sequence[str | None]) -> None:
    """Hold the types of a node's inputs, where given, against the op's declaration."""
    tied: dict[object, str] = {}
    for position, name in enumerate(names):
        if name is None or (param := op.param_at(position)).takes.raw:
            continue
        if name not in param.dtypes:
            raise Invalid(
                f"{op.name} takes {_in_words(param.dtypes)} as {quote(param.name)}, not {name}. "
                + ("Dequantize it first." if "quantized" in name else "Cast it first."),
                "wrong_dtype",
            )
        if param.tied and (first := tied.setdefault(param.takes, name)) != name:
            raise Invalid(
                f"{op.name} needs inputs of one dtype, but got {first} and {name}. Cast one.",
                "wrong_dtype",
            )


def chosen_dtype(attrs: Mapping[str, Any]) -> str | None:
    """The dtype that an attribute gives a node's result, as a cast's `to` does."""
    for attr in attrs.values():
        if isinstance(attr, np.dtype | np.ndarray):
            return str(attr.dtype if isinstance(attr, np.ndarray) else attr)
    return None


def _call(
    op: Op, arguments: Sequence[Value | Inline], attrs: Mapping[str, Any], trace: Trace
) -> tuple[Value, ...]:
    for position, argument in enumerate(arguments):
        if argument is None and not ((param := op.param_at(position)).optional or param.takes.raw):
            detail = f"{op.name} needs a tensor as {quote(param.name)}, not an empty optional."
            raise Invalid(detail, "wrong_dtype")
    if op.quantized and isinstance(arguments[0], Quantized):
        check_dtypes(op, [None, *map(_type_of, arguments[1:])])
        return _as_tuple(op.quantized(*_with_numbers(op, arguments, trace), **attrs))
    check_dtypes(op, [_type_of(argument) for argument in arguments])
    widen = op.widen is True or (op.widen == "cpu" and not trace.on_gpu)
    half, narrow = None, None
    prepared = list(arguments)
    for position, argument in enumerate(arguments):
        param = op.param_at(position)
        if isinstance(argument, Narrow) and not param.takes.raw:
            narrow, prepared[position] = argument, argument.values
        elif widen and param.takes.widens and _is_half(argument):
            half = half or (argument.dtype if param.tied else None)
            prepared[position] = argument.astype(mx.float32)
            if id(argument) in trace.known:
                trace.learn(prepared[position])  # type: ignore[arg-type]
    results = _as_tuple(op.kernel(*_with_numbers(op, prepared, trace), **attrs))
    if half:
        return tuple(r.astype(half) if _has_dtype(r, mx.float32) else r for r in results)
    if narrow and not op.shape_only:
        carrier = narrow.values.dtype
        return tuple(Narrow(r, narrow.dtype) if _has_dtype(r, carrier) else r for r in results)
    return results


def _leaves_gpu(
    op: Op, arguments: Sequence[Value | Inline], attrs: Mapping[str, Any], trace: Trace
) -> bool:
    trace.on_gpu = trace.run.on_gpu and trace.mode is not Mode.FOLD
    if not trace.on_gpu:
        return False
    dtypes = [type_name(array) for array in _arrays(arguments)]
    return op.leaves_gpu([*dtypes, chosen_dtype(attrs) or ""])


def _with_numbers(op: Op, arguments: Sequence[Value | Inline], trace: Trace) -> list[Value]:
    return [
        trace.learn(_inline_tensor(op, position, arguments))
        if isinstance(argument, Inline)
        else argument
        for position, argument in enumerate(arguments)
    ]


def _inline_tensor(op: Op, position: int, arguments: Sequence[Any]) -> mx.array:
    param = op.param_at(position)
    beside = [
        type_name(argument)
        for index, argument in enumerate(arguments)
        if isinstance(argument, mx.array)
        and (not param.tied or op.param_at(index).takes is param.takes)
    ][:1]
    # A parameter with a dtype of its own may fall back on one that holds the number.
    fallbacks = [] if beside and param.tied else ["float32", "int64", "bool"]
    for name in beside * _follows_neighbour(param) + fallbacks:
        if (
            name in param.dtypes
            and (array := _exactly(arguments[position].value, name)) is not None
        ):
            tensor = array_to_device(array)
            return variable(array.item(), tensor.dtype) if array.ndim == 0 else tensor
    wanted = beside[0] if beside and param.tied else _in_words(param.dtypes)
    raise Invalid(f"{op.name} needs {quote(param.name)} to fit {wanted}.", "invalid_value")


def _follows_neighbour(param: TensorParam) -> bool:
    """Indices don't take the dtype of the data that they index."""
    return param.tied or "float32" in param.dtypes


def _exactly(value: Any, name: str) -> np.ndarray[Any, Any] | None:
    """The numbers in that dtype, unless they overflow it or, for an integer, have fractions."""
    try:
        source = np.asarray(value)
        if source.dtype.kind == "U":
            source = source.astype(np.float64)
        with np.errstate(all="ignore"):
            array = source.astype(DTYPES[name])
            fits = np.isfinite(array) == np.isfinite(source) if name in FLOATS else array == source
    except (ValueError, TypeError, OverflowError):
        return None
    return array if np.all(fits) else None


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _is_half(argument: object) -> TypeGuard[mx.array]:
    return isinstance(argument, mx.array) and argument.dtype in _HALVES


def _has_dtype(value: Value, dtype: mx.Dtype) -> bool:
    return isinstance(value, mx.array) and value.dtype == dtype


def _type_of(argument: Value | Inline) -> str | None:
    return None if argument is None or isinstance(argument, Inline) else type_name(argument)


def _arrays(arguments: Sequence[Value | Inline]) -> list[mx.array]:
    return arrays_in(argument for argument in arguments if not isinstance(argument, Inline))


def _describe(op: Op, arguments: Sequence[Value | Inline]) -> str:
    shapes = ", ".join(str(list(array.shape)) for array in _arrays(arguments)[:8])
    return f"{op.name} can't run on shapes {shapes}" if shapes else f"{op.name} can't run"


def _in_words(dtypes: Sequence[str]) -> str:
    groups = {FLOATS: "floats", NUMBERS: "floats or integers", ORDINARY: "an ordinary dtype"}
    return groups.get(tuple(dtypes)) or ", ".join(dtypes)
