"""What the routes of one front end share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import Request

from opmill.engine.facade import Engine
from opmill.metrics import Metrics
from opmill.settings import Settings

T = TypeVar("T")
Args = TypeVarTuple("Args")

# A tensor of less text than this is read or written in a few milliseconds. Other requests can
# wait that long, and a thread would add a tenth to the cost.
OFFLOAD_BYTES = 4 << 20


class Context:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.limits = settings.limits
        self.engine = engine
        self.metrics = Metrics()
        self.body_bytes = 0
        """Of the requests being received or decoded."""
        # More threads would only take the GIL from the event loop more often.
        self._threads = ThreadPoolExecutor(2, "opmill-codec")

    async def offload(self, size: int, work: Callable[[*Args], T], *args: *Args) -> T:
        """Do `work` on `size` bytes: in a thread if it would keep other requests waiting."""
        if size < OFFLOAD_BYTES:
            return work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def context_of(request: Request) -> Context:
    context: Context = request.scope["app"].context
    return context
