import gzip
import json
import resource
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.service.server import wait_until
from tests.service.wire import RELU, SAVED_RELU, ok, refused

JSON_ENDPOINTS = [
    ("POST", "/v1/run"),
    ("POST", "/v1/batch"),
    ("POST", "/v1/stream"),
    ("POST", "/v1/models/m/run"),
    ("PUT", "/v1/models/m"),
]
LARGE = b"{" + b" " * 200_000 + b"}"


@pytest.fixture(scope="module")
def server(start_server):
    started = start_server(
        max_body_bytes=100_000,
        max_queue_bytes=120_000,
        max_reply_bytes=10_000,
        max_model_bytes=100_000,
        max_body_idle_seconds=1,
        max_json_depth=12,
        max_json_values=1000,
        max_rank=4,
        max_steps=3,
        max_batch_requests=2,
    )
    ok(started.client.put("/v1/models/m", json=SAVED_RELU))
    return started


def past(response, limit):
    problem = refused(response, 413)
    return problem["limit"] == limit and limit in problem["detail"]


def start_request(server, length, sent):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = b"POST /v1/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
    connection.sendall(head + sent)
    return connection


@pytest.mark.parametrize("endpoint", JSON_ENDPOINTS)
def test_json_bodies(client, endpoint):
    def send(content, **headers):
        return client.request(*endpoint, content=content, headers=headers)

    assert past(send(LARGE), "max_body_bytes")
    assert past(send(iter([LARGE])), "max_body_bytes")
    assert past(send(gzip.compress(LARGE), **{"Content-Encoding": "gzip"}), "max_body_bytes")
    assert past(send(b'{"a":' * 13 + b"1" + b"}" * 13), "max_json_depth")
    assert past(send(b'{"inputs":{"x":%b}}' % (b"[" * 9000 + b"]" * 9000)), "max_json_values")
    ok(client.post("/v1/run", json=RELU))


def test_a_body_declared_too_large_is_refused_unread(server):
    with start_request(server, 10**12, b"") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("length", [100, 50_000])
def test_a_body_that_stalls(server, length):
    with start_request(server, length, b"{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_bodies_under_way_count_towards_the_queue(server):
    padded = json.dumps(RELU) + " " * 60_000

    def post():
        return server.client.post("/v1/run", content=padded)

    def is_refused_beside_a_slow_client():
        with start_request(server, 99_000, b" " * 90_000):
            return any(reply.is_error and refused(reply, 429) for reply in (post(), post()))

    wait_until(is_refused_beside_a_slow_client)
    wait_until(lambda: post().is_success)


def test_rank_steps_and_batch(client):
    deep = {"inputs": {"x": np.ones([1] * 5).tolist()}}
    assert past(client.post("/v1/run", json=RELU | deep), "max_rank")
    assert past(client.post("/v1/models/m/run", json=deep), "max_rank")
    assert past(client.post("/v1/run", json=RELU | {"steps": ["relu"] * 4}), "max_steps")
    assert past(client.put("/v1/models/m", json=SAVED_RELU | {"steps": ["relu"] * 4}), "max_steps")
    assert past(client.post("/v1/batch", json={"requests": [RELU] * 3}), "max_batch_requests")


def test_replies(client):
    rows = {"inputs": {"x": {"shape": [10**9, 0], "data": []}}, "steps": ["identity"]}
    assert past(client.post("/v1/run", json=rows), "max_reply_bytes")
    assert past(client.post("/v1/stream", json=rows), "max_reply_bytes")
    half = RELU | {"inputs": {"x": [1.000001] * 600}}
    first, second = ok(client.post("/v1/batch", json={"requests": [half, half]}))["results"]
    assert first["outputs"]["output"]["shape"] == [600]
    assert second["error"]["limit"] == "max_reply_bytes"


@pytest.mark.parametrize("endpoint", [("PUT", "/v1/models/big"), ("POST", "/v1/check")])
def test_uploads(client, endpoint):
    large = bytes(200_000)
    for body in (
        {"content": large},
        {"content": iter([large])},
        {"files": {"model": large}},
        {"content": gzip.compress(large), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert past(client.request(*endpoint, **body), "max_model_bytes")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_front_end_that_runs_out_of_memory_refuses_and_goes_on(start_server):
    capped = start_server(device="cpu")
    pages = int(Path(f"/proc/{capped.process.pid}/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + (64 << 20)
    resource.prlimit(capped.process.pid, resource.RLIMIT_AS, (cap, cap))
    bomb = gzip.compress(b" " * 2**20) * 500
    response = capped.client.post("/v1/run", content=bomb, headers={"Content-Encoding": "gzip"})
    refused(response, 413, "out_of_memory")
    ok(capped.client.post("/v1/run", json=RELU))


def test_the_device_lists_the_limits(client):
    assert ok(client.get("/v1/device"))["limits"]["max_rank"] == 4
