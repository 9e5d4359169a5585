"""Run the service: one supervised engine, and one or more front ends."""

import asyncio
import gc
import logging
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import uvicorn

from opmill.app import create_app
from opmill.engine.facade import Engine
from opmill.engine.supervisor import Supervisor
from opmill.faults import Unavailable
from opmill.logs import configure_logging
from opmill.onnx_files import external_data, model_name
from opmill.process import Child
from opmill.settings import Settings
from opmill.store.catalog import Catalog
from opmill.store.manifest import ONNX_FILE, checksum, read_manifest
from opmill.store.names import data_file_path
from opmill.web.protocol import OneWriteProtocol
from opmill_ops.errors import Invalid, OpmillError
from opmill_ops.options import ModelOptions

log = logging.getLogger(__name__)

_BACKLOG = 2048
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: Settings, model_files: Sequence[Path] = ()) -> None:
    """Store `model_files`, then serve until SIGINT or SIGTERM. Raises OpmillError if it can't."""
    _set_up(settings)
    with ExitStack() as stack:
        sockets = [stack.enter_context(each) for each in _bind(settings)]
        address = stack.enter_context(Supervisor(settings)).address
        if model_files:
            asyncio.run(_store_files(settings, address, model_files))
        config = _configure(settings, address)
        for each in sockets:
            each.listen(_BACKLOG)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"{'https' if config.is_ssl else 'http'}://{host}:{sockets[0].getsockname()[1]}"
        log.info("Serving on %s, with the models in %s", url, settings.models_dir)
        if settings.workers == 1:
            _run(config, sockets[0])
        else:
            _run_workers(settings, address, sockets)


def front_end(argument: tuple[Settings, Path, int]) -> None:
    """A worker process."""
    settings, address, descriptor = argument
    _set_up(settings)
    _run(_configure(settings, address), socket.socket(fileno=descriptor))


def _set_up(settings: Settings) -> None:
    def stop(*_: object) -> NoReturn:
        raise SystemExit(0)

    configure_logging(settings)
    # uvicorn takes these over while it serves, and passes them on once it has drained.
    for number in _STOP_SIGNALS:
        signal.signal(number, stop)


def _bind(settings: Settings) -> list[socket.socket]:
    """A socket for each worker."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])
        first = socket.socket(family)
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        first.bind(address)
        if settings.workers == 1 or sys.platform != "linux":
            return [first] * settings.workers
        # Workers that share one socket take connections very unevenly; Linux can deal them out.
        # The plain bind above has shown that no other server is on the port.
        with first:
            address = first.getsockname()
        return [
            socket.create_server(address, family=family, reuse_port=True)
            for _ in range(settings.workers)
        ]
    except OSError as error:
        raise Unavailable(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}."
        ) from None


def _configure(settings: Settings, address: Path) -> uvicorn.Config:
    config = uvicorn.Config(
        create_app(settings, Engine(settings, address)),
        loop="uvloop",
        http=OneWriteProtocol,
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than load balancers keep an idle connection, so that they close it first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=round(settings.drain_seconds),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise Invalid(f"tls_cert and tls_key must be a certificate and its key: {error}") from None
    return config


def _run(config: uvicorn.Config, listener: socket.socket) -> None:
    gc.freeze()  # or each full collection walks every imported module, with requests waiting
    server = uvicorn.Server(config)
    server.run([listener])
    if not server.started:
        raise Unavailable("The service could not start; the log says why.")


def _run_workers(settings: Settings, address: Path, sockets: Sequence[socket.socket]) -> None:
    def start(listener: socket.socket) -> Child:
        descriptor = listener.fileno()
        return Child(
            f"{__name__}:front_end", (settings, address, descriptor), [descriptor], address
        )

    workers = [start(listener) for listener in sockets]
    try:
        while True:
            time.sleep(0.2)
            for index, worker in enumerate(workers):
                if worker.poll() is not None:
                    log.error("A front end stopped, and is being restarted")
                    worker.end()
                    workers[index] = start(sockets[index])
    finally:
        for listener, worker in zip(sockets, workers, strict=True):
            listener.close()
            worker.terminate()
        deadline = time.monotonic() + settings.drain_seconds + 2
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(deadline - time.monotonic())
            worker.end()


async def _store_files(settings: Settings, address: Path, paths: Sequence[Path]) -> None:
    by_name: dict[str, Path] = {}
    for path in paths:
        if (other := by_name.setdefault(name := model_name(path), path)) != path:
            raise Invalid(f"{other} and {path} would both be called {name!r}. Rename one.")
    async with Engine(settings, address) as engine:
        for name, path in by_name.items():
            try:
                await _store_file(engine, name, path)
            except OpmillError as error:
                error.detail = f"{path}: {error.detail}"
                raise
            log.info("%s is the model %r", path, name)


async def _store_file(engine: Engine, name: str, path: Path) -> None:
    data = external_data(path)
    sha256 = {str(data_file_path(part)): checksum(file) for part, file in data.items()}
    # Starting again with the same file adds no version.
    with suppress(OpmillError):
        newest = Catalog(engine.settings.models_dir).find(name, None).folder
        manifest = read_manifest(newest)
        if manifest and manifest.sha256 == sha256 | {ONNX_FILE: checksum(path)}:
            manifest.verify(newest)
            return
    async with engine.stage(name) as upload:
        for part, file in [(None, path), *data.items()]:
            upload.begin(part)
            with file.open("rb") as source:
                while chunk := source.read(1 << 20):
                    upload.write(chunk)
        await engine.commit(upload, ModelOptions())
