"""Real models on the CPU beside ONNX Runtime, and the memory that they hold."""

from functools import partial

from benchmarks import tasks
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.tasks import Case, Engine
from benchmarks.timing import FLOAT32_TOLERANCE, latency
from benchmarks.workers import Workers
from opmill_ops.tensors import HostArray
from tests.models.zoo import ZOO, Arrays, ZooModel, onnx_runtime

SPEED = Table("zoo", "Real models on the CPU, ms", {"opmill / ONNX Runtime": ("opmill", "ONNX")})
MEMORY = Table(
    "memory", "Memory held after runs of each size, MB", {"held / file": ("held", "file")}
)
TABLES = (SPEED, MEMORY)

# Rounded activations turn a last-bit difference into a whole step, and vocoders accumulate phase.
TOLERANCES = {
    "minilm-int8": 5e-2,
    "minilm-fp16": 1e-2,
    "smollm2-int4": 1e-1,
    "whisper-encoder": 1e-3,
    "piper": 1e-2,
    "kokoro": 1e-1,
    "kokoro-int8": 1e-1,
}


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
        case = Case(inputs, first_output(inputs), TOLERANCES.get(model.name, FLOAT32_TOLERANCE))
        if options.wants_peer("opmill"):
            task = partial(tasks.opmill_latency, engine, model.path, {}, case, seconds)
            report.measure(SPEED, row, "opmill", partial(workers.call, engine.name, task))
        if options.wants_peer("onnxruntime"):
            take = partial(latency, partial(first_output, inputs), case.expected, seconds)
            report.measure(SPEED, row, "ONNX Runtime", take)


def run(report: Report, options: Options) -> None:
    for name in options.chosen_models(ZOO):
        if ZOO[name].small or options.models or not options.tiny:
            with report.attempt(name), Workers() as workers:
                measure_model(ZOO[name], report, options, workers)
