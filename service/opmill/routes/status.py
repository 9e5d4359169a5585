"""The service itself: its ops, device, health and metrics."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from opmill import catalog
from opmill.faults import Unavailable
from opmill.schemas.replies import DeviceReply, Health, OpDescription, OpList
from opmill.web.context import context_of
from opmill.web.replies import Json
from opmill.web.routing import DirectRoute, parameters

router = APIRouter(route_class=DirectRoute, tags=["Service"])


@router.get("/v1/ops", summary="List the ops", response_model=OpList)
async def list_ops(request: Request) -> Response:
    return Json({"ops": list((await asyncio.to_thread(catalog.describe_ops)).values())})


@router.get(
    "/v1/ops/{name}",
    summary="Describe an op",
    response_model=OpDescription,
    openapi_extra=parameters("leaky_relu"),
)
async def describe_op(request: Request) -> Response:
    return Json(await asyncio.to_thread(catalog.describe_op, request.path_params["name"]))


@router.get("/v1/device", summary="Describe the device", response_model=DeviceReply)
async def describe_device(request: Request) -> Response:
    """The backend, its memory, and the limits in force."""
    context = context_of(request)
    limits = {name: value for name, value in context.settings if name.startswith("max_")}
    return Json(await context.engine.device_info() | {"limits": limits})


@router.get("/health/live", summary="Is the front end up?", response_model=Health)
async def check_live(request: Request) -> Response:
    return Json({"status": "ok"})


@router.get("/health/ready", summary="Is the engine running?", response_model=Health)
async def check_ready(request: Request) -> Response:
    if not context_of(request).engine.ready:
        raise Unavailable("The engine is starting. Try again soon.")
    return Json({"status": "ok"})


@router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> Response:
    context = context_of(request)
    text = context.metrics.render(await context.engine.statistics(), context.engine.ready)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
