"""Real models on the CPU beside ONNX Runtime, and the memory that they hold."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from benchmarks import tasks
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.tasks import Engine
from benchmarks.timing import WARM_UP_RUNS, check, elapsed_ms, median_of
from benchmarks.workers import Workers
from opmill_ops.tensors import HostArray
from tests.models.zoo import ZOO, Arrays, ZooModel, onnx_runtime

SPEED = Table("zoo", "Real models on the CPU, ms", {"opmill / ONNX Runtime": ("opmill", "ONNX")})
MEMORY = Table(
    "memory", "Memory held after runs of each size, MB", {"held / file": ("held", "file")}
)
TABLES = (SPEED, MEMORY)

Check = Callable[[HostArray], object]


def answer_check(name: str, inputs: Arrays) -> Check:
    """What the tests ask of this model's first output. This loads MLX: call it in a worker."""
    from tests.models.agreement import CHAOTIC, TOLERANCES, check_speech, oracle

    expected = next(iter(oracle(onnx.load(ZOO[name].path))(inputs).values()))
    if name in CHAOTIC:
        return partial(check_speech, expected=expected, name=name)
    return partial(check, expected=expected, tolerance=TOLERANCES[name])


def timed(call: Callable[[], HostArray], verify: Check, seconds: float) -> Figures:
    for _ in range(WARM_UP_RUNS):
        verify(call())
    return median_of(lambda: elapsed_ms(call), seconds)


def opmill_latency(engine: Engine, inputs: Arrays, seconds: float) -> Figures:
    library = tasks._library(engine)
    run = partial(library.first_output, library.load(ZOO[engine.name].path), inputs)
    return timed(run, answer_check(engine.name, inputs), seconds)


def file_size(model: ZooModel) -> Figures:
    return {"MB": sum(file.stat().st_size for file in (model.path, *model.external_data)) / 1e6}


def measure_model(model: ZooModel, report: Report, options: Options, workers: Workers) -> None:
    engine = Engine(model.name, "cpu")
    feeds = {size: model.inputs(size) for size in model.sizes[: 1 if options.tiny else None]}
    if options.wants_table(MEMORY.name) and options.wants_peer("opmill"):
        held = partial(tasks.memory_held, engine, model.path, list(feeds.values()))
        report.measure(MEMORY, model.name, "file", partial(file_size, model))
        report.measure(MEMORY, model.name, "held", partial(workers.call, engine.name, held))
    if not options.wants_table(SPEED.name):
        return

    reference = onnx_runtime(model.path)

    def first_output(inputs: Arrays) -> HostArray:
        return next(iter(reference(inputs).values()))

    seconds = options.duration(1)
    for size, inputs in feeds.items():
        row = f"{model.name} {'x'.join(map(str, size))}"
        if options.wants_peer("opmill"):
            take = partial(workers.call, engine.name, opmill_latency, engine, inputs, seconds)
            report.measure(SPEED, row, "opmill", take)
        if options.wants_peer("onnxruntime"):
            # At its default settings, which are faster and less exact than the oracle's.
            take = partial(timed, partial(first_output, inputs), np.asarray_chkfinite, seconds)
            report.measure(SPEED, row, "ONNX Runtime", take)


def run(report: Report, options: Options) -> None:
    for name in options.chosen_models(ZOO):
        if ZOO[name].small or options.models or not options.tiny:
            with report.attempt(name), Workers() as workers:
                measure_model(ZOO[name], report, options, workers)
