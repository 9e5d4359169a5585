"""Prometheus metrics.

A request updates seven histograms. Plain lists do that in a tenth of the time of
prometheus_client's locked values, so the library only writes the exposition.
"""

import asyncio
import json
import logging
import uuid
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import add
from pathlib import Path
from typing import NamedTuple, TypeAlias

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from opmill.engine.messages import Statistics

logger = logging.getLogger(__name__)

# For each set of label values: a count for each bucket and for +Inf, then the sum.
Series: TypeAlias = dict[tuple[str, ...], list[float]]

MAX_MODEL_LABELS = 100
SHARE_EVERY_SECONDS = 1.0
_SECONDS = (*(step / 10**power for power in (4, 3, 2, 1, 0) for step in (1, 2.5, 5)), 10, 30, 120)

_ENGINE_COUNTERS = {
    "restarts": ("engine_restarts", "Times that the engine process was started again."),
    "runs": ("engine_runs", "Runs evaluated."),
    "batches": ("engine_batches", "Evaluations, each of one run or more."),
    "plan_hits": ("plan_cache_hits", "Runs that found their plan compiled."),
    "plan_misses": ("plan_cache_misses", "Runs that did not."),
}
_ENGINE_GAUGES = {
    "queue_depth": ("queue_depth", "Runs waiting or running."),
    "plans": ("plan_cache_plans", "Compiled plans kept."),
    "loaded_models": ("loaded_models", "Model versions in memory."),
    "loaded_bytes": ("loaded_model_bytes", "Their weights."),
    "device_active_bytes": ("device_active_bytes", "Device memory in use."),
    "device_cache_bytes": ("device_cache_bytes", "Device memory kept for reuse."),
    "device_peak_bytes": ("device_peak_bytes", "The most device memory in use at once."),
}


class Histogram:
    def __init__(
        self, name: str, doc: str, labels: tuple[str, ...], bounds: tuple[float, ...] = _SECONDS
    ) -> None:
        self.name, self.doc, self.labels, self.bounds = name, doc, labels, bounds
        self.series = self.empty()

    def empty(self) -> Series:
        return defaultdict(lambda: [0.0] * (len(self.bounds) + 2))

    def observe(self, labels: tuple[str, ...], value: float) -> None:
        counts = self.series[labels]
        counts[bisect_left(self.bounds, value)] += 1
        counts[-1] += value

    def family(self, series: Series) -> Metric:
        family = HistogramMetricFamily(self.name, self.doc, labels=self.labels)
        edges = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        for labels, (*counts, total) in series.items():
            family.add_metric(labels, list(zip(edges, accumulate(counts), strict=True)), total)
        return family


class RunTotals(NamedTuple):
    runs: int
    evaluations: int
    seconds: dict[str, float]
    """By phase."""


class Metrics:
    """One front end's figures. Several front ends add theirs up through files in one folder."""

    def __init__(self) -> None:
        self.requests = Histogram(
            "opmill_request_duration_seconds", "HTTP requests.", ("method", "route", "status")
        )
        self._phases = Histogram(
            "opmill_phase_duration_seconds", "The phases of successful runs.", ("model", "phase")
        )
        self._batch_sizes = Histogram(
            "opmill_batch_size",
            "For each run, how many were evaluated with it.",
            ("model",),
            (1, 2, 4, 8, 16, 32, 64, 128),
        )
        # Each run adds its share of an evaluation. It is for `run_totals`, and not exposed.
        self._evaluations = Histogram("", "", ("model",), ())
        self._histograms = (self.requests, self._phases, self._batch_sizes, self._evaluations)
        self._file: Path | None = None

    def observe_run(self, model: str | None, timing: Mapping[str, float], batch_size: int) -> None:
        """`timing` is a reply's, such as `{"queue_ms": 0.1}`."""
        label = model or "(pipeline)"
        known = self._batch_sizes.series
        if len(known) >= MAX_MODEL_LABELS and (label,) not in known:
            label = "(other)"
        self._batch_sizes.observe((label,), batch_size)
        self._evaluations.observe((label,), 1 / batch_size)
        for phase, ms in timing.items():
            self._phases.observe((label, phase[:-3]), ms / 1000)

    def run_totals(self, models: Iterable[str]) -> dict[str, RunTotals]:
        _, phases, _, shares = self._totals()
        totals = {}
        for model in models:
            runs, evaluations = shares.get((model,), (0, 0))
            seconds = {phase: sums[-1] for (name, phase), sums in phases.items() if name == model}
            totals[model] = RunTotals(round(runs), round(evaluations), seconds)
        return totals

    async def share(self, folder: Path) -> None:
        """Keep this front end's figures in `folder`, until cancelled."""
        self._file = folder / f"{uuid.uuid4().hex}.metrics"
        while True:
            self._write(self._file)
            await asyncio.sleep(SHARE_EVERY_SECONDS)

    def render(self, engine: Statistics, ready: bool) -> bytes:
        families = [
            histogram.family(series)
            for histogram, series in zip(self._histograms, self._totals(), strict=True)
            if histogram.name
        ]
        for field, (name, doc) in _ENGINE_COUNTERS.items():
            families.append(CounterMetricFamily(f"opmill_{name}", doc, getattr(engine, field)))
        for field, (name, doc) in _ENGINE_GAUGES.items():
            families.append(GaugeMetricFamily(f"opmill_{name}", doc, getattr(engine, field)))
        families.append(GaugeMetricFamily("opmill_ready", "1 while the engine runs.", int(ready)))
        return generate_latest(_Families(families))

    def _write(self, file: Path) -> None:
        draft = file.with_suffix(".draft")
        try:
            draft.write_text(json.dumps([list(each.series.items()) for each in self._histograms]))
            draft.replace(file)
        except OSError as error:
            logger.warning("Could not share metrics with the other front ends: %s", error)

    def _totals(self) -> list[Series]:
        if self._file is None:
            return [histogram.series for histogram in self._histograms]
        # Only what is in the files counts, so no total falls when another front end is asked.
        self._write(self._file)
        totals = [histogram.empty() for histogram in self._histograms]
        for file in self._file.parent.glob("*.metrics"):
            for total, series in zip(totals, json.loads(file.read_text()), strict=True):
                for labels, counts in series:
                    total[tuple(labels)] = list(map(add, total[tuple(labels)], counts))
        return totals


@dataclass
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> Iterator[Metric]:
        return iter(self.families)
