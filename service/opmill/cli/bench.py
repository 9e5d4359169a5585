"""Latency under load, and where a run's time goes."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from opmill.cli.inputs import Task
from opmill.cli.text import print_table, say, shape_text, size_text
from opmill.client import Client

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
# A shape is compiled when it comes a second time.
WARM_UP_RUNS = 3


def measure(
    client: Client, task: Task, device: str | None, seconds: float, concurrency: int
) -> dict[str, Any]:
    stop = threading.Event()

    def keep_running(least: int, until: float) -> list[dict[str, float]]:
        timings: list[dict[str, float]] = []
        try:
            while not stop.is_set() and (len(timings) < least or perf_counter() < until):
                sent = perf_counter()
                timing = task.run(client, device=device).timing
                timings.append({"round_trip_ms": (perf_counter() - sent) * 1000} | timing)
        except BaseException:
            stop.set()
            raise
        return timings

    with ThreadPoolExecutor(concurrency) as threads:

        def load(least: int, until: float) -> list[dict[str, float]]:
            each = [threads.submit(keep_running, least, until) for _ in range(concurrency)]
            return [timing for thread in each for timing in thread.result()]

        try:
            load(WARM_UP_RUNS, 0)
            began = perf_counter()
            timings = load(1, began + seconds)
            elapsed = perf_counter() - began
        finally:
            stop.set()
    # The first unfused run may have kernels of its own to load.
    *_, profiled = (task.run(client, device=device, profile=True) for _ in range(2))
    assert profiled.profile is not None
    return {
        "inputs": {name: getattr(value, "shape", None) for name, value in task.inputs.items()},
        "device": profiled.device,
        "concurrency": concurrency,
        "requests": len(timings),
        "requests_per_second": len(timings) / elapsed,
        "latency": {phase: _percentiles([t[phase] for t in timings]) for phase in timings[0]},
        "ops": _time_by_op(profiled.profile["steps"]),
        "peak_memory_bytes": profiled.profile["peak_memory_bytes"],
    }


def show(report: dict[str, Any]) -> None:
    say(", ".join(f"{name} {shape_text(shape)}" for name, shape in report["inputs"].items()))
    say(
        f"{report['requests']:,} requests, {report['concurrency']} at a time, on the "
        f"{report['device']}: {report['requests_per_second']:,.1f} a second"
    )
    say()
    phases = report["latency"].items()
    rows = ((phase.removesuffix("_ms").replace("_", " "), *ms.values()) for phase, ms in phases)
    print_table(("ms", *PERCENTILES), rows)
    say()
    total = sum(op["ms"] for op in report["ops"]) or 1
    print_table(
        ("op", "nodes", "ms", "%"),
        ((op["op"], op["nodes"], op["ms"], 100 * op["ms"] / total) for op in report["ops"]),
    )
    say()
    say("Each op was timed alone and unfused, so a real run takes less than their sum.")
    say(f"Peak memory: {size_text(report['peak_memory_bytes'])}")


def _percentiles(samples: list[float]) -> dict[str, float]:
    return {name: float(np.percentile(samples, rank)) for name, rank in PERCENTILES.items()}


def _time_by_op(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    times = defaultdict(list)
    for step in steps:
        times[step["op"]].append(step["ms"])
    rows = [{"op": op, "nodes": len(ms), "ms": float(sum(ms))} for op, ms in times.items()]
    return sorted(rows, key=lambda row: -row["ms"])
