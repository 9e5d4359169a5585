"""Ten times the tensor, steps or nodes, over HTTP on the CPU."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.bodies import read_output, write_run
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.servers import Opmill
from benchmarks.timing import WARM_UP_RUNS, check, elapsed_ms, median_of
from opmill_ops.tensors import HostArray

SCALING = Table("scaling", "Ten times the work, ms", {"growth": ("ten times", "base")})
TABLES = (SCALING,)

X = np.arange(16, dtype=np.float32)
# Makes, for a size and a variant, a call that returns a reply; and the answer in that reply.
Work = Callable[[Opmill, int, int], tuple[Callable[[], bytes], HostArray]]


def tensor_work(
    encoding: str, server: Opmill, size: int, variant: int
) -> tuple[Callable[[], bytes], HostArray]:
    x = np.random.default_rng(variant).standard_normal(size, np.float32)
    body = write_run({"x": x}, encoding, steps=["relu"])
    return partial(server.call, "POST", "/v1/run", body), np.maximum(x, 0)


def steps_work(server: Opmill, size: int, variant: int) -> tuple[Callable[[], bytes], HostArray]:
    pair = [{"op": "add", "inputs": ["_", variant + 1]}, "abs"]
    body = write_run({"x": X}, "json", steps=pair * (size // 2))
    return partial(server.call, "POST", "/v1/run", body), X + (variant + 1) * (size // 2)


def nodes_work(server: Opmill, size: int, variant: int) -> tuple[Callable[[], bytes], HostArray]:
    """The first call uploads the model too."""
    names = ["x", *(f"value{index}" for index in range(1, size)), "output"]
    nodes = [
        helper.make_node("Abs", [names[index]], [names[index + 1]])
        if index % 2
        else helper.make_node("Add", [names[index], "step"], [names[index + 1]])
        for index in range(size)
    ]
    x, output = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [16]) for n in ("x", "output"))
    step = numpy_helper.from_array(np.array(variant + 1, np.float32), "step")
    graph = helper.make_graph(nodes, "chain", [x], [output], [step])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    name, to_upload = f"chain-{size}-{variant}", [model.SerializeToString()]

    def call() -> bytes:
        if to_upload:
            server.upload(name, to_upload.pop())
        return server.call("POST", f"/v1/models/{name}/run", write_run({"x": X}, "json"))

    return call, X + (variant + 1) * (size // 2)


def from_cold(work: Work, server: Opmill, size: int, seconds: float) -> Figures:
    """The time of a new program's first runs together, which takes in its compilation."""

    def first_runs_ms(variant: int) -> float:
        call, expected = work(server, size, variant)
        replies: list[bytes] = []
        spent = elapsed_ms(lambda: replies.extend(call() for _ in range(WARM_UP_RUNS)))
        for reply in replies:
            check(read_output(reply), expected)
        return spent

    return {"median ms": statistics.median(map(first_runs_ms, (1, 2, 3)))}


def when_warm(work: Work, server: Opmill, size: int, seconds: float) -> Figures:
    call, expected = work(server, size, 0)
    for _ in range(WARM_UP_RUNS):
        check(read_output(call()), expected)
    return median_of(lambda: elapsed_ms(call), seconds)


ROWS = (
    ("floats as JSON", 100_000, partial(when_warm, partial(tensor_work, "json"))),
    ("floats as base64", 1_000_000, partial(when_warm, partial(tensor_work, "base64"))),
    ("steps, first three runs", 500, partial(from_cold, steps_work)),
    ("steps, warm", 500, partial(when_warm, steps_work)),
    ("nodes, upload and first three runs", 1000, partial(from_cold, nodes_work)),
    ("nodes, warm", 1000, partial(when_warm, nodes_work)),
)


def run(report: Report, options: Options) -> None:
    if not (options.wants_peer("opmill") and options.wants_table(SCALING.name)):
        return
    with Opmill("scaling", "cpu") as server:
        server.wait_until_ready()
        for label, full_size, measure in ROWS:
            base = full_size // 50 if options.tiny else full_size
            for column, size in (("base", base), ("ten times", 10 * base)):
                take = partial(measure, server, size, options.duration(1))
                report.measure(SCALING, f"{base:,} {label}", column, take)
