"""One test for both clients: the async one is driven as though it were blocking."""

import asyncio
import inspect
from contextlib import ExitStack, suppress

import pytest

from opmill.client import AsyncClient, Client


class Awaited:
    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call(*args, **kwargs):
            pending = getattr(self._client, name)(*args, **kwargs)
            return self._each(pending) if inspect.isasyncgen(pending) else self._runner.run(pending)

        return call

    def _each(self, generator):
        async def step():
            return await anext(generator)

        with suppress(StopAsyncIteration):
            while True:
                yield self._runner.run(step())


@pytest.fixture(params=["blocking", "async"])
def any_client(request):
    """Makes clients, which are closed with the test."""
    with ExitStack() as stack:

        def make(*args, **kwargs):
            if request.param == "blocking":
                return stack.enter_context(Client(*args, **kwargs))
            client = Awaited(AsyncClient(*args, **kwargs), stack.enter_context(asyncio.Runner()))
            stack.callback(client.aclose)
            return client

        yield make
