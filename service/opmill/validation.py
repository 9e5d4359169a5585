"""Pydantic validation whose errors say what to change and never echo the input."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from opmill_ops.errors import Invalid, quote, suggest

ModelT = TypeVar("ModelT", bound=BaseModel)

T = TypeVar("T")
# A list that is checked up to its first fault, since collecting a million would take seconds.
Items = Annotated[list[T], Field(fail_fast=True)]

_MOST_REPORTED = 3
_MOST_LISTED = 20_000  # listing more would hold up other requests


class Schema(BaseModel):
    """A misspelt field is refused, not ignored."""

    model_config = ConfigDict(extra="forbid")


def validate(model: type[ModelT], value: Any) -> ModelT:
    try:
        validated: ModelT = model.__pydantic_validator__.validate_python(value)
    except ValidationError as error:
        if error.error_count() > _MOST_LISTED:
            detail = f"The request has {error.error_count():,} wrong or unknown fields. See /docs."
            raise Invalid(detail, "invalid_request") from None
        faults = error.errors(include_url=False, include_context=False, include_input=False)
        raise _explain(faults, _field_names(model)) from None
    return validated


def _explain(faults: Iterable[Mapping[str, Any]], known_fields: Iterable[str]) -> Invalid:
    """One error for pydantic's list. Unknown fields lead, as they often explain missing ones."""
    worst = sorted(faults, key=lambda fault: fault["type"] != "extra_forbidden")[:_MOST_REPORTED]
    sentences = [_sentence(fault, known_fields) for fault in worst]
    error = Invalid(" ".join(sentences), "invalid_request", field=_path(worst[0]["loc"]))
    match worst[0]["loc"]:
        case ("inputs" | "constants", str(name), *_):
            error.at(input=name[:200])
        case ("steps", int(index), *_):
            error.at(step=index)
    return error


def _sentence(fault: Mapping[str, Any], known_fields: Iterable[str]) -> str:
    where = quote(_path(fault["loc"])) if fault["loc"] else "The request"
    match fault["type"]:
        case "extra_forbidden":
            return f"{where} is not a known field.{suggest(str(fault['loc'][-1]), known_fields)}"
        case "missing":
            return f"{where} is required."
        case "model_type" | "dict_type":
            return f"{where} must be a JSON object."
        case _:
            return f"{where}: {fault['msg'].removeprefix('Value error, ')[:300].rstrip('.')}."


def _path(location: Iterable[str | int]) -> str:
    return ".".join(str(part)[:80] for part in location)


def _field_names(annotation: Any) -> set[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(_field_names(field.annotation) for field in fields.values()))
    return set().union(*map(_field_names, get_args(annotation)))
