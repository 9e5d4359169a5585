"""The Open Inference Protocol, version 2, with Triton's extensions."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

from fastapi import APIRouter, Request, Response

from opmill.routes import status
from opmill.schemas import examples
from opmill.schemas.replies import Health
from opmill.schemas.requests import VersionQuery
from opmill.v2 import inference, schemas
from opmill.v2.inference import HEADER_LENGTH, Inference
from opmill.v2.signature import Signature
from opmill.validation import validate
from opmill.web.body import Body
from opmill.web.context import context_of
from opmill.web.disconnect import WhileConnected
from opmill.web.replies import Json, Timed
from opmill.web.routing import DirectRoute, json_content, parameters, request_body
from opmill.web.runs import in_time, ms_since, record_run, timing_of
from opmill_ops.errors import Unreadable

Endpoint = Callable[[Request], Awaitable[Response]]

TAG = "Triton"
EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "model_repository")
_BINARY = "application/octet-stream"
_BINARY_CONTENT = {_BINARY: {"schema": {"type": "string", "format": "binary"}}}
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_NAME = parameters(examples.MODEL_NAME)["parameters"]
_NAME_AND_VERSION = [*_NAME, _NAME[0] | {"name": "version", "example": "1"}]
# Triton's name for each phase of a run.
_PHASES = {
    "success": "total",
    "queue": "queue",
    "compute_input": "decode",
    "compute_infer": "execute",
    "compute_output": "encode",
}

router = APIRouter(route_class=DirectRoute, tags=[TAG])


def _model_route(
    method: str, tail: str, summary: str, body: dict[str, Any] | None = None, **options: Any
) -> Callable[[Endpoint], Endpoint]:
    """A call on a model has two paths: for its newest version, and for one by number."""

    def register(endpoint: Endpoint) -> Endpoint:
        ways = (("", "", _NAME), ("/versions/{version}", " by version", _NAME_AND_VERSION))
        for middle, suffix, in_path in ways:
            router.add_api_route(
                f"/v2/models/{{name}}{middle}{tail}",
                endpoint,
                methods=[method],
                name=endpoint.__name__ + suffix.replace(" ", "_"),
                summary=summary + suffix,
                openapi_extra={"parameters": in_path} | (body or {}),
                **options,
            )
        return endpoint

    return register


@_model_route(
    "POST",
    "/infer",
    "Run a model",
    request_body(json_content(schemas.InferRequest, examples.INFER) | _BINARY_CONTENT),
    response_model=schemas.InferReply,
    responses={200: {"content": _BINARY_CONTENT}},
)
async def infer(request: Request) -> Response:
    """Binary tensors follow the JSON, whose length is then the header
    `Inference-Header-Content-Length`, in requests and replies alike.
    To try the example, first store its model with `PUT /v1/models/{name}`.
    """
    started, context = perf_counter(), context_of(request)
    asked, decode_ms = await _read_inference(request)
    with WhileConnected(request.receive):
        result = await context.engine.run(asked.run)
    encoding_from = perf_counter()
    cost = inference.encoding_cost(asked, result, context.settings)
    parts = await context.offload(cost, inference.encode_reply, asked, result)
    text = await context.offload(cost // 20, b"".join, parts)
    timing = timing_of(result, decode_ms, encoding_from, started)
    record_run(request, asked.run.model, timing, result.batch_size)
    if len(parts) == 1:
        return Timed(text, timing)
    reply = Timed(text, timing, _BINARY.encode())
    reply.raw_headers.append((_HEADER_LENGTH, b"%d" % len(parts[0])))
    return reply


router.get(
    "/v2/health/live", name="check_live_v2", summary="Is the front end up?", response_model=Health
)(status.check_live)
router.get(
    "/v2/health/ready",
    name="check_ready_v2",
    summary="Is the engine running?",
    response_model=Health,
)(status.check_ready)


@router.get("/v2", summary="Describe the server", response_model=schemas.ServerMetadata)
async def get_server_metadata(request: Request) -> Response:
    return Json({"name": "opmill", "version": request.app.version, "extensions": EXTENSIONS})


@router.get("/v2/models/stats", summary="Count all runs", response_model=schemas.StatisticsReply)
async def get_all_statistics(request: Request) -> Response:
    models = await context_of(request).engine.list_models()
    return _statistics(request, {each.name: each.versions[-1] for each in models if each.versions})


@_model_route("GET", "", "Describe a model", response_model=schemas.ModelMetadata)
async def get_model_metadata(request: Request) -> Response:
    return Json((await _find(request)).metadata())


@_model_route("GET", "/ready", "Check that a model is ready")
async def check_model_ready(request: Request) -> Response:
    await status.check_ready(request)
    return Json({"name": (await _find(request)).model.name, "ready": True})


@_model_route("GET", "/config", "Get a model's configuration", response_model=schemas.ModelConfig)
async def get_model_config(request: Request) -> Response:
    """What opmill follows of its `config.pbtxt`, completed from the model itself."""
    return Json((await _find(request)).configuration())


@_model_route("GET", "/stats", "Count a model's runs", response_model=schemas.StatisticsReply)
async def get_model_statistics(request: Request) -> Response:
    """The figures are for the successful runs of all of its versions."""
    model = (await _find(request)).model
    return _statistics(request, {model.name: model.version})


@router.post(
    "/v2/repository/index",
    summary="List the models",
    response_model=list[schemas.IndexEntry],
    openapi_extra={
        "requestBody": {"content": json_content(schemas.IndexRequest, {"All": {"ready": False}})}
    },
)
async def index_repository(request: Request) -> Response:
    with Body(request) as body:
        spec = await body.parse(schemas.IndexRequest, await body.read() or b"{}")
    entries = await request.app.repository.index()
    return Json([entry for entry in entries if entry["state"] == "READY" or not spec.ready])


@router.post(
    "/v2/repository/models/{name}/unload",
    summary="Unload a model",
    openapi_extra={"parameters": _NAME},
)
async def unload_model(request: Request) -> Response:
    """Frees its memory, and hides it from /v2 until it is loaded or replaced. Its files stay."""
    await request.app.repository.unload(request.path_params["name"])
    return Json({})


@router.post(
    "/v2/repository/models/{name}/load",
    summary="Load a model",
    openapi_extra={
        "parameters": _NAME,
        "requestBody": {"content": json_content(schemas.LoadRequest, {"As it is stored": {}})},
    },
)
async def load_model(request: Request) -> Response:
    """Files that come with the request are stored as the model's next version."""
    with Body(request) as body:
        spec = await body.parse(schemas.LoadRequest, await body.read() or b"{}")
        await request.app.repository.load(request.path_params["name"], spec.parameters or {})
    return Json({})


async def _find(request: Request) -> Signature:
    path, version = request.path_params, None
    if "version" in path:
        version = validate(VersionQuery, {"version": path["version"]}).version
    signature: Signature = await request.app.repository.find(path["name"], version)
    return signature


async def _read_inference(request: Request) -> tuple[Inference, float]:
    """Apart from answering, so that a JSON body is freed before the run waits its turn."""
    context = context_of(request)
    with Body(request) as body:
        text = await body.read()
        length = _json_length(request, len(text))
        is_raw = length == 0 and len(text) > 0
        spec = None if is_raw else await body.parse(schemas.InferRequest, text[:length])
        parse_ms = ms_since(body.read_at)
        timeout_ms = spec.timeout_ms if spec else None
        with WhileConnected(request.receive):
            signature, timeout_ms = await in_time(_find(request), timeout_ms)
        found = perf_counter()  # loading the model is no part of decoding
        spec = spec or inference.describe_raw(signature, len(text))
        binary = memoryview(text)[length:]
        asked = await context.offload(
            body.cost, inference.decode_request, spec, binary, signature, context.limits
        )
    asked.run.timeout_ms = timeout_ms
    return asked, parse_ms + ms_since(found)


def _json_length(request: Request, size: int) -> int:
    stated: bytes | None = dict(request.scope["headers"]).get(_HEADER_LENGTH)
    if stated is None:
        return size
    if not (stated.isdigit() and len(stated) < 20 and int(stated) <= size):
        raise Unreadable(f"{HEADER_LENGTH} must be the JSON's length, from 0 to {size:,}.")
    return int(stated)


def _statistics(request: Request, versions: dict[str, int]) -> Response:
    listed = []
    totals = context_of(request).metrics.run_totals(versions)
    for name, (runs, evaluations, seconds) in totals.items():
        phases = {
            key: {"count": runs, "ns": round(seconds.get(phase, 0) * 1e9)}
            for key, phase in _PHASES.items()
        }
        counts = {"inference_count": runs, "execution_count": evaluations}
        listed.append(
            {"name": name, "version": str(versions[name]), **counts, "inference_stats": phases}
        )
    return Json({"model_stats": listed})
