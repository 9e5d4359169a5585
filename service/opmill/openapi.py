"""The OpenAPI document. `python -m opmill.openapi > openapi/openapi.json` writes it."""

import sys
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from opmill import catalog
from opmill.schemas import replies, requests
from opmill.v2 import schemas as v2
from opmill.web.problems import HEADERS, PROBLEM_JSON, describe_problem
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
    v2.InferRequest,
    v2.IndexRequest,
    v2.LoadRequest,
    v2.InferenceError,
)
# What each status means, and a typical code.
_ERRORS = {
    400: ("The body can't be read.", "invalid_json"),
    401: ("The API key is missing or wrong.", "unauthorized"),
    403: ("The key may not change models, or the Host or Origin is foreign.", "read_only_key"),
    404: ("No such model, version or op.", "model_not_found"),
    409: ("The state of the store is in the way.", "model_in_use"),
    413: ("Past the setting that `limit` names.", "limit_exceeded"),
    422: ("Readable, but wrong.", "invalid_request"),
    429: ("The queue is full.", "queue_full"),
    500: ("opmill's fault or the device's.", "internal_error"),
    503: ("The engine is not running.", "not_ready"),
    504: ("Past the deadline.", "deadline_exceeded"),
}
# In the order in which to try them out.
_TAGS = ("Pipelines", "Models", "Service", "Triton", "Cleaning up")
_HOW_TO_TRY = (
    "Try the examples from the top down: *Store a model* makes the one that later calls use. "
    "*List the ops* has a table of their attributes."
)


def build(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title,
        version=app.version,
        description=f"{app.description}\n\n{_HOW_TO_TRY}",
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
    # Swagger UI draws only the schemas in view, so a browser's search needs this list.
    document["paths"]["/v1/ops"]["get"]["description"] = catalog.op_table()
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
    if path.startswith("/v2"):
        content = {"application/json": {"schema": reference(v2.InferenceError)}}
        meaning = "An error. Its status means what it does on /v1."
        operation["responses"]["default"] = {"description": meaning, "content": content}
    else:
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
    meaning, code = _ERRORS[status]
    example = describe_problem(status, code, "What to change.") | {"request_id": "1"}
    return {
        "description": meaning,
        "headers": {name: {"schema": {"type": "string"}} for name in HEADERS.get(status, ())},
        "content": {PROBLEM_JSON: {"schema": reference(replies.Problem), "example": example}},
    }


def _request_schemas() -> dict[str, Any]:
    """Pydantic's, with the short forms that validators accept and each op's attributes."""
    schemas: dict[str, Any] = models_json_schema(
        [(schema, "validation") for schema in _SCHEMAS],
        ref_template=_PREFIX + "{model}",
        schema_generator=catalog.SchemaWriter,
    )[1]["$defs"]
    tensor, step = schemas["Tensor"], schemas["Step"]
    schemas["Tensor"] = {"anyOf": [tensor, tensor["properties"]["data"] | {"title": "Bare data"}]}
    ops = catalog.describe_ops().values()
    # A union of a schema for each op would be stricter, but Swagger UI takes seconds to open one.
    names = {name for op in ops for name in catalog.list_names(op)}
    schemas["OpName"] = {"type": "string", "enum": sorted(names)}
    op_name = step["properties"]["op"] = {"$ref": _PREFIX + "OpName"}
    step["properties"]["attrs"]["description"] = "As in the schema `op.NAME`."
    schemas["Step"] = {"anyOf": [step, op_name]}
    return schemas | {f"op.{op['name']}": _attrs_schema(op) for op in ops}


def _attrs_schema(op: dict[str, Any]) -> dict[str, Any]:
    description = f"{op['doc']}\n\nInputs: {catalog.list_inputs(op) or 'none'}"
    return {**op["attrs"], "title": f"op.{op['name']}", "description": description}


if __name__ == "__main__":
    from opmill.app import create_app

    sys.stdout.buffer.write(render(create_app()))
