"""Stop work whose client has left."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive

# Listening takes a task, which would cost a quick request more than it could save.
LISTEN_AFTER_SECONDS = 0.02


class WhileConnected:
    """A `with` block that is cancelled, and raises ClientDisconnect, if the client leaves.

    Enter it only after the body has been read.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._left = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._pending: asyncio.TimerHandle | asyncio.Task[None] = task.get_loop().call_later(
            LISTEN_AFTER_SECONDS, self._start_listening
        )

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pending.cancel()
        if self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    def _start_listening(self) -> None:
        self._pending = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._task.cancel()
