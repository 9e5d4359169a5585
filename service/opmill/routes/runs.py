"""Running pipelines and models: one at a time, in batches and as streams."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter

import orjson
from fastapi import APIRouter, Request, Response

from opmill.codec import Encoding
from opmill.engine.messages import RunRequest, StreamedStep
from opmill.schemas import examples
from opmill.schemas.replies import BatchReply, Failure, RunReply, StreamLine
from opmill.schemas.requests import Batch, ModelRun, PipelineRun, VersionQuery
from opmill.web import batches
from opmill.web.body import Body
from opmill.web.context import Context, context_of
from opmill.web.disconnect import WhileConnected
from opmill.web.replies import NDJSON, Lines, Timed, encode_values, json_line, reply_size
from opmill.web.routing import (
    DirectRoute,
    json_content,
    parameters,
    read_query,
    reference,
    request_body,
)
from opmill.web.runs import (
    Decoded,
    decode_run,
    encode_result,
    find_model,
    ms_since,
    record_run,
    result_size,
)
from opmill_ops.errors import Invalid

router = APIRouter(route_class=DirectRoute)


@router.post(
    "/v1/run",
    tags=["Pipelines"],
    summary="Run a pipeline",
    response_model=RunReply,
    openapi_extra=request_body(json_content(PipelineRun, examples.RUN)),
)
async def run_pipeline(request: Request) -> Response:
    """A step's `inputs` are names or numbers. `_`, the default, is the previous result.
    `GET /v1/ops` below has a table of the ops, and **Schemas** has each as `op.NAME`.
    """
    started = perf_counter()
    return await _answer(request, await _read_pipeline(request), started)


@router.post(
    "/v1/models/{name:path}/run",
    tags=["Models"],
    summary="Run a model",
    response_model=RunReply,
    openapi_extra=parameters(examples.MODEL_NAME, VersionQuery)
    | request_body(json_content(ModelRun, examples.MODEL_RUN)),
)
async def run_model(request: Request) -> Response:
    """Runs the newest version, or `version`. Inputs with no `dtype` take the model's.
    To try the example, first store its model with `PUT /v1/models/{name}`.
    """
    started = perf_counter()
    return await _answer(request, await _read_model_run(request), started)


@router.post(
    "/v1/batch",
    tags=["Pipelines"],
    summary="Run many at once",
    response_model=BatchReply,
    openapi_extra=request_body(json_content(Batch, examples.BATCH)),
)
async def run_batch(request: Request) -> Response:
    """The runs are evaluated together, and answered in order. One that fails, fails alone.
    In place of `steps`, a run may name a stored `model`.
    """
    started, context = perf_counter(), context_of(request)
    with Body(request) as body:
        runs = await batches.decode(context, await body.parse(Batch), body.cost)
    decode_ms = ms_since(body.read_at)
    with WhileConnected(request.receive):
        return await batches.answer(context, runs, decode_ms, started)


@router.post(
    "/v1/stream",
    tags=["Pipelines"],
    summary="Stream each step's result",
    status_code=200,
    response_class=Response,
    responses={
        200: {
            "description": "A line for each step as it finishes. An error is the last line.",
            "content": {NDJSON: {"schema": {"anyOf": [reference(StreamLine), reference(Failure)]}}},
        }
    },
    openapi_extra=request_body(json_content(PipelineRun, examples.STREAM)),
)
async def stream_pipeline(request: Request) -> Response:
    """Steps run one at a time, unfused. Closing the connection stops them."""
    started = perf_counter()
    run, encoding, _ = await _read_pipeline(request)
    if run.gradients or run.profile:
        raise Invalid("A stream has no gradients or profile. Use /v1/run.", "invalid_request")
    return Lines(_step_lines(context_of(request), run, encoding, started))


# Reading is apart from answering so that the body's text is freed before the run waits its turn.
async def _read_pipeline(request: Request) -> Decoded:
    context = context_of(request)
    with Body(request) as body:
        spec = await body.parse(PipelineRun)
        run = await context.offload(body.cost, decode_run, spec, None, context.limits)
    return Decoded(run, spec.reply_encoding(), ms_since(body.read_at))


async def _read_model_run(request: Request) -> Decoded:
    context = context_of(request)
    version = read_query(request, VersionQuery).version
    with Body(request) as body:
        spec = await body.parse(ModelRun)
        parse_ms = ms_since(body.read_at)
        with WhileConnected(request.receive):
            model = await find_model(context.engine, request.path_params["name"], version, spec)
        described = perf_counter()  # loading the model is no part of decoding
        run = await context.offload(body.cost, decode_run, spec, model, context.limits)
    return Decoded(run, spec.reply_encoding(), parse_ms + ms_since(described))


async def _answer(request: Request, decoded: Decoded, started: float) -> Response:
    context = context_of(request)
    with WhileConnected(request.receive):
        result = await context.engine.run(decoded.run)
    size = result_size(result, decoded.encoding, context.settings)

    def encode() -> tuple[bytes, dict[str, float]]:
        reply = encode_result(decoded, result, started)
        return orjson.dumps(reply), reply["timing"]

    text, timing = await context.offload(size, encode)
    record_run(request, decoded.run.model, timing, result.batch_size)
    return Timed(text, timing)


async def _step_lines(
    context: Context, run: RunRequest, encoding: Encoding, started: float
) -> AsyncGenerator[bytes, None]:
    def encode(step: StreamedStep) -> bytes:
        encoding_from = perf_counter()
        outputs = encode_values(step.outputs, encoding)
        timing = {
            "execute_ms": round(step.execute_ms, 3),
            "encode_ms": ms_since(encoding_from),
            "total_ms": ms_since(started),
        }
        line = {"step": step.step, "op": step.op, "outputs": outputs, "device": step.device}
        return json_line(line | {"timing": timing})

    async with aclosing(context.engine.stream(run)) as steps:
        async for step in steps:
            size = reply_size(step.outputs.values(), encoding, context.settings)
            yield await context.offload(size, encode, step)
