"""Figures as they arrive: a line of progress, a JSON file, and Markdown tables at the end."""

import dataclasses
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeAlias
from unittest import SkipTest

import psutil

from benchmarks.options import Options

# The first entry is the table's figure. The others go to the progress line and the JSON file.
Figures: TypeAlias = dict[str, Any]
BLAS_VARIABLES = ("_NUM_THREADS", "OPENBLAS_CORETYPE")
PACKAGES = ("mlx", "numpy", "onnxruntime", "torch", "transformers", "litserve")


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    # A heading, and its (numerator, denominator). Each side is the largest figure in the columns
    # whose headings start with one of these words.
    ratios: Mapping[str, tuple[str | tuple[str, ...], str | tuple[str, ...]]] = field(
        default_factory=dict
    )


def format_figure(value: object) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(table: Table, rows: Mapping[str, Mapping[str, Figures]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    columns.sort(key=lambda column: not column.startswith("opmill"))
    grid = [["", *columns, *table.ratios], ["---", *["---:"] * (len(columns) + len(table.ratios))]]
    for label, row in rows.items():
        cells = {column: next(iter(figures.values())) for column, figures in row.items()}
        ratios = [_ratio(cells, *sides) for sides in table.ratios.values()]
        grid.append([label, *map(format_figure, [*map(cells.get, columns), *ratios])])
    return "\n".join([f"### {table.title}", "", *(f"| {' | '.join(line)} |" for line in grid), ""])


def _ratio(cells: Mapping[str, object], *sides: str | tuple[str, ...]) -> float | None:
    numbers = {column: value for column, value in cells.items() if isinstance(value, int | float)}
    top, bottom = (
        max((value for column, value in numbers.items() if column.startswith(side)), default=0)
        for side in sides
    )
    return top / bottom if top and bottom else None


class Report:
    def __init__(self, output: Path, options: Options) -> None:
        self._output = output
        self._started = time.monotonic()
        self._tables: dict[str, dict[str, dict[str, Figures]]] = {}
        self._failures: list[str] = []
        self._setting: dict[str, object] = {"options": dataclasses.asdict(options)}
        self.note("host", _describe_host())

    def note(self, subject: str, facts: object) -> None:
        """Keep something that the figures depend on, such as the device."""
        if self._setting.get(subject) != facts:
            self._setting[subject] = facts
            self.progress(f"{subject}: {facts}")
            self._save()

    def measure(self, table: Table, row: str, column: str, take: Callable[[], Figures]) -> None:
        """Fill one cell with what `take` returns, or mark it as failed."""
        label = f"{table.name} / {row} / {column}"
        figures: Figures = {"outcome": "failed"}
        with self.attempt(label):
            try:
                figures = take()
            except SkipTest as reason:
                figures = {"outcome": "skipped", "reason": str(reason)}
            details = ", ".join(f"{key} {format_figure(value)}" for key, value in figures.items())
            self.progress(f"{label}: {details}")
        self._tables.setdefault(table.name, {}).setdefault(row, {})[column] = figures
        self._save()

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Record a failure of the block and carry on."""
        try:
            yield
        except SkipTest as reason:
            self.progress(f"{label} skipped: {reason}")
        except Exception as error:
            self._failures.append(f"{label}: {type(error).__name__}: {error}")
            self.progress(f"{label} FAILED\n{traceback.format_exc()[-2000:]}")
            self._save()

    def progress(self, line: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {line}", file=sys.stderr, flush=True)

    def print_tables(self, tables: Iterable[Table]) -> None:
        for table in tables:
            if rows := self._tables.get(table.name):
                print(markdown(table, rows), flush=True)

    def finish(self) -> int:
        """List the failures, and return the exit status."""
        for failure in self._failures:
            print(f"- Failed: {failure.splitlines()[0][:200]}")
        self.progress(f"saved {self._output}")
        return int(bool(self._failures))

    def _save(self) -> None:
        results = {**self._setting, "tables": self._tables, "failures": self._failures}
        draft = self._output.with_name(f"{self._output.name}.partial")
        draft.write_text(json.dumps(results, indent=1, default=str))
        draft.replace(self._output)


def _describe_host() -> dict[str, object]:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": cores,
        "load": round(os.getloadavg()[0], 1),
        **{name: value for name, value in os.environ.items() if name.endswith(BLAS_VARIABLES)},
        **{name: next((d.version for d in distributions(name=name)), None) for name in PACKAGES},
    }
