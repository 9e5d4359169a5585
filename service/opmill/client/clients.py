"""The two clients. They differ only in how they wait: `calls` and `retries` have the logic."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import wraps
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

import httpx

from opmill.client import calls
from opmill.client.bodies import Files
from opmill.client.calls import Call
from opmill.client.retries import Retries, unreachable
from opmill.codec import Encoding
from opmill_ops.errors import Invalid, quote

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS = 10
# A proxy that the environment names can't reach this machine's own servers.
_DIRECT = dict.fromkeys(f"all://{host}" for host in ("localhost", "127.0.0.1", "[::1]"))

P = ParamSpec("P")
T = TypeVar("T")
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)
Build = Callable[Concatenate[Encoding, P], Call[T]]


class _Base(Generic[Http]):
    _make_http: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        encoding: Encoding = "base64",
        retries: int = 5,
        timeout: float | None = 660,
        **httpx_options: Any,
    ) -> None:
        """`url` and `api_key` default to OPMILL_URL and OPMILL_API_KEY. `timeout` is the seconds
        for which the server may be silent. The rest, such as `verify`, goes to httpx."""
        self.url = _parse_url(url or os.environ.get("OPMILL_URL") or DEFAULT_URL)
        self._encoding, self._retries = encoding, retries
        options = {"timeout": httpx.Timeout(timeout, connect=CONNECT_SECONDS), "mounts": _DIRECT}
        self._http: Http = type(self)._make_http(base_url=self.url, **options | httpx_options)
        if key := (api_key or os.environ.get("OPMILL_API_KEY", "")).strip():
            if not key.isprintable():
                raise Invalid("The API key has a line break or another control character in it.")
            self._http.headers.update({b"Authorization": f"Bearer {key}".encode()})

    def _request(self, call: Call[Any], content: Any) -> httpx.Request:
        return self._http.build_request(
            call.method,
            call.path,
            params={name: value for name, value in call.query.items() if value is not None},
            headers=call.body.headers if isinstance(call.body, Files) else None,
            content=content,
        )

    @contextmanager
    def _streaming(self) -> Iterator["_Lines"]:
        """A stream that has begun is not sent again, since its steps would repeat."""
        try:
            yield _Lines()
        except httpx.RequestError as error:
            raise unreachable(self.url, error) from error


def _blocking(build: Build[P, T]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = build(self._encoding, *args, **kwargs)
        return call.read(self._send(call).content)

    return wraps(build)(method)


def _blocking_lines(
    build: Build[P, T],
) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        call = build(self._encoding, *args, **kwargs)
        with closing(self._send(call, stream=True)) as response, self._streaming() as lines:
            for chunk in response.iter_bytes():
                yield from map(call.read, lines.ended_by(chunk))

    return wraps(build)(method)


def _awaitable(
    build: Build[P, T], *, reads_files: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        def make_call() -> Call[T]:
            return build(self._encoding, *args, **kwargs)

        call = await asyncio.to_thread(make_call) if reads_files else make_call()
        return call.read((await self._send(call)).content)

    return wraps(build)(method)


def _awaitable_lines(
    build: Build[P, T],
) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[T, None]]:
    async def method(
        self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[T, None]:
        call = build(self._encoding, *args, **kwargs)
        async with aclosing(await self._send(call, stream=True)) as response:
            with self._streaming() as lines:
                async for chunk in response.aiter_bytes():
                    for line in lines.ended_by(chunk):
                        yield call.read(line)

    return wraps(build)(method)


class Client(_Base[httpx.Client]):
    """Threads may share one."""

    _make_http = httpx.Client

    run = _blocking(calls.run)
    batch = _blocking(calls.batch)
    stream = _blocking_lines(calls.stream)
    push = _blocking(calls.push)
    save_pipeline = _blocking(calls.save_pipeline)
    check = _blocking(calls.check)
    models = _blocking(calls.models)
    describe = _blocking(calls.describe)
    delete = _blocking(calls.delete)
    ops = _blocking(calls.ops)
    op = _blocking(calls.op)
    device = _blocking(calls.device)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[Any], *, stream: bool = False) -> httpx.Response:
        retries = Retries(self._retries, call.is_pure, self.url)
        while True:
            try:
                response = self._http.send(self._request(call, call.body), stream=stream)
                if response.is_success:
                    return response
                response.read()
                pause = retries.after_refusal(response)
            except httpx.RequestError as error:
                pause = retries.after_failure(error)
            time.sleep(pause)


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client` for asyncio."""

    _make_http = httpx.AsyncClient

    run = _awaitable(calls.run)
    batch = _awaitable(calls.batch)
    stream = _awaitable_lines(calls.stream)
    push = _awaitable(calls.push, reads_files=True)
    save_pipeline = _awaitable(calls.save_pipeline)
    check = _awaitable(calls.check, reads_files=True)
    models = _awaitable(calls.models)
    describe = _awaitable(calls.describe)
    delete = _awaitable(calls.delete)
    ops = _awaitable(calls.ops)
    op = _awaitable(calls.op)
    device = _awaitable(calls.device)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, call: Call[Any], *, stream: bool = False) -> httpx.Response:
        retries = Retries(self._retries, call.is_pure, self.url)
        while True:
            content = _each_chunk(call.body) if isinstance(call.body, Files) else call.body
            try:
                response = await self._http.send(self._request(call, content), stream=stream)
                if response.is_success:
                    return response
                await response.aread()
                pause = retries.after_refusal(response)
            except httpx.RequestError as error:
                pause = retries.after_failure(error)
            await asyncio.sleep(pause)


class _Lines:
    """httpx's own would also end a line at U+2028, which JSON may have in a name."""

    def __init__(self) -> None:
        self._begun: list[bytes] = []

    def ended_by(self, chunk: bytes) -> Iterator[bytes]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, self._begun = b"".join([*self._begun, end]), []
            yield line
        self._begun.append(rest)


async def _each_chunk(files: Files) -> AsyncIterator[bytes]:
    for chunk in files:
        yield chunk
        await asyncio.sleep(0)  # a quick network would otherwise keep other tasks waiting


def _parse_url(text: str) -> httpx.URL:
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise Invalid(f"{quote(text)} is not a server's URL, such as {DEFAULT_URL}.", "invalid_url")
