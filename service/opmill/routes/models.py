"""The model store."""

from typing import Any

from fastapi import APIRouter, Request, Response

from opmill.codec import decode_tensor
from opmill.engine import messages
from opmill.engine.messages import Declared, ModelInfo, ModelStatus
from opmill.schemas import examples
from opmill.schemas.replies import CheckReply, ModelDescription, ModelList
from opmill.schemas.requests import SavedPipeline, VersionQuery
from opmill.web.body import Body
from opmill.web.context import context_of
from opmill.web.disconnect import WhileConnected
from opmill.web.replies import Json
from opmill.web.routing import DirectRoute, json_content, parameters, read_query, request_body
from opmill.web.runs import in_input
from opmill.web.uploads import is_json, receive_files
from opmill_ops.dtypes import parse_dtype
from opmill_ops.errors import OpmillError
from opmill_ops.limits import Limits
from opmill_ops.options import ModelOptions

router = APIRouter(route_class=DirectRoute)

_PATH = "/v1/models/{name:path}"
_FILE = {"type": "string", "format": "binary"}
_ONNX_CONTENT = {
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "required": ["model"],
            "properties": {
                "model": _FILE | {"description": "The ONNX file."},
                "data": {
                    "type": "array",
                    "items": _FILE,
                    "default": [],
                    "description": "Its external data.",
                },
            },
        }
    },
}


@router.put(
    _PATH,
    tags=["Models"],
    summary="Store a model",
    status_code=201,
    response_model=ModelDescription,
    openapi_extra=parameters(examples.MODEL_NAME, ModelOptions)
    | request_body(json_content(SavedPipeline, examples.SAVED_PIPELINE) | _ONNX_CONTENT),
)
async def put_model(request: Request) -> Response:
    """Stores a new version: a JSON pipeline, or an ONNX file such as
    [example.onnx](docs/example.onnx). For a file picker, choose `application/octet-stream`, or
    `multipart/form-data` if the model has external data.
    """
    context, name = context_of(request), request.path_params["name"]
    engine, options = context.engine, read_query(request, ModelOptions)
    with Body(request) as body:
        if await is_json(body):
            spec = await body.parse(SavedPipeline)
            pipeline = await context.offload(body.cost, _decode_pipeline, spec, context.limits)
            model = await engine.save_pipeline(name, pipeline, options)
        else:
            async with engine.stage(name, body.declared_size) as upload:
                await receive_files(body, request.headers.get("content-type", ""), upload)
                model = await engine.commit(upload, options)
    return Json(_description(model), 201, {"Location": f"{name}?version={model.version}"})


@router.get("/v1/models", tags=["Models"], summary="List the models", response_model=ModelList)
async def list_models(request: Request) -> Response:
    statuses = await context_of(request).engine.list_models()
    return Json({"models": [_summary(status) for status in statuses]})


@router.get(
    _PATH,
    tags=["Models"],
    summary="Describe a model",
    response_model=ModelDescription,
    openapi_extra=parameters(examples.MODEL_NAME, VersionQuery),
)
async def describe_model(request: Request) -> Response:
    """Its inputs, outputs, versions and ops, what was fused, and what runs off the GPU."""
    version = read_query(request, VersionQuery).version
    model = await context_of(request).engine.describe(request.path_params["name"], version)
    return Json(_description(model))


@router.delete(
    _PATH,
    tags=["Cleaning up"],
    summary="Delete a model",
    status_code=204,
    openapi_extra=parameters(examples.MODEL_NAME, VersionQuery),
)
async def delete_model(request: Request) -> Response:
    """Deletes every version, or only `version`. Refused while a saved pipeline calls the model."""
    version = read_query(request, VersionQuery).version
    await context_of(request).engine.delete(request.path_params["name"], version)
    return Response(status_code=204)


@router.put("/v1/check", include_in_schema=False)  # what `curl -T` sends
@router.post(
    "/v1/check",
    tags=["Models"],
    summary="Check an ONNX file",
    response_model=CheckReply,
    openapi_extra=request_body(_ONNX_CONTENT),
)
async def check_model(request: Request) -> Response:
    """Lists every node that opmill can't run, and stores nothing.
    Try it with [example.onnx](docs/example.onnx).
    """
    engine, body = context_of(request).engine, Body(request)
    async with engine.stage(None, body.declared_size) as upload:
        await receive_files(body, request.headers.get("content-type", ""), upload)
        with WhileConnected(request.receive):
            problems = await engine.check(upload)
    return Json({"supported": not problems, "problems": problems})


def _decode_pipeline(spec: SavedPipeline, limits: Limits) -> messages.SavedPipeline:
    inputs, constants, name = [], {}, ""
    try:
        for name, port in spec.inputs.items():
            shape = None if port.shape is None else tuple(port.shape)
            limits.check("max_rank", len(shape or ()), "The shape has rank {}")
            inputs.append(Declared(name, parse_dtype(port.dtype), shape))
        for name, tensor in spec.constants.items():
            constants[name] = decode_tensor(tensor, None, limits)
    except OpmillError as error:
        raise in_input(error, name) from None
    return messages.SavedPipeline(inputs, spec.steps, constants, spec.outputs)


def _description(model: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "version": model.version,
        "versions": model.versions,
        "kind": model.kind,
        "needs": model.needs,
        **model.details,
    }


def _summary(status: ModelStatus) -> dict[str, Any]:
    summary = _description(status.info) if status.info else {"name": status.name}
    summary |= {"versions": status.versions, "size_bytes": status.size_bytes, "state": status.state}
    return summary | {"error": status.error} if status.error else summary
