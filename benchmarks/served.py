"""Over HTTP at 1 and 64 connections, beside LitServe with PyTorch.

A network's servers start together. Then all are paused but the one that is being timed.
Mixed lengths are measured on MiniLM, or on the text models that --models names.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.bodies import read_output, write_run
from benchmarks.load import Traffic, throughput, verify, warm_up
from benchmarks.networks import LENGTH_NAME, OUTPUT, TOKENS, Network, chosen_networks
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.servers import Opmill, Server
from benchmarks.workers import Workers
from tests.models.zoo import onnx_runtime

_AGAINST_LITSERVE = {"default / best LitServe": ("opmill default", "LitServe")}
SERVED = Table(
    "served",
    "Served, requests/s (LitServe as batch size/timeout in ms/workers/API servers)",
    {**_AGAINST_LITSERVE, "workers / best LitServe": ("opmill --workers", "LitServe")},
)
MIXED = Table(
    "mixed-lengths",
    "Served, lengths drawn from 8 to 256, requests/s",
    {"pad / default": ("opmill ?pad", "opmill default"), "pad / LitServe": ("opmill ?pad", "Lit")},
)
TABLES = (SERVED, MIXED)

BUSY = 64
CHECKED = 12


class LitSetting(NamedTuple):
    batch: int
    timeout_ms: int
    workers: int
    servers: int


UNBATCHED = LitSetting(1, 0, 1, 1)
BATCHED = (LitSetting(16, 5, 3, 4), LitSetting(32, 5, 2, 6))


class Run(NamedTuple):
    table: Table
    connections: int
    column: str
    server: Server
    traffic: Traffic
    # The model's name with its upload options, for opmill.
    upload: str | None = None


def make_traffic(network: Network, options: Options) -> dict[str, Traffic]:
    """LitServe's requests for each table."""
    reference = onnx_runtime(network.path)
    lengths = {SERVED.name: [TOKENS] * CHECKED}
    if network.name == "minilm" or (network.reads_text and options.models):
        lengths[MIXED.name] = np.random.default_rng(0).integers(8, 257, 1000).tolist()
    encoding = "json" if network.reads_text else "base64"
    traffic = {}
    for name in filter(options.wants_table, lengths):
        inputs = [network.inputs(1, length, seed) for seed, length in enumerate(lengths[name])]
        bodies = [write_run(one, encoding) for one in inputs]
        answers = [reference(one)[OUTPUT] for one in inputs[:CHECKED]]
        traffic[name] = Traffic("/predict", bodies, answers, read_output)
    return traffic


def opmill_runs(
    network: Network, traffic: dict[str, Traffic], options: Options, stack: ExitStack
) -> Iterator[Run]:
    def run_on(server: Server, table: Table, connections: int, column: str, upload: str) -> Run:
        path = f"/v1/models/{upload.partition('?')[0]}/run"
        requests = replace(traffic[table.name], path=path)
        return Run(table, connections, f"opmill {column}", server, requests, upload)

    def start(variant: str, *flags: str) -> Server:
        return stack.enter_context(Opmill(f"{network.name}-{variant}", options.device, *flags))

    if SERVED.name in traffic:
        default = start("default")
        yield run_on(default, SERVED, 1, "default", "model")
        yield run_on(default, SERVED, BUSY, "default", "model")
        flags = ("--workers", str(options.workers))
        yield run_on(start("workers", *flags), SERVED, BUSY, " ".join(flags), "model")
    if MIXED.name in traffic:
        yield run_on(start("mixed"), MIXED, BUSY, "default", "model")
        yield run_on(start("padded"), MIXED, BUSY, "?pad=", f"model?pad={LENGTH_NAME}")


def litserve_runs(
    network: Network, traffic: dict[str, Traffic], options: Options, stack: ExitStack
) -> Iterator[Run]:
    def start(setting: LitSetting) -> tuple[str, Server]:
        flags = {**setting._asdict(), "network": network.name, "exporter": network.exporter}
        flags |= {"tiny": int(network.tiny), "device": options.device}
        command = [sys.executable, "-m", "benchmarks.peers.litserve_network"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        server = stack.enter_context(Server(command, "/health", {"OMP_NUM_THREADS": "1"}))
        return f"LitServe {'/'.join(map(str, setting))}", server

    if SERVED.name in traffic:
        yield Run(SERVED, 1, *start(UNBATCHED), traffic[SERVED.name])
    for setting in BATCHED[: 1 if options.tiny else None] if traffic else ():
        column, server = start(setting)
        for table in TABLES:
            if table.name in traffic:
                yield Run(table, BUSY, column, server, traffic[table.name])


def make_ready(network: Network, run: Run) -> None:
    run.server.wait_until_ready()
    if isinstance(run.server, Opmill) and run.upload:
        run.server.upload(run.upload, network.path.read_bytes())
        # Kernels are compiled here, while the other servers are starting too.
        verify(run.server, run.traffic, BUSY)
        warm_up(run.server, run.traffic, BUSY)


def measure(run: Run, ready: Future[None], seconds: float) -> Figures:
    ready.result()
    with run.server.running():
        return throughput(run.server, run.traffic, run.connections, seconds)


def serve_network(network: Network, report: Report, options: Options) -> None:
    traffic = make_traffic(network, options)
    with ThreadPoolExecutor(16) as pool, ExitStack() as stack:
        runs: list[Run] = []
        if options.wants_peer("opmill"):
            runs += opmill_runs(network, traffic, options, stack)
        if options.wants_peer("litserve"):
            runs += litserve_runs(network, traffic, options, stack)
        by_server = {run.server: run for run in runs}
        ready = {server: pool.submit(make_ready, network, run) for server, run in by_server.items()}
        wait(ready.values())
        report.progress(f"started {len(ready)} servers for {network.name}")
        if runs and isinstance(first := runs[0].server, Opmill):
            with report.attempt("device"):
                report.note("served device", first.describe_device())
        for server in ready:
            server.pause()
        for run in runs:
            row = f"{network.name}, {run.connections} at once"
            take = partial(measure, run, ready[run.server], options.duration(3))
            report.measure(run.table, row, run.column, take)
        list(pool.map(Server.stop, ready))


def run(report: Report, options: Options) -> None:
    with Workers() as workers:
        exports = {net: workers.submit(net.name, net.export) for net in chosen_networks(options)}
        wait(exports.values())
    for network, export in exports.items():
        with report.attempt(f"serving {network.name}"):
            export.result()
            serve_network(network, report, options)
