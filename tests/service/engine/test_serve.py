"""`opmill serve` as a process."""

import asyncio
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from opmill.onnx_files import model_name
from tests.service.engine.support import adder, external_adder

psutil = pytest.importorskip("psutil")

STUCK_SERVER = """
import asyncio
from opmill.engine.facade import Engine
from opmill.engine.supervisor import Supervisor
from opmill.settings import Settings
from tests.service.engine.faulty import HANG
from tests.service.engine.support import pipeline

async def main(address):
    async with Engine(Settings(), address) as engine:
        stuck = asyncio.create_task(engine.run(pipeline([1] * 100_000, "neg", seed=HANG)))
        await asyncio.sleep(0.5)
        print(address, flush=True)
        await stuck

with Supervisor(Settings(), "tests.service.engine.faulty:main") as supervisor:
    asyncio.run(main(supervisor.address))
"""


@contextmanager
def serving(store, *arguments):
    command = [sys.executable, "-m", "opmill", "serve", "--port", "0", "--models-dir", store]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (re.search(r"Serving on (\S+),", line) for line in server.stderr)
            yield server, next(filter(None, urls))[1]
        finally:
            server.terminate()


def run(url, name):
    reply = httpx.post(f"{url}/v1/models/{name}/run", json={"inputs": {"x": [1]}}, timeout=60)
    return reply.json()["outputs"]["y"]["data"]


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while left := [process for process in processes if alive(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


def assert_drains(server, url):
    """A request that is under way at SIGTERM still gets its answer."""
    body = b'{"inputs": {"x": [2]}, "steps": ["neg"]}'
    address = ("127.0.0.1", httpx.URL(url).port)
    with socket.create_connection(address) as connection, connection.makefile("rb") as reply:
        head = "POST /v1/run HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b"100 Continue" in reply.readline()
        family = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        time.sleep(0.5)
        connection.sendall(body)
        assert b"[-2.0]" in reply.read()
    assert server.wait(30) == 0
    assert_gone(family)


def test_model_files_are_stored_once_and_sigterm_drains(tmp_path):
    model, data = external_adder(2)
    (tmp_path / "weights").mkdir()
    for name, content in {"my model.onnx": model, **data}.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):
        with serving(tmp_path / "store", tmp_path / "my model.onnx") as (server, url):
            assert run(url, "my_model") == [3]
            assert_drains(server, url)
    assert [path.name for path in (tmp_path / "store/my_model").iterdir()] == ["1"]


def test_workers_share_one_engine_and_are_replaced(tmp_path):
    def children(role):
        return [c for c in psutil.Process(server.pid).children() if role in c.cmdline()[-1]]

    async def many():
        return await asyncio.gather(*(asyncio.to_thread(run, url, "plus") for _ in range(12)))

    with serving(tmp_path, "--workers", "2") as (server, url):
        for amount in (1, 2):
            httpx.put(f"{url}/v1/models/plus", content=adder(amount), timeout=60).raise_for_status()
            assert asyncio.run(many()) == [[1 + amount]] * 12
        assert (len(children("engine")), len(children("front_end"))) == (1, 2)
        for worker in (workers := children("front_end")):
            worker.kill()
        assert_gone(workers)
        assert asyncio.run(many()) == [[3]] * 12
        assert_drains(server, url)


def test_nothing_outlives_a_sigkill_even_when_the_engine_is_stuck(tmp_path, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", STUCK_SERVER],
        env=os.environ
        | {"OPMILL_MODELS_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        scratch = Path(server.stdout.readline().strip())
        family = psutil.Process(server.pid).children(recursive=True)
        assert family
        server.send_signal(signal.SIGKILL)
    assert_gone(family)
    assert not scratch.exists()


def test_with_a_certificate_it_speaks_only_https(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=opmill -days 1 -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    monkeypatch.setenv("OPMILL_TLS_CERT", str(cert))
    monkeypatch.setenv("OPMILL_TLS_KEY", str(key))
    body = {"inputs": {"x": [2]}, "steps": ["neg"]}
    with serving(tmp_path / "store") as (_, url):
        trust = ssl.create_default_context(cafile=cert)
        reply = httpx.post(f"{url}/v1/run", json=body, verify=trust, timeout=60)
        assert (url[:6], reply.json()["outputs"]["output"]["data"]) == ("https:", [-2])
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{url.replace('https', 'http')}/v1/run", json=body)


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [
            sys.executable,
            "-m",
            "opmill",
            "serve",
            "--port",
            port,
            "--models-dir",
            tmp_path,
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"Can't listen on 127.0.0.1 port {port}" in done.stderr


@pytest.mark.parametrize(
    "path",
    ["/m/resnet.onnx", "/resnet/model.onnx", "/resnet/1/model.onnx", "/resnet/onnx/model.onnx"],
)
def test_a_model_file_is_named_after_itself_or_its_folder(path):
    assert model_name(Path(path)) == "resnet"
