"""`opmill doctor`. The cases run in another process, so that one that crashes can be named."""

import signal
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import MofNCompleteColumn, TimeElapsedColumn

from opmill.cli.text import print_table, progress_bar, say, size_text
from opmill.faults import EngineFault
from opmill.process import Child
from opmill.settings import Settings
from opmill_ops.errors import OpmillError

WORKER = "opmill.cli.doctor_worker:run_cases"
_STARTUP_SECONDS = 600


class Suite(NamedTuple):
    """A worker's first message. A `Verdict` for each case follows."""

    device: str
    facts: dict[str, Any]
    cases: list[str]
    known_failures: dict[str, str]
    possible_failures: set[str]


class Verdict(NamedTuple):
    failure: str | None
    ends_worker: bool = False


class _Worker:
    def __init__(self, settings: Settings, only: str, start: int, scratch: Path) -> None:
        self._messages, theirs = Pipe(duplex=False)
        with theirs:
            argument = (settings, only, start, theirs.fileno())
            self._process = Child(WORKER, argument, [theirs.fileno()], scratch)

    def receive(self, seconds: float) -> Any:
        """If the process dies or hangs, that is the verdict."""
        try:
            if self._messages.poll(seconds):
                return self._messages.recv()
            return Verdict(f"It did not finish in {seconds:g} seconds.", ends_worker=True)
        except EOFError:
            status = self._process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Verdict(f"It crashed the process ({how}).", ends_worker=True)

    def close(self) -> None:
        self._process.end()
        self._messages.close()


def examine(settings: Settings, only: str) -> bool:
    """Print the device and how each case went. Whether all went as expected."""
    tally: Counter[str] = Counter()
    surprises: list[tuple[str, str]] = []
    with progress_bar(MofNCompleteColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task("Building the cases", total=None)
        for suite, case, verdict in _verdicts(settings, only):
            if not tally:
                bar.stop()
                _print_device(suite)
                bar.start()
            failed = verdict.failure is not None
            is_listed = case in suite.known_failures or (failed and case in suite.possible_failures)
            if verdict.ends_worker or is_listed != failed:
                surprises.append((case, verdict.failure or "It passes, but is listed as failing."))
                tally["unexpected"] += 1
            else:
                tally["known" if is_listed else "passed"] += 1
            note = f"{len(surprises)} unexpected" if surprises else ""
            bar.update(task, total=len(suite.cases), advance=1, description=note)
    if surprises:
        print_table(("case", "what happened"), surprises)
        say()
    say(
        f"{tally['passed']:,} of {tally.total():,} cases passed, {tally['known']:,} failed as "
        f"expected, and {tally['unexpected']:,} had an unexpected result."
    )
    return not surprises


def _verdicts(settings: Settings, only: str) -> Iterator[tuple[Suite, str, Verdict]]:
    done, total = 0, 1
    while done < total:
        with _started(settings, only, done) as (worker, suite):
            total = len(suite.cases)
            for case in suite.cases[done:]:
                verdict = worker.receive(settings.max_run_seconds)
                done += 1
                yield suite, case, verdict
                if verdict.ends_worker:
                    break


@contextmanager
def _started(settings: Settings, only: str, start: int) -> Iterator[tuple[_Worker, Suite]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(_Worker(settings, only, start, Path(scratch))) as worker,
    ):
        message = worker.receive(_STARTUP_SECONDS)
        if isinstance(message, OpmillError):
            raise message
        if isinstance(message, Verdict):
            raise EngineFault(f"Starting MLX failed. {message.failure}")
        yield worker, message


def _print_device(suite: Suite) -> None:
    facts = suite.facts
    say(f"device: {suite.device} ({facts['name']}, backend {facts['backend']})")
    say(f"memory: {size_text(facts['memory']['total_bytes'])}")
    say(f"MLX {facts['mlx']}, BLAS {facts['blas']}")
    say()
