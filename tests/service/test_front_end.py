"""The front end over a stand-in engine, for moments that a real one doesn't give on demand."""

import asyncio
import json
import socket
import threading
from contextlib import nullcontext

import httpx
import numpy as np
import pytest
import uvicorn

from opmill.app import create_app
from opmill.engine.messages import RunResult, StreamedStep
from opmill.faults import Overloaded, Unavailable
from opmill.settings import Settings
from opmill.web import body, runs
from opmill.web.protocol import OneWriteProtocol
from opmill_ops.errors import DeadlineExceeded
from tests.service.server import wait_until
from tests.service.wire import RELU, ok, refused


class StandIn(nullcontext):
    """Raises `error`; or works until cancelled if `is_slow`; or sends its inputs back."""

    def __init__(self):
        super().__init__(self)
        self.ready, self.error, self.is_slow = True, None, False
        self.started, self.cancelled = threading.Event(), threading.Event()

    def check_room(self, nbytes=0):
        pass

    async def run(self, request):
        if self.error:
            raise self.error
        self.started.set()
        try:
            await asyncio.sleep(100 if self.is_slow else 0)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return RunResult(dict(request.inputs), None, None, "cpu", None, 1, 0, 0, 0)

    async def describe(self, name, version):
        await self.run(None)

    async def batch(self, requests):
        return [await self.run(request) for request in requests]

    async def stream(self, request):
        yield StreamedStep(0, "relu", {"y": np.float32([1])}, "cpu", 0)
        await self.run(request)


@pytest.fixture
def engine():
    return StandIn()


@pytest.fixture
def app(engine):
    return create_app(Settings(), engine)


@pytest.fixture
def client(app):
    config = uvicorn.Config(app, host="127.0.0.1", port=0, http=OneWriteProtocol, log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_until(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client:
        yield client
    server.should_exit = server.force_exit = True
    thread.join()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Overloaded("Full."), 429),
        (Unavailable("Down."), 503),
        (DeadlineExceeded("Late."), 504),
        (MemoryError(), 413),
    ],
)
def test_statuses(client, engine, error, status):
    engine.error = error
    response = client.post("/v1/run", json=RELU)
    refused(response, status)
    assert ("retry-after" in response.headers) == (status in (429, 503))


def test_our_own_fault_is_logged_and_not_shown(client, engine, caplog):
    engine.error = KeyError("private")
    assert "private" not in str(refused(client.post("/v1/run", json=RELU), 500, "internal_error"))
    wait_until(lambda: "private" in caplog.text)


def test_readiness_follows_the_engine(client, engine):
    ok(client.get("/health/ready"))
    engine.ready = False
    refused(client.get("/health/ready"), 503)
    ok(client.get("/health/live"))


@pytest.mark.parametrize(
    ("path", "request_body"),
    [
        ("/v1/run", RELU),
        ("/v1/batch", {"requests": [RELU]}),
        ("/v1/stream", RELU),
        ("/v1/models/loading/run", {}),
    ],
)
def test_work_is_dropped_when_its_client_leaves(client, engine, caplog, path, request_body):
    engine.is_slow = True
    text = json.dumps(request_body)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        connection.sendall((head + text).encode())
        assert engine.started.wait(30)
        assert not engine.cancelled.wait(0.1)
    assert engine.cancelled.wait(30)
    ok(client.get("/health/live"))
    assert not caplog.records


def test_the_timeout_covers_waiting_for_a_model_to_load(client, engine):
    engine.is_slow = True
    refused(client.post("/v1/models/loading/run", json={"timeout_ms": 20}), 504)
    batch = {"requests": [{"model": "loading", "timeout_ms": 20}]}
    assert ok(client.post("/v1/batch", json=batch))["results"][0]["error"]["status"] == 504


def test_a_stream_sends_each_line_as_it_comes(client, engine):
    engine.is_slow = True
    with client.stream("POST", "/v1/stream", json=RELU) as response:
        assert json.loads(next(response.iter_lines()))["step"] == 0


@pytest.mark.parametrize(
    ("module", "stage"), [(body, "read_json"), (runs, "decode_value"), (runs, "encode_values")]
)
def test_health_answers_while_a_large_tensor_is_worked_on(client, monkeypatch, module, stage):
    original, health = getattr(module, stage), []

    def asking_for_health(*args, **kwargs):
        health.append(client.get("/health/live", timeout=5).status_code)
        return original(*args, **kwargs)

    monkeypatch.setattr(module, stage, asking_for_health)
    assert client.post("/v1/run", json=RELU | {"inputs": {"x": [0.125] * 1_000_000}}).is_success
    assert health == [200]


def test_opentelemetry_gets_a_span_for_a_run_and_none_for_health(request, monkeypatch):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    # An app traces only if the SDK is there when it is made.
    client = request.getfixturevalue("client")
    client.get("/health/live")
    reply = ok(client.post("/v1/run", json=RELU, headers={"traceparent": f"00-{7:032}-{1:016}-01"}))
    wait_until(exporter.get_finished_spans)
    (span,) = exporter.get_finished_spans()
    assert (span.name, span.context.trace_id) == ("POST /v1/run", 7)
    assert span.attributes["opmill.decode_ms"] == reply["timing"]["decode_ms"]
