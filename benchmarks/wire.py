"""The cost of the wire: Relu on the CPU, beside MLServer, LitServe and PyTriton.

The whole tensor is sent back. For two cores on a larger host, put `taskset -c 0,1` in front.
"""

import itertools
import json
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks.bodies import read_output, read_tensor, write_run
from benchmarks.load import Traffic, throughput
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.servers import Opmill, Server, exchange, python_with
from benchmarks.timing import check, elapsed_ms, median_of
from opmill_ops.tensors import HostArray

RELU = Table(
    "relu",
    "Relu with the tensor sent back, requests/s (/v1 and LitServe: base64; the others: binary)",
    {
        "/v1 / MLServer": ("opmill /v1", "MLServer"),
        "/v1 / best peer": ("opmill /v1", ("MLServer", "LitServe", "PyTriton")),
        "/v2 / PyTriton": ("opmill /v2", "PyTriton"),
    },
)
BATCH = Table("batch", "100 small runs, ms", {"gain": ("100 calls", "one /v1/batch")})
TABLES = (RELU, BATCH)

ROUNDS = 3
IMAGE = 3 * 224 * 224
PAYLOADS = ((16, "JSON"), (IMAGE, "JSON"), (IMAGE, "bytes"))
HEADER_LENGTH = "Inference-Header-Content-Length"


def tensor(size: int, seed: int = 0) -> HostArray:
    return np.random.default_rng(seed).standard_normal((1, size), np.float32)


def run_traffic(path: str, x: HostArray, form: str) -> Traffic:
    body = write_run({"x": x}, "json" if form == "JSON" else "base64", steps=["relu"])
    return Traffic(path, [body], [np.maximum(x, 0)], read_output)


def read_inference(body: bytes, headers: Any) -> HostArray:
    length = int(headers.get(HEADER_LENGTH, len(body)))
    [output] = json.loads(body[:length])["outputs"]
    values = output["data"] if "data" in output else np.frombuffer(body[length:], np.float32)
    return np.asarray(values, np.float32).reshape(output["shape"])


def inference_traffic(x: HostArray, form: str) -> Traffic:
    """A request in the Open Inference Protocol."""
    described = {"name": "x", "datatype": "FP32", "shape": x.shape}
    traffic = partial(
        Traffic, "/v2/models/relu/infer", answers=[np.maximum(x, 0)], read=read_inference
    )
    if form == "JSON":
        body = json.dumps({"inputs": [{**described, "data": x.ravel().tolist()}]})
        return traffic([body.encode()])
    inputs = [{**described, "parameters": {"binary_data_size": x.nbytes}}]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return traffic([header + x.tobytes()], headers={HEADER_LENGTH: str(len(header))})


class Peer(NamedTuple):
    requirements: tuple[str, ...]
    ready_path: str
    traffic: Callable[[HostArray, str], Traffic]
    forms: tuple[str, ...] = ("JSON", "bytes")


PEERS = {
    "MLServer": Peer(("mlserver==1.7.1",), "/v2/models/relu/ready", inference_traffic, ("JSON",)),
    "LitServe": Peer(
        ("litserve==0.2.19", "numpy", "pybase64"), "/health", partial(run_traffic, "/predict")
    ),
    "PyTriton": Peer(("nvidia-pytriton==0.7.0",), "/v2/models/relu/ready", inference_traffic),
}


def relu_model() -> bytes:
    text = """<ir_version: 10, opset_import: ["": 20]>
        relu (float[1, size] x) => (float[1, size] output) { output = Relu(x) }"""
    return onnx.parser.parse_model(text).SerializeToString()


class Column(NamedTuple):
    name: str
    server: Server
    traffic: Callable[[HostArray, str], Traffic]
    forms: tuple[str, ...] = ("JSON", "bytes")


def measure_row(
    report: Report, row: str, turns: Mapping[str, Callable[[], Figures]], rounds: int
) -> None:
    """The servers take turns, and each keeps its best, since a shared host's speed drifts."""
    taken: dict[str, list[Figures]] = {column: [] for column in turns}
    for _ in range(rounds):
        for column, take in turns.items():
            with report.attempt(f"{row} / {column}"):
                taken[column].append(take())
    for column, figures in taken.items():
        report.measure(RELU, row, column, partial(best_of, figures))


def best_of(rounds: list[Figures]) -> Figures:
    best = max(rounds, key=lambda figures: figures["requests/s"])
    return best | {"each": [round(figures["requests/s"]) for figures in rounds]}


def turn(server: Server, traffic: Traffic, connections: int, seconds: float) -> Figures:
    with server.running():
        return throughput(server, traffic, connections, seconds)


def measure_relu(report: Report, options: Options, columns: list[Column]) -> None:
    for column in columns:
        column.server.pause()
    for (size, form), connections in itertools.product(PAYLOADS, (1, 32)):
        x, seconds = tensor(min(size, 1000) if options.tiny else size), options.duration(2)
        turns = {
            name: partial(turn, server, traffic(x, form), connections, seconds)
            for name, server, traffic, forms in columns
            if form in forms
        }
        row = f"{x.size:,} floats, {form}, {connections} at once"
        measure_row(report, row, turns, 1 if options.tiny else ROUNDS)


def hundred_runs(server: Server, together: bool, seconds: float) -> Figures:
    tensors = [tensor(16, seed) for seed in range(100)]
    runs = [write_run({"x": x}, "json", steps=["relu"]) for x in tensors]
    path, bodies = "/v1/run", runs
    if together:
        path, bodies = "/v1/batch", [b'{"requests": [%b]}' % b", ".join(runs)]
    with server.connect() as connection:

        def send() -> list[bytes]:
            return [exchange(connection, "POST", path, body, {})[0] for body in bodies]

        replies = [json.loads(reply) for reply in send()]
        for x, result in zip(tensors, replies[0]["results"] if together else replies, strict=True):
            check(read_tensor(result["outputs"]["output"]), np.maximum(x, 0))
        return median_of(lambda: elapsed_ms(send), seconds)


def opmill_columns(report: Report, options: Options, stack: ExitStack) -> list[Column]:
    server = stack.enter_context(Opmill("wire", "cpu"))
    server.wait_until_ready()
    if options.wants_table(BATCH.name):
        for column, together in (("100 calls", False), ("one /v1/batch", True)):
            take = partial(hundred_runs, server, together, options.duration(2))
            report.measure(BATCH, "Relu of 16 floats", column, take)
    server.upload("relu", relu_model())
    return [
        Column("opmill /v1", server, partial(run_traffic, "/v1/run")),
        Column("opmill /v2", server, inference_traffic),
    ]


def peer_column(name: str, peer: Peer, stack: ExitStack) -> Column:
    python = python_with(name.lower(), *peer.requirements)
    command = [str(python), "-m", f"benchmarks.peers.{name.lower()}_relu"]
    # Triton embeds Python, and must find this interpreter's library before the system's.
    environment = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    server = stack.enter_context(Server(command, peer.ready_path, environment))
    server.wait_until_ready()
    return Column(name, server, peer.traffic, peer.forms)


def run(report: Report, options: Options) -> None:
    with ExitStack() as stack:
        columns: list[Column] = []
        if options.wants_peer("opmill"):
            with report.attempt("opmill"):
                columns += opmill_columns(report, options, stack)
        if not options.wants_table(RELU.name):
            return
        for name, peer in PEERS.items():
            if options.wants_peer(name.lower()):
                with report.attempt(name):
                    columns.append(peer_column(name, peer, stack))
        measure_relu(report, options, columns)
