"""A real opmill server in a process of its own, on a loopback port."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    models_dir: Path
    log: Path
    client: httpx.Client
    """Sends the server's API key, if it has one."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


@contextmanager
def running_server(folder, command=(sys.executable, "-m", "opmill", "serve"), **settings):
    """Start a server with these settings, such as `max_steps=3`, and wait until it is ready."""
    settings = {"port": free_port(), "models_dir": folder / "models", "workers": 1} | settings
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPMILL_")}
    env |= {f"OPMILL_{name.upper()}": str(value) for name, value in settings.items()}
    log = folder / "server.log"
    with log.open("ab") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    key = {"Authorization": f"Bearer {settings['api_key']}"} if "api_key" in settings else {}
    url = f"http://127.0.0.1:{settings['port']}"
    client = httpx.Client(base_url=url, headers=key, timeout=120, trust_env=False)

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return client.get("/health/ready").is_success

    try:
        wait_until(is_ready, 120)
        yield Server(process, settings["port"], Path(settings["models_dir"]), log, client)
    finally:
        client.close()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()
