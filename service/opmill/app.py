"""The FastAPI application."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from opmill import __version__, openapi
from opmill.engine.facade import Engine
from opmill.routes import docs, models, runs, status, v2
from opmill.settings import Settings
from opmill.v2.repository import Repository
from opmill.web.allocator import recycle_memory
from opmill.web.context import Context
from opmill.web.observer import Observer
from opmill.web.problems import ErrorReplies, route_path
from opmill.web.security import Guard, allowed_origins, is_public

# Tried in this order, so the busiest come first.
ROUTERS = (runs.router, v2.router, models.router, status.router, docs.router)


class App(FastAPI):
    def __init__(self, context: Context) -> None:
        super().__init__(
            title="opmill",
            version=__version__,
            description="Run tensor pipelines and ONNX models on MLX.",
            openapi_url=None,
            redirect_slashes=False,
            lifespan=_lifespan,
            middleware=_middleware(context),
            telemetry=_telemetry(),
        )
        self.context = context
        self.repository = Repository(context.engine)
        self.router.routes.extend(route for router in ROUTERS for route in router.routes)

    def build_middleware_stack(self) -> ASGIApp:
        """Ours alone. FastAPI's five layers serve features that DirectRoutes don't use."""
        app: ASGIApp = self.router
        for layer, args, kwargs in reversed(self.user_middleware):
            app = layer(app, *args, **kwargs)
        return app

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or openapi.build(self)
        return self.openapi_schema


def create_app(settings: Settings | None = None, engine: Engine | None = None) -> App:
    """With no `engine`, the app starts and stops one of its own, and is its only front end."""
    settings = settings or Settings()
    if engine is None:
        settings = settings.model_copy(update={"workers": 1})
    return App(Context(settings, engine or Engine(settings)))


def _telemetry() -> TelemetryConfig:
    """Unless it is off, FastAPI looks for providers on each request, which costs a twentieth."""
    on = "FASTAPI_OTEL_AUTO_CONFIGURE" in os.environ or "opentelemetry.sdk" in sys.modules
    return TelemetryConfig(
        tracing=on, metrics=on, logs=on, exclude=lambda scope: is_public(route_path(scope))
    )


def _middleware(context: Context) -> list[Middleware]:
    """Outermost first. A browser's preflight carries no key, so CORS comes before the guard."""
    origins = allowed_origins(context.settings)
    cors = Middleware(
        CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )
    return [
        Middleware(Observer, context),
        *([cors] if origins else []),
        Middleware(ErrorReplies),
        Middleware(Guard, context.settings),
    ]


@asynccontextmanager
async def _lifespan(app: App) -> AsyncIterator[None]:
    context = app.context
    async with context.engine as engine:
        chores = [asyncio.create_task(recycle_memory())]
        if context.settings.workers > 1:
            chores.append(asyncio.create_task(context.metrics.share(engine.runtime_dir)))
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
