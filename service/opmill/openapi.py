"""The OpenAPI document. `python -m opmill.openapi > openapi/openapi.json` writes it."""

import sys
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from opmill import catalog
from opmill.schemas import replies, requests
from opmill.web.problems import HEADERS, PROBLEM_JSON
from opmill.web.routing import reference
from opmill.web.security import is_public

_PREFIX = "#/components/schemas/"
# What routes name only by reference.
_SCHEMAS = (
    requests.PipelineRun,
    requests.ModelRun,
    requests.Batch,
    requests.SavedPipeline,
    replies.StreamLine,
    replies.Failure,
)
_ERRORS = {
    400: "The body can't be read.",
    401: "The API key is missing or wrong.",
    403: "The key may not change models, or with no key the Host or Origin is foreign.",
    404: "No such model, version or op.",
    409: "The state of the store is in the way.",
    413: "Past the limit that `limit` names.",
    422: "Readable, but wrong.",
    429: "The queue is full.",
    500: "opmill's fault or the device's.",
    503: "The engine is not running.",
    504: "Past the deadline.",
}
_TAGS = ("Pipelines", "Models", "Service")


def build(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title,
        version=app.version,
        description=app.description,
        routes=app.routes,
        tags=[{"name": tag} for tag in _TAGS],
    )
    schemas = document["components"]["schemas"] | _request_schemas()
    document["components"] = {
        "schemas": dict(sorted(schemas.items())),
        "responses": {f"Problem{status}": _error_reply(status) for status in _ERRORS},
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete(path, method, operation)
    document["paths"] = dict(sorted(document["paths"].items(), key=_page_order))
    return document


def render(app: FastAPI) -> bytes:
    return orjson.dumps(app.openapi(), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def _page_order(item: tuple[str, Any]) -> bool:
    """A model is run after it is stored; otherwise the order of the routes stands."""
    return item[0].endswith("}/run")


def _complete(path: str, method: str, operation: dict[str, Any]) -> None:
    if not is_public(path):
        operation["security"] = [{"key": []}, {}]
    if not path.startswith("/v2"):
        for status in _statuses(path, method):
            operation["responses"][str(status)] = {
                "$ref": f"#/components/responses/Problem{status}"
            }


def _statuses(path: str, method: str) -> list[int]:
    if is_public(path):
        return [503] if path.endswith("ready") else []
    if method == "get" and not path.startswith("/v1/models/"):
        return [401, 403, *([404] if "{" in path else []), 500, 503]
    return list(_ERRORS)


def _error_reply(status: int) -> dict[str, Any]:
    return {
        "description": _ERRORS[status],
        "headers": {name: {"schema": {"type": "string"}} for name in HEADERS.get(status, ())},
        "content": {PROBLEM_JSON: {"schema": reference(replies.Problem)}},
    }


def _request_schemas() -> dict[str, Any]:
    """Pydantic's, with the short forms that validators accept and a step for each op."""
    schemas: dict[str, Any] = models_json_schema(
        [(schema, "validation") for schema in _SCHEMAS], ref_template=_PREFIX + "{model}"
    )[1]["$defs"]
    tensor, step = schemas["Tensor"], schemas["Step"]
    schemas["Tensor"] = {"anyOf": [tensor, tensor["properties"]["data"] | {"title": "Bare data"}]}
    ops = {f"op.{name}": _step_schema(op) for name, op in catalog.describe_ops().items()}
    for field in ("inputs", "outputs"):
        schemas[f"Step{field.title()}"] = step["properties"][field]
    schemas["Step"] = {
        "description": step["description"],
        "anyOf": [{"type": "string"}, *({"$ref": _PREFIX + name} for name in ops)],
    }
    return schemas | ops


def _step_schema(op: dict[str, Any]) -> dict[str, Any]:
    inputs = [
        f"`{tensor['name']}`{' (any number)' * tensor['variadic']}"
        f"{' (optional)' * tensor['optional']}"
        for tensor in op["inputs"]
    ]
    return {
        "title": f"op.{op['name']}",
        "description": f"{op['doc']}\n\nInputs: {', '.join(inputs) or 'none'}.",
        "type": "object",
        "additionalProperties": False,
        "required": ["op"],
        "properties": {
            "op": {"type": "string", "enum": [op["name"], *op["aliases"], *op["onnx"]]},
            "inputs": {"$ref": _PREFIX + "StepInputs"},
            "attrs": op["attrs"],
            "outputs": {"$ref": _PREFIX + "StepOutputs"},
        },
    }


if __name__ == "__main__":
    from opmill.app import create_app

    sys.stdout.buffer.write(render(create_app()))
