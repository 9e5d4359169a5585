"""Requests per second, by wrk, from a server that has just given the right answers."""

import json
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.report import Figures
from benchmarks.servers import HOST, Refused, Server, exchange
from benchmarks.timing import check
from opmill_ops.tensors import HostArray

SCRIPT = Path(__file__).with_suffix(".lua")
WARM_UP_SECONDS = 8
# How much longer a warm-up may last while the server still compiles kernels.
COMPILE_SECONDS = 10
# wrk leaves out the requests in flight at the end, which counts against a slow server. So a run
# is stretched, up to MAX_STRETCH times, to give each connection this many replies.
REPLIES_EACH = 10
MAX_STRETCH = 4


@dataclass(frozen=True)
class Traffic:
    """Bodies to send in turn, with the answers to the first few."""

    path: str
    bodies: Sequence[bytes]
    answers: Sequence[HostArray]
    # Takes the body and the headers of a reply.
    read: Callable[[bytes, Any], HostArray]
    headers: Mapping[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


def ask(server: Server, traffic: Traffic, index: int = 0) -> float:
    """Send one body, check its answer, and return the error."""
    with server.connect() as connection:
        reply = exchange(connection, "POST", traffic.path, traffic.bodies[index], traffic.headers)
    return check(traffic.read(*reply), traffic.answers[index])


def verify(server: Server, traffic: Traffic, connections: int) -> float:
    """Check the known answers, with as many in flight as a server might batch."""
    with ThreadPoolExecutor(connections) as pool:
        return max(pool.map(lambda index: ask(server, traffic, index), range(len(traffic.answers))))


def wrk(server: Server, traffic: Traffic, connections: int, seconds: float) -> Figures:
    threads = min(connections, max(1, (os.cpu_count() or 1) // 4))
    command = ["wrk", f"-t{threads}", f"-c{connections}", f"-d{math.ceil(seconds)}s"]
    command += ["--timeout=60s", f"--script={SCRIPT}"]
    command += [f"--header={name}: {value}" for name, value in traffic.headers.items()]
    with tempfile.TemporaryDirectory() as folder:
        for index, body in enumerate(traffic.bodies):
            Path(folder, str(index)).write_bytes(body)
        url = f"http://{HOST}:{server.port}{traffic.path}"
        printed = subprocess.check_output([*command, url, "--", folder, str(len(traffic.bodies))])
    totals = json.loads(printed.splitlines()[-1])
    if totals["refused"] or totals["broken"]:
        raise Refused(f"Requests failed under load: {totals}")
    # This one queues behind those that wrk abandoned, so the next round starts on an idle server.
    ask(server, traffic)
    return {
        "requests/s": totals["requests"] / totals["us"] * 1e6,
        "p50 ms": totals["p50"] / 1000,
        "p99 ms": totals["p99"] / 1000,
    }


def warm_up(server: Server, traffic: Traffic, connections: int) -> float:
    """Apply load until the rate is level, or for WARM_UP_SECONDS, and return the last rate."""
    end = time.monotonic() + WARM_UP_SECONDS
    latest, rate = end + COMPILE_SECONDS, 0.0
    while time.monotonic() < end:
        before, rate = rate, wrk(server, traffic, connections, 1)["requests/s"]
        if server.settle():
            end = max(end, min(time.monotonic() + 2, latest))
        elif rate and math.isclose(rate, before, rel_tol=0.15):
            break
    return rate


def throughput(server: Server, traffic: Traffic, connections: int, seconds: float) -> Figures:
    error = verify(server, traffic, connections)
    rate = warm_up(server, traffic, connections)
    needed = REPLIES_EACH * connections / rate if rate else math.inf
    stretched = min(max(seconds, needed), MAX_STRETCH * seconds)
    return {**wrk(server, traffic, connections, stretched), "error": error}
