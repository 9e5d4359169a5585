"""Routes whose endpoints read their own requests, and how to describe them in OpenAPI."""

import re
from typing import Any

from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from opmill.validation import ModelT, validate


class DirectRoute(APIRoute):
    """For `async def endpoint(request) -> Response`.

    It skips FastAPI's dependency solver and exit stacks, which cost as much as decoding and
    encoding a small request. Add it to an app's routes itself: `include_router` would undo that.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.operation_id = self.unique_id = self.name
        # Starlette's would take `m%0A` in a path for `m`.
        self.path_regex = re.compile(self.path_regex.pattern + r"\Z", re.DOTALL)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if ("GET" if scope["method"] == "HEAD" else scope["method"]) not in (self.methods or ()):
            raise HTTPException(405)
        response = await self.endpoint(Request(scope, receive))
        await response(scope, receive, send)


def read_query(request: Request, schema: type[ModelT]) -> ModelT:
    return validate(schema, dict(request.query_params) if request.scope["query_string"] else {})


def reference(schema: type[BaseModel]) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema.__name__}"}


def json_content(schema: type[BaseModel], examples: dict[str, Any]) -> dict[str, Any]:
    """`examples` maps a summary to a value."""
    listed = {summary: {"summary": summary, "value": value} for summary, value in examples.items()}
    return {"application/json": {"schema": reference(schema), "examples": listed}}


def request_body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def parameters(name_example: str, query: type[BaseModel] | None = None) -> dict[str, Any]:
    """The `{name}` in the path, and the fields of `query`."""
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    listed: list[dict[str, Any]] = [name | {"example": name_example}]
    for field, schema in (query.model_json_schema()["properties"] if query else {}).items():
        # An absent parameter is not null, and Swagger UI draws a list only for a plain enum.
        plain = schema.get("anyOf", [schema])[0]
        description = schema.get("description", "")
        listed.append({"name": field, "in": "query", "description": description, "schema": plain})
    return {"parameters": listed}
