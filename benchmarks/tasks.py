"""What worker processes measure. MLX and PyTorch are imported late: no process loads both."""

import gc
import statistics
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil

from benchmarks.networks import Network
from benchmarks.report import Figures
from benchmarks.timing import FLOAT32_TOLERANCE, WARM_UP_RUNS, check, latency, median_of
from opmill_ops.tensors import HostArray
from tests.models.zoo import Arrays

if TYPE_CHECKING:
    from benchmarks.library import Library

CHAIN: list[dict[str, Any]] = [
    {"op": "mul", "inputs": ["_", 1.5]},
    {"op": "add", "inputs": ["_", 0.25]},
    {"op": "abs"},
    {"op": "add", "inputs": ["_", 1]},
    {"op": "sqrt"},
    {"op": "sub", "inputs": ["_", 1.25]},
    {"op": "relu"},
    {"op": "tanh"},
]


class Case(NamedTuple):
    inputs: Arrays
    expected: HostArray
    tolerance: float = FLOAT32_TOLERANCE


class Engine(NamedTuple):
    """A worker's own opmill."""

    name: str
    device: str


@cache
def _library(engine: Engine) -> "Library":
    from benchmarks.library import Library

    return Library(*engine)


def describe(engine: Engine) -> dict[str, Any]:
    return _library(engine).describe()


def opmill_latency(
    engine: Engine, path: Path, options: dict[str, str], case: Case, seconds: float
) -> Figures:
    library = _library(engine)
    call = partial(library.first_output, library.load(path, **options), case.inputs)
    library.warm_up(call)
    return latency(call, case.expected, seconds, case.tolerance)


def pytorch_latency(
    network: Network, device: str, graphed: bool, case: Case, seconds: float
) -> Figures:
    from benchmarks.peers.pytorch import cuda_graph, eager, find_device

    run = cuda_graph(network, device, case.inputs) if graphed else eager(network, device)
    figures = latency(lambda: run(case.inputs), case.expected, seconds)
    return {**figures, "device": find_device(device).type}


def new_shapes(engine: Engine, path: Path, known: Case, cases: Sequence[Case]) -> Figures:
    """A shape costs the slowest of its first runs, since a plan may be compiled on a repeat."""
    library = _library(engine)
    graph = library.load(path)

    def run_ms(case: Case) -> float:
        start = time.perf_counter()
        output = library.first_output(graph, case.inputs)
        spent = time.perf_counter() - start
        check(output, case.expected)
        return spent * 1000

    library.warm_up(partial(run_ms, known))
    costs = [max(library.warm_up(partial(run_ms, case))) for case in cases]
    each = [round(cost, 1) for cost in costs]
    return {"worst ms": max(costs), "median ms": statistics.median(costs), "each": each}


def chain(engine: Engine, size: int, way: str, seconds: float) -> Figures:
    """`execute_ms` of CHAIN: as one pipeline, as a run for each step, or stepped on the device."""
    library = _library(engine)
    x = np.random.default_rng(0).standard_normal(size, np.float32)
    expected = np.tanh(np.maximum(np.sqrt(np.abs(x * 1.5 + 0.25) + 1) - 1.25, 0))
    pieces = [[step] for step in CHAIN] if way == "runs" else [CHAIN]
    graphs = [library.pipeline(piece) for piece in pieces]
    execute = library.step_through if way == "stepped" else library.run

    def run() -> tuple[Any, float]:
        value: Any = x
        spent = 0.0
        for graph in graphs:
            result = execute(graph, {"x": value})
            value, spent = result.outputs["output"], spent + result.execute_ms
        return value, spent

    for value, _ in library.warm_up(run):
        check(value, expected)
    return median_of(lambda: run()[1], seconds)


def memory_held(engine: Engine, path: Path, inputs: Sequence[Arrays]) -> Figures:
    """How much this process grows by loading a model and making a plan for each of `inputs`."""
    library = _library(engine)

    def resident_mb() -> float:
        gc.collect()
        library.release_memory()
        return float(psutil.Process().memory_info().rss / 1e6)

    square = {"x": np.ones((512, 512), np.float32)}
    library.run(library.pipeline([{"op": "matmul", "inputs": ["x", "x"]}]), square)
    before = resident_mb()
    graph = library.load(path)
    loaded = resident_mb() - before
    for feed in [*inputs] * WARM_UP_RUNS:
        library.run(graph, feed)
    return {"MB": resident_mb() - before, "MB before any run": loaded}
