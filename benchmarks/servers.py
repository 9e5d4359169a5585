"""Servers on loopback, each in a scratch folder, and the calls that we make to them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import psutil

from tests.models.cache import ROOT, cached_folder

HOST = "127.0.0.1"
PROJECT = Path(__file__).parent.parent
START_SECONDS = 150
STOP_SECONDS = 15
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Refused(Exception):
    pass


def exchange(
    connection: HTTPConnection, method: str, path: str, body: Any, headers: Mapping[str, str]
) -> tuple[bytes, Any]:
    """Return the body and the headers of a successful reply."""
    connection.request(method, path, body, headers)
    reply = connection.getresponse()
    content = reply.read()
    if reply.status >= 300:
        raise Refused(f"{method} {path} gave {reply.status}: {content[:500]!r}")
    return content, reply.headers


class Server:
    """Runs `command` with `--port N` after it."""

    def __init__(
        self, command: Sequence[str | Path], ready_path: str, environment: Mapping[str, str]
    ) -> None:
        self._ready_path = ready_path
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        with socket.create_server((HOST, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        search_path = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
        private = {"TMPDIR": self._scratch.name, "PYTHONPATH": search_path}
        private["OPMILL_TEST_MODELS"] = str(ROOT)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--port", str(self.port)],
                cwd=self._scratch.name,
                env={**os.environ, **NO_TELEMETRY, **private, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(HOST, self.port, timeout=START_SECONDS, blocksize=1 << 20))

    def call(self, method: str, path: str, body: Any = None) -> bytes:
        with self.connect() as connection:
            return exchange(connection, method, path, body, {})[0]

    def wait_until_ready(self) -> None:
        end = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < end:
            with suppress(OSError, Refused):
                self.call("GET", self._ready_path)
                return
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self._log.read_text()[-1500:]}")

    def settle(self) -> bool:
        """Wait for work that load has started in the background, and say if there was any."""
        return False

    def pause(self) -> None:
        """Keep an idle server that polls its queue off the cores, until `running`."""
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.resume()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def stop(self) -> None:
        family = self._family()
        self.resume()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._scratch.cleanup()

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        leader = psutil.Process(self._process.pid)
        return [leader, *leader.children(recursive=True)]


class Opmill(Server):
    def __init__(self, name: str, device: str, *flags: str) -> None:
        command = [sys.executable, "-m", "opmill", "serve", "--host", HOST, "--device", device]
        kernels = {"OPMILL_CACHE_DIR": str(ROOT / "kernels" / f"served-{name}")}
        super().__init__([*command, "--models-dir", "models", *flags], "/health/ready", kernels)

    def upload(self, target: str, model: bytes) -> None:
        """`target` is the model's name, with any upload options as a query."""
        self.call("PUT", f"/v1/models/{target}", model)

    def settle(self) -> bool:
        waited = False
        while json.loads(self.call("GET", "/v1/device"))["plans_compiling"]:
            waited = True
            time.sleep(0.2)
        return waited

    def describe_device(self) -> dict[str, str]:
        facts = json.loads(self.call("GET", "/v1/device"))
        return {key: facts[key] for key in ("device", "backend", "name", "blas")}


def python_with(name: str, *requirements: str) -> Path:
    """The interpreter of a cached environment, for a peer whose needs clash with opmill's."""

    def install(folder: Path) -> None:
        create = ["uv", "venv", "-q", "--relocatable", "--python", sys.executable, str(folder)]
        subprocess.run(create, check=True)
        subprocess.run(["uv", "pip", "install", "-q", "-p", folder, *requirements], check=True)

    return cached_folder(f"peers/{name}", install) / "bin" / "python"
