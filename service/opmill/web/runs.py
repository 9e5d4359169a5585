"""From a run as clients write it to the engine's, and from its result to the reply."""

import asyncio
from collections.abc import Awaitable, Mapping
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from opentelemetry.trace import get_current_span
from starlette.requests import Request

from opmill.codec import Encoding, decode_value
from opmill.engine.facade import Engine
from opmill.engine.messages import Declared, Gradients, ModelInfo, RunRequest, RunResult
from opmill.engine.wire import timed_out
from opmill.schemas.requests import PipelineRun, Run
from opmill.settings import Settings
from opmill.web.context import context_of
from opmill.web.replies import encode_values, reply_size
from opmill_ops.errors import OpmillError, quote
from opmill_ops.limits import Limits
from opmill_ops.tensors import HostValue

T = TypeVar("T")

_UNDECLARED = Declared("")


class Decoded(NamedTuple):
    run: RunRequest
    encoding: Encoding
    decode_ms: float


def ms_since(start: float) -> float:
    return _in_whole_microseconds((perf_counter() - start) * 1000)


async def find_model(engine: Engine, name: str, version: int | None, spec: Run) -> ModelInfo:
    model, spec.timeout_ms = await in_time(engine.describe(name, version), spec.timeout_ms)
    return model


async def in_time(finding: Awaitable[T], timeout_ms: float | None) -> tuple[T, float | None]:
    """A model may have to load first, which comes out of the run's time. Adds what is left."""
    if timeout_ms is None:
        return await finding, None
    started = perf_counter()
    try:
        async with asyncio.timeout(timeout_ms / 1000):
            return await finding, timeout_ms - ms_since(started)
    except TimeoutError:
        raise timed_out() from None


def decode_run(spec: Run, model: ModelInfo | None, limits: Limits) -> RunRequest:
    run = RunRequest(
        _decode_inputs(spec, model.inputs if model else {}, limits),
        outputs=spec.outputs,
        device=spec.device,
        seed=spec.seed,
        timeout_ms=spec.timeout_ms,
        profile=spec.profile,
    )
    if spec.gradients:
        run.gradients = Gradients(spec.gradients.of, tuple(spec.gradients.wrt))
    if model:
        run.model, run.version = model.name, model.version
        run.follows_newest = model.follows_newest
    elif isinstance(spec, PipelineRun):
        limits.check("max_steps", len(spec.steps), "The pipeline has {} steps")
        run.steps = spec.steps
    return run


def result_size(result: RunResult, encoding: Encoding, settings: Settings, besides: int = 0) -> int:
    values = [*result.outputs.values(), *(result.gradients or {}).values()]
    return reply_size(values, encoding, settings, besides)


def encode_result(decoded: Decoded, result: RunResult, started: float) -> dict[str, Any]:
    encoding_from = perf_counter()
    reply: dict[str, Any] = {"outputs": encode_values(result.outputs, decoded.encoding)}
    if result.gradients is not None:
        reply["gradients"] = encode_values(result.gradients, decoded.encoding)
    if result.profile is not None:
        reply["profile"] = result.profile
    if decoded.run.model is not None:
        reply["model"], reply["version"] = decoded.run.model, result.version
    reply["device"], reply["batch_size"] = result.device, result.batch_size
    reply["timing"] = timing_of(result, decoded.decode_ms, encoding_from, started)
    return reply


def timing_of(
    result: RunResult, decode_ms: float, encoding_from: float, started: float
) -> dict[str, float]:
    return {
        "decode_ms": _in_whole_microseconds(decode_ms),
        "queue_ms": _in_whole_microseconds(result.queue_ms),
        "compile_ms": _in_whole_microseconds(result.compile_ms),
        "execute_ms": _in_whole_microseconds(result.execute_ms),
        "encode_ms": ms_since(encoding_from),
        "total_ms": ms_since(started),
    }


def record_run(
    request: Request, model: str | None, timing: Mapping[str, float], batch_size: int
) -> None:
    context_of(request).metrics.observe_run(model, timing, batch_size)
    if "fastapi.telemetry" in request.scope:
        span = get_current_span()
        span.set_attributes({f"opmill.{phase}": ms for phase, ms in timing.items()})
        span.set_attribute("opmill.batch_size", batch_size)


def _in_whole_microseconds(ms: float) -> float:
    return round(ms * 1000) / 1000  # round(ms, 3) goes through a string


def _decode_inputs(
    spec: Run, declared: Mapping[str, Declared], limits: Limits
) -> dict[str, HostValue]:
    inputs = {}
    for name, tensor in spec.inputs.items():
        port = declared.get(name, _UNDECLARED)
        try:
            inputs[name] = decode_value(
                tensor, port.dtype, limits, sequence=port.kind == "sequence"
            )
        except OpmillError as error:
            raise in_input(error, name) from None
    return inputs


def in_input(error: OpmillError, name: str) -> OpmillError:
    """Name the input in the sentence too, which is all that some clients show."""
    error.detail = f"Input {quote(name)}: {error.detail}"
    return error.at(input=name[:200])
