"""Every pipeline op at two sizes, beside the plain MLX call or else ONNX Runtime's node."""

import statistics
from functools import partial

from benchmarks import tasks
from benchmarks.options import Options
from benchmarks.report import Figures, Report, Table
from benchmarks.tasks import Engine
from benchmarks.workers import Workers

MEDIANS = Table("ops", "Ops, host to host: the median of each one's best time")
WORST = Table("worst-ops", "The ten large ops that are furthest behind")
TABLES = (MEDIANS, WORST)
# Only in the JSON file.
EACH = Table("each-op", "Each op")
FIGURES = ("opmill ms", "peer ms", "ratio")


# These two load MLX, so they run in the worker.
def op_names() -> list[str]:
    from opmill_ops.registry import OPS

    return sorted(OPS)


def measure_op(engine: Engine, name: str, size: str, seconds: float) -> Figures:
    from benchmarks.ops_timing import measure

    return measure(tasks._library(engine), name, size, seconds)


def summarize(report: Report, results: dict[tuple[str, str], Figures]) -> None:
    def show(table: Table, row: str, figures: Figures) -> None:
        for column, value in figures.items():
            report.measure(table, row, column, partial(dict, value=value))

    groups: dict[str, list[Figures]] = {}
    for (_, size), figures in results.items():
        groups.setdefault(f"{size}, beside {figures.get('peer', 'nothing')}", []).append(figures)
    for row, group in sorted(groups.items()):
        keys = [key for key in FIGURES if key in group[0]]
        medians = {key: statistics.median(each[key] for each in group) for key in keys}
        show(MEDIANS, row, {**medians, "ops": len(group)})
    large = {name: each for (name, size), each in results.items() if size == "large"}
    # Where a peer only hands its input back, a ratio says nothing, so the order is by time lost.
    behind = {
        name: each["opmill ms"] - each["peer ms"] for name, each in large.items() if "peer" in each
    }
    for name in sorted(behind, key=behind.__getitem__, reverse=True)[:10]:
        show(WORST, name, {key: large[name][key] for key in (*FIGURES, "peer")})


def run(report: Report, options: Options) -> None:
    if not (options.wants_peer("opmill") and any(options.wants_table(t.name) for t in TABLES)):
        return
    engine, seconds = Engine("ops", options.device), options.duration(0.04)
    results: dict[tuple[str, str], Figures] = {}
    with Workers() as workers:

        def take(name: str, size: str) -> Figures:
            results[name, size] = workers.call(engine.name, measure_op, engine, name, size, seconds)
            return results[name, size]

        for name in workers.call(engine.name, op_names):
            for size in ("small",) if options.tiny else ("small", "large"):
                report.measure(EACH, name, size, partial(take, name, size))
    summarize(report, results)
