"""Time opmill beside its peers. Progress goes to stderr, and Markdown tables to stdout."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import engine, models, ops, scaling, served, wire
from benchmarks.networks import NAMES
from benchmarks.options import Options
from benchmarks.report import Report
from tests.models.zoo import ZOO

SUITES = {
    "engine": engine,
    "served": served,
    "wire": wire,
    "ops": ops,
    "models": models,
    "scaling": scaling,
}
PEERS = ("opmill", "pytorch", "litserve", "mlserver", "pytriton", "onnxruntime")


def parse_arguments() -> argparse.Namespace:
    summaries = (
        f"  {name:8} {str(suite.__doc__).splitlines()[0]}" for name, suite in SUITES.items()
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_filter(flag: str, names: list[str]) -> None:
        only = f"only these, of: {', '.join(names)}"
        parser.add_argument(flag, nargs="+", choices=names, metavar="NAME", help=only)

    parser.add_argument("suites", nargs="*", metavar="SUITE", help="all of them by default")
    add_filter("--models", list(dict.fromkeys([*NAMES, *ZOO])))
    add_filter("--peers", list(PEERS))
    add_filter("--tables", [table.name for suite in SUITES.values() for table in suite.TABLES])
    parser.add_argument("--seconds", type=float, help="how long to time each figure")
    parser.add_argument(
        "--device", choices=("auto", "gpu", "cpu"), default="auto", help="for engine and served"
    )
    parser.add_argument("--workers", type=int, default=1, help="front ends for served's second run")
    parser.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo")
    parser.add_argument("--tiny", action="store_true", help="a quick rehearsal on small sizes")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return arguments


def main() -> int:
    arguments = vars(parse_arguments())
    names, output = arguments.pop("suites"), arguments.pop("output")
    options = Options(**arguments)
    # Unwind when stopped, so that the servers stop too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = Report(output, options)
    for name in names or SUITES:
        try:
            with report.attempt(name):
                SUITES[name].run(report, options)
        finally:
            report.print_tables(SUITES[name].TABLES)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
