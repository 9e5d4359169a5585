"""Many runs in one request. A run that fails at any stage becomes its error from there on."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

import orjson
from starlette.responses import Response

from opmill.engine.messages import ModelInfo, RunResult
from opmill.schemas.requests import Batch, NamedModelRun, PipelineRun, Run
from opmill.validation import validate
from opmill.web.context import Context
from opmill.web.problems import problem
from opmill.web.replies import Timed
from opmill.web.runs import Decoded, decode_run, encode_result, find_model, ms_since, result_size
from opmill_ops.errors import LimitExceeded, OpmillError

In = TypeVar("In")
Out = TypeVar("Out")


async def decode(context: Context, batch: Batch, cost: int) -> list[Decoded | OpmillError]:
    if len(batch.requests) > (allowed := context.settings.max_batch_requests):
        raise LimitExceeded(
            f"The batch has {len(batch.requests):,} runs, and max_batch_requests is {allowed:,}.",
            limit="max_batch_requests",
        )
    specs = await context.offload(cost, _each, _validate, batch.requests)
    described = [await _with_model(context, spec) for spec in specs]

    def decode_one(item: tuple[Run, ModelInfo | None]) -> Decoded:
        started, (spec, model) = perf_counter(), item
        run = decode_run(spec, model, context.limits)
        return Decoded(run, spec.reply_encoding(), ms_since(started))

    return await context.offload(cost, _each, decode_one, described)


async def answer(
    context: Context, runs: list[Decoded | OpmillError], decode_ms: float, started: float
) -> Response:
    results = iter(
        await context.engine.batch([run.run for run in runs if isinstance(run, Decoded)])
    )
    encoding_from, size = perf_counter(), 0

    def fit(decoded: Decoded) -> tuple[Decoded, RunResult]:
        nonlocal size
        if isinstance(result := next(results), OpmillError):
            raise result
        size += result_size(result, decoded.encoding, context.settings, besides=size)
        return decoded, result

    finished = _each(fit, runs)
    replies = await context.offload(
        size, _each, lambda item: encode_result(item[0], item[1], started), finished
    )
    timing = {"decode_ms": decode_ms, "queue_ms": 0.0, "compile_ms": 0.0, "execute_ms": 0.0}
    for item, reply in zip(finished, replies, strict=True):
        if isinstance(item, tuple) and isinstance(reply, dict):
            context.metrics.observe_run(item[0].run.model, reply["timing"], item[1].batch_size)
            for phase in ("queue_ms", "compile_ms", "execute_ms"):
                timing[phase] = max(timing[phase], reply["timing"][phase])
    timing |= {"encode_ms": ms_since(encoding_from), "total_ms": ms_since(started)}
    listed = [reply if isinstance(reply, dict) else {"error": problem(reply)} for reply in replies]
    return Timed(orjson.dumps({"results": listed, "timing": timing}, str), timing)


def _each(stage: Callable[[In], Out], items: Sequence[In | OpmillError]) -> list[Out | OpmillError]:
    def attempt(item: In | OpmillError) -> Out | OpmillError:
        try:
            return item if isinstance(item, OpmillError) else stage(item)
        except OpmillError as error:
            return error.with_traceback(None)

    return [attempt(item) for item in items]


def _validate(item: Any) -> Run:
    if isinstance(item, dict) and "model" in item:
        return validate(NamedModelRun, item)
    return validate(PipelineRun, item)


async def _with_model(
    context: Context, spec: Run | OpmillError
) -> tuple[Run, ModelInfo | None] | OpmillError:
    if not isinstance(spec, NamedModelRun):
        return spec if isinstance(spec, OpmillError) else (spec, None)
    try:
        return spec, await find_model(context.engine, spec.model, spec.version, spec)
    except OpmillError as error:
        return error
