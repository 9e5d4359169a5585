"""What the HTTP tests share: small models, and checks of replies against the OpenAPI document."""

import json
from functools import cache
from pathlib import Path

import jsonschema_rs
import onnx.parser
import orjson

SPEC_FILE = Path(__file__).parents[2] / "openapi" / "openapi.json"
RELU = {"inputs": {"x": [1, -2]}, "steps": ["relu"]}
SAVED_RELU = {"inputs": {"x": {"dtype": "float32"}}, "steps": ["relu"]}


def model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> m {graph}')


def model_file(graph):
    return model(graph).SerializeToString()


@cache
def spec():
    return json.loads(SPEC_FILE.read_text())


def assert_fits(value, schema):
    jsonschema_rs.validate(schema | {"components": spec()["components"]}, value)


def documented(response):
    """The reply's JSON (a list for NDJSON), once it is shown to be as the document says."""
    path, method = response.request.url.path, response.request.method.lower()
    if path.startswith("/v1/models/"):
        path = "/v1/models/{name}" + ("/run" if method == "post" else "")
    elif path.startswith("/v1/ops/"):
        path = "/v1/ops/{name}"
    reply = spec()["paths"][path][method]["responses"][str(response.status_code)]
    if "$ref" in reply:
        reply = spec()["components"]["responses"][reply["$ref"].rpartition("/")[2]]
    assert all(header in response.headers for header in reply.get("headers", ()))
    media_type = response.headers["content-type"]
    values = [orjson.loads(line) for line in response.content.splitlines()]
    for value in values:
        assert_fits(value, reply["content"][media_type]["schema"])
    return values if media_type.endswith("ndjson") else values[0]


def ok(response):
    assert response.is_success, response.text
    return documented(response)


def refused(response, status, code=None):
    assert response.status_code == status, response.text
    problem = documented(response)
    assert problem["status"] == status
    assert problem["request_id"] == response.headers["x-request-id"]
    assert code in (None, problem["code"]), problem
    return problem
