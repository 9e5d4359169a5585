"""Read a kernel's parameters: positional ones are tensors, keyword ones are attributes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import numpy as np
from pydantic import TypeAdapter, ValidationError

from opmill_ops.errors import Invalid, quote
from opmill_ops.params import UNTIED, Body, Takes

# A kernel with a keyword parameter of this name is told how many results its node has.
OUTPUT_COUNT = "output_count"


@dataclass(frozen=True)
class TensorParam:
    name: str
    takes: Takes
    tied: bool
    optional: bool
    variadic: bool

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.takes.dtypes


@dataclass(frozen=True)
class AttrParam:
    name: str
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_body(self) -> bool:
        return Body in _parts(self.annotation)

    @cached_property
    def _forms(self) -> set[Any]:
        return {get_origin(part) or part for part in _parts(self.annotation)}

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def read(self, value: Any) -> Any:
        """Validate a value from JSON, an ONNX attribute or a tensor."""
        if self.is_body:
            if not hasattr(value, "nodes"):
                raise Invalid(f"Attribute {quote(self.name)} must be a graph.", "invalid_attribute")
            return value
        if np.ndarray not in self._forms:
            value = self._with_declared_rank(value)
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            reason = error.errors(include_input=False)[0]["msg"]
            raise Invalid(
                f"Attribute {quote(self.name)}: {reason}.", "invalid_attribute", attribute=self.name
            ) from None

    def _with_declared_rank(self, value: Any) -> Any:
        """People and exporters write 1 for [1], and [1] for 1."""
        if isinstance(value, np.ndarray):
            value = value.reshape(-1).tolist()
        if list in self._forms:
            return [value] if isinstance(value, int | float) else value
        return value[0] if isinstance(value, list) and len(value) == 1 else value


def _parts(annotation: Any) -> Iterator[Any]:
    """The alternatives of a union, and the markers of an `Annotated`."""
    if get_origin(annotation) in (Union, UnionType, Annotated):
        for argument in get_args(annotation):
            yield from _parts(argument)
    else:
        yield annotation


def read_signature(
    kernel: Callable[..., Any],
) -> tuple[tuple[TensorParam, ...], dict[str, AttrParam]]:
    tensors, attrs = [], {}
    for name, parameter in inspect.signature(kernel).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            attrs[name] = AttrParam(name, parameter.annotation, parameter.default)
            continue
        parts = list(_parts(parameter.annotation))
        takes = next(part for part in parts if isinstance(part, Takes))
        tied = not takes.raw and not any(part is UNTIED for part in parts)
        variadic = parameter.kind is parameter.VAR_POSITIONAL
        optional = parameter.default is not parameter.empty or (NoneType in parts and not takes.raw)
        tensors.append(TensorParam(name, takes, tied, optional, variadic))
    return tuple(tensors), attrs
