"""The docs page. All that it loads comes from this server, so it works offline."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse

from opmill.schemas import examples
from opmill.web.replies import Json
from opmill.web.routing import DirectRoute
from opmill_ops.errors import NotFound, quote

router = APIRouter(route_class=DirectRoute, include_in_schema=False)

_SCRIPT, _STYLE, _ICON = _ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")
_OPTIONS = {
    "displayRequestDuration": True,
    "syntaxHighlight": False,  # it freezes the page on a large tensor
    "validatorUrl": None,  # the default is a site on the internet
}


@router.get("/")
async def redirect_to_docs(request: Request) -> Response:
    return RedirectResponse("docs")


@router.get("/docs")
async def get_docs(request: Request) -> Response:
    # Relative addresses hold behind a proxy that adds a prefix.
    page = get_swagger_ui_html(
        title="opmill",
        openapi_url="openapi.json",
        swagger_js_url=f"docs/{_SCRIPT}",
        swagger_css_url=f"docs/{_STYLE}",
        swagger_favicon_url=f"docs/{_ICON}",
        swagger_ui_parameters=_OPTIONS,
    )
    # In another site's frame, a tricked click on "Execute" would pass for this origin's.
    page.headers["Content-Security-Policy"] = "frame-ancestors 'none'"
    return page


@router.get("/docs/example.onnx")
async def get_example_model(request: Request) -> Response:
    model = await asyncio.to_thread(examples.onnx_file)
    return Response(model, media_type="application/octet-stream")


@router.get("/docs/{name}")
async def get_asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _ASSETS:
        raise NotFound(f"The docs page has no file {quote(name)}.", "unknown_path")
    return FileResponse(str(files("fastapi_swagger.resources") / name))


@router.get("/openapi.json")
async def get_openapi(request: Request) -> Response:
    return Json(await asyncio.to_thread(request.app.openapi))
