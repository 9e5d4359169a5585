"""Host to host in one process, beside PyTorch.

Every worker loads and warms up at once. Then they are timed one at a time.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from functools import partial
from typing import NamedTuple

from benchmarks import tasks
from benchmarks.networks import OUTPUT, Network, chosen_networks
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.tasks import Case, Engine
from benchmarks.workers import Workers
from tests.models.zoo import onnx_runtime

LATENCY = Table(
    "latency",
    "Host to host, float32, ms",
    {
        "opmill / eager": ("opmill", "PyTorch eager"),
        "opmill / CUDA graph": ("opmill", "PyTorch CUDA"),
    },
)
PRECISION = Table("precision", "opmill by precision, ms", {"gain": ("float32", "float16")})
NEW_SHAPE = Table("new-shape", "A new shape on a warm model, ms")
CHAIN = Table(
    "chain",
    "Eight elementwise steps, execute_ms",
    {"gain over runs": ("a run", "one pipeline"), "gain over steps": ("step by", "one pipeline")},
)
TABLES = (LATENCY, PRECISION, NEW_SHAPE, CHAIN)

FLOAT16_TOLERANCE = 2e-2
NEW_LENGTHS = (19, 40, 77, 100, 203)
NEW_BATCHES = (2, 3, 5, 8)
CHAIN_WAYS = {"one pipeline": "fused", "a run for each step": "runs", "step by step": "stepped"}


class Cell(NamedTuple):
    table: Table
    row: str
    column: str
    worker: str
    # Takes the seconds to time for, unless it can be measured only once.
    task: Callable[..., Figures]
    once: bool = False


def network_cells(network: Network, options: Options) -> Iterator[Cell]:
    reference = onnx_runtime(network.path)

    def case(*size: int) -> Case:
        inputs = network.inputs(*size)
        return Case(inputs, reference(inputs)[OUTPUT])

    engine = Engine(network.name, options.device)
    cases = {batch: case(batch) for batch in (1, 32)}
    if options.wants_peer("opmill"):
        in_float32 = partial(tasks.opmill_latency, engine, network.path, {})
        for batch, one in cases.items():
            row = f"{network.name}, batch {batch}"
            yield Cell(LATENCY, row, "opmill", engine.name, partial(in_float32, one))
        if network.name == "bert-base":
            half = Engine(f"{network.name}-float16", options.device)
            rough = cases[32]._replace(tolerance=FLOAT16_TOLERANCE)
            task = partial(
                tasks.opmill_latency, half, network.path, {"precision": "float16"}, rough
            )
            row = f"{network.name}, batch 32"
            yield Cell(PRECISION, row, "float32", engine.name, partial(in_float32, cases[32]))
            yield Cell(PRECISION, row, "float16", half.name, task)
        sizes = [(1, n) for n in NEW_LENGTHS] if network.reads_text else [(n,) for n in NEW_BATCHES]
        task = partial(
            tasks.new_shapes, engine, network.path, cases[1], [case(*size) for size in sizes]
        )
        yield Cell(NEW_SHAPE, network.name, "the worst", engine.name, task, once=True)
    if options.wants_peer("pytorch"):
        # Graphs go last, since a failed capture leaves the process unusable.
        for column, graphed in (("PyTorch eager", False), ("PyTorch CUDA graph", True)):
            for batch, one in cases.items():
                row = f"{network.name}, batch {batch}"
                task = partial(tasks.pytorch_latency, network, options.device, graphed, one)
                yield Cell(LATENCY, row, column, f"pytorch {network.name}", task)


def chain_cells(options: Options) -> Iterator[Cell]:
    engine = Engine("chain", options.device)
    size = 1 << (14 if options.tiny else 24)
    for column, way in CHAIN_WAYS.items():
        task = partial(tasks.chain, engine, size, way)
        yield Cell(CHAIN, f"{size:,} floats", column, engine.name, task)


def run(report: Report, options: Options) -> None:
    wants_networks = any(options.wants_table(table.name) for table in TABLES if table != CHAIN)
    networks = chosen_networks(options) if wants_networks else []
    with Workers() as workers:
        cells: list[Cell] = []
        warm_ups = []

        def start(new_cells: Iterator[Cell]) -> None:
            for cell in new_cells:
                if options.wants_table(cell.table.name):
                    cells.append(cell)
                    if cell.column != "PyTorch CUDA graph" and not cell.once:
                        warm_ups.append(workers.submit(cell.worker, cell.task, 0))

        exports = {net: workers.submit(f"pytorch {net.name}", net.export) for net in networks}
        if options.wants_peer("opmill"):
            with report.attempt("device"):
                engine = Engine("chain", options.device)
                report.note("device", workers.call(engine.name, tasks.describe, engine))
                start(chain_cells(options))
        for network, export in exports.items():
            with report.attempt(f"loading {network.name}"):
                export.result()
                report.progress(f"exported {network.name}")
                start(network_cells(network, options))
        wait(warm_ups)
        for cell in cells:
            seconds = () if cell.once else (options.duration(0.5),)
            take = partial(workers.call, cell.worker, cell.task, *seconds)
            report.measure(cell.table, cell.row, cell.column, take)
