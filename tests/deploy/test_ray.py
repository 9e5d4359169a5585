"""`opmill ray` on a real cluster of its own. It is slow to start, so it has one long test."""

import ipaddress
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from opmill.client import Client, DeadlineExceeded, LimitExceeded
from tests.service.engine.support import endless_loop
from tests.service.server import running_server, wait_until
from tests.service.wire import model_file

RAY = (sys.executable, "-m", "opmill", "ray")
KEY = "a key"


def adder(amount):
    return model_file(f"(float[n] x) => (float[n] y) <float c = {{{amount}}}> {{ y = Add(x, c) }}")


@contextmanager
def cluster(folder, *variables, **settings):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        # Each of a dozen processes would otherwise compile Ray's source again.
        command = [
            "env",
            "-u",
            "PYTHONDONTWRITEBYTECODE",
            f"RAY_TMPDIR={scratch}",
            *variables,
            *RAY,
        ]
        with running_server(folder, command, api_key=KEY, **settings) as server:
            wait_until(lambda: f"Serving on {server.url}" in server.log.read_text())
            yield server, scratch


def test_replicas_share_a_store_outlive_each_other_and_drain(tmp_path):
    with cluster(tmp_path, max_reply_bytes="1MiB") as (server, _):
        processes = psutil.Process(server.process.pid).children(recursive=True)
        check_only_loopback_is_used(processes)
        check_changes_reach_both_replicas(server.client)
        check_replies_are_as_without_ray(server)
        check_a_killed_replica_loses_no_request(server, processes)
        processes += psutil.Process(server.process.pid).children(recursive=True)
        check_sigterm_drains(server)
        wait_until(lambda: not any(map(is_alive, processes)))


def check_only_loopback_is_used(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            # The dashboard's process is the one that would call cloud metadata addresses.
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            for each in process.net_connections():
                addresses |= {end.ip for end in (each.laddr, each.raddr) if end}
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def from_each_replica(http, count=2):
    replies = {}

    def ask():
        reply = http.post("/v1/models/add/run", json={"inputs": {"x": [0]}})
        outcome = reply.json()["outputs"]["y"]["data"] if reply.is_success else reply.status_code
        if "x-replica" in reply.headers:
            replies.setdefault(reply.headers["x-replica"], outcome)
        return len(replies) == count

    wait_until(ask, 120)
    return list(replies.values())


def check_changes_reach_both_replicas(http):
    assert from_each_replica(http) == [404, 404]
    assert http.put("/v1/models/add", content=adder(1)).is_success
    assert from_each_replica(http) == [[1], [1]]
    assert http.put("/v1/models/add", content=adder(2)).is_success
    assert from_each_replica(http) == [[2], [2]]
    assert http.delete("/v1/models/add").is_success
    assert from_each_replica(http) == [404, 404]
    # Version 1 again, and not the one that a replica may remember.
    assert http.put("/v1/models/add", content=adder(3)).is_success
    assert from_each_replica(http) == [[3], [3]]


def check_replies_are_as_without_ray(server):
    refused = server.client.get("/v1/models", headers={"Authorization": "", "X-Request-ID": "a"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (401, "a")
    scrape = server.client.get("/metrics")
    samples = [s for family in text_string_to_metric_families(scrape.text) for s in family.samples]
    assert {sample.labels["replica"] for sample in samples} == {scrape.headers["x-replica"]}
    assert any(sample.labels.get("route") == "/v1/models/{name}/run" for sample in samples)
    with Client(server.url, api_key=KEY) as client:
        steps = client.stream(["neg", "abs"], {"x": np.float32([2])})
        assert [value.tolist() for step in steps for value in step.values()] == [[-2], [2]]
        with pytest.raises(LimitExceeded, match="whole stream"):
            list(client.stream(["neg"] * 10, {"x": np.ones(50_000, np.float32)}))


def check_a_killed_replica_loses_no_request(server, processes):
    numbers, answered, stop = itertools.count(), [], threading.Event()

    def load(size):
        while not stop.is_set():
            x = np.full(size, next(numbers), np.float32)
            np.testing.assert_array_equal(client.run("add", {"x": x})["y"], x + 3)
            answered.append(size)

    def wait_for_answers(count):
        wait_until(lambda: len(answered) >= count or any(each.done() for each in callers))

    with Client(server.url, api_key=KEY) as client, ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(load, size) for size in (1, 1, 1, 1, 100_000, 100_000)]
        try:
            wait_for_answers(30)
            replica = next(p for p in processes if is_alive(p) and is_replica(p))
            engine = replica.children(recursive=True)
            replica.kill()
            wait_for_answers(len(answered) + 60)
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    wait_until(lambda: not any(map(is_alive, engine)))
    assert from_each_replica(server.client) == [[3], [3]]  # one of them is its replacement


def check_sigterm_drains(server):
    assert server.client.put("/v1/models/endless", content=endless_loop()).is_success
    steps = ["neg", {"op": "model", "attrs": {"name": "endless"}}]
    with Client(server.url, api_key=KEY) as client:
        stream = client.stream(steps, {"x": np.float32([1])}, timeout_ms=3000)
        next(stream)
        server.process.terminate()
        wait_until(lambda: server.client.get("/v1/models").status_code == 503)
        with pytest.raises(DeadlineExceeded):  # its own time ran out, and nothing cut it off
            next(stream)
    assert server.process.wait(60) == 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_replica(process):
    return "ray::ServeReplica" in " ".join(process.cmdline())


def opmill_ray(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPMILL_")}
    # Ray would otherwise aim at a public DNS server to learn this machine's address.
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    return subprocess.run([*RAY, *arguments], env=env | variables, capture_output=True, text=True)


def test_joining_a_cluster_needs_a_key():
    done = opmill_ray("--address", "127.0.0.1:1")
    assert done.returncode == 1
    assert "OPMILL_API_KEY" in done.stderr


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = opmill_ray("--port", str(taken.getsockname()[1]))
    assert done.returncode == 1
    assert "in use" in done.stderr


@pytest.mark.skipif(not os.environ.get("TEST_RAY_JOIN"), reason="set TEST_RAY_JOIN=1")
def test_deploying_to_a_running_cluster_and_killing_it(tmp_path):
    with cluster(tmp_path, "RAY_AUTH_TOKEN=token") as (server, scratch):
        assert server.client.put("/v1/models/add", content=adder(1)).is_success
        done = opmill_ray(
            *("--address", "auto", "--replicas", "3", "--models-dir", str(server.models_dir)),
            OPMILL_API_KEY=KEY,
            RAY_TMPDIR=scratch,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN="token",
        )
        assert done.returncode == 0, done.stderr
        assert f"Serving on {server.url}, with 3 replicas" in done.stderr
        assert from_each_replica(server.client, 3) == [[1], [1], [1]]
        processes = psutil.Process(server.process.pid).children(recursive=True)
        check_only_loopback_is_used(processes)
        server.process.kill()
        # Ray's two agents first spend a minute trying to report it.
        wait_until(lambda: not any(map(is_alive, processes)), 120)
