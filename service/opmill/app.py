"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from opmill import openapi
from opmill.engine.facade import Engine
from opmill.routes import docs, models, runs, status
from opmill.settings import Settings
from opmill.web import problems
from opmill.web.context import Context
from opmill.web.observer import Observer
from opmill.web.security import Guard, allowed_origins, is_public

# Tried in this order, so the busiest come first.
ROUTERS = (runs.router, models.router, status.router, docs.router)


def create_app(settings: Settings | None = None, engine: Engine | None = None) -> FastAPI:
    """With no `engine`, the app starts and stops one of its own."""
    settings = settings or Settings()
    context = Context(settings, engine or Engine(settings))
    app = FastAPI(
        title="opmill",
        version=version("opmill"),
        description="Run tensor pipelines and ONNX models on MLX.",
        openapi_url=None,
        redirect_slashes=False,
        lifespan=partial(_lifespan, context),
        middleware=_middleware(context),
        exception_handlers=dict.fromkeys(problems.HANDLED, problems.handle),
        telemetry={"exclude": lambda scope: is_public(problems.route_path(scope))},
    )
    app.state.context = context
    app.router.routes.extend(route for router in ROUTERS for route in router.routes)
    app.openapi = cache(partial(openapi.build, app))  # type: ignore[method-assign]
    return app


def _middleware(context: Context) -> list[Middleware]:
    """Outermost first. A browser's preflight carries no key, so CORS comes before the guard."""
    stack = [Middleware(Observer, context)]
    if origins := allowed_origins(context.settings):
        stack.append(
            Middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["*"],
            )
        )
    return [*stack, Middleware(Guard, context.settings)]


@asynccontextmanager
async def _lifespan(context: Context, app: FastAPI) -> AsyncIterator[None]:
    async with context.engine as engine:
        if context.settings.workers == 1:
            yield
            return
        sharing = asyncio.create_task(context.metrics.share(engine.runtime_dir))
        try:
            yield
        finally:
            sharing.cancel()
