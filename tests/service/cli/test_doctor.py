import os
import re
import signal
import time

import pytest

from opmill.cli import doctor, main
from opmill_ops import conformance


def examine(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", *arguments])
    return ended.value.code, "".join(capsys.readouterr())


def troubled_worker(argument):
    """The real worker, on a few quickly built cases of which some go wrong."""
    from types import SimpleNamespace

    from opmill.cli.doctor_worker import run_cases

    behaviours = {
        "first": lambda: None,
        "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "wrong": lambda: "[red]1 != 2",
        "raises": lambda: 1 / 0,
        "hang": lambda: time.sleep(60),
        "listed": lambda: "as ever",
        "mended": lambda: None,
        "last": lambda: None,
    }
    conformance.load_cases = lambda: [SimpleNamespace(name=name) for name in behaviours]
    conformance.known_failures = lambda: {"listed": "why", "mended": "why"}
    conformance.check_case = lambda case, *_: behaviours[case.name]()
    run_cases(argument)


def test_it_runs_real_cases_on_the_device(capsys):
    status, text = examine(capsys, "--only", "test_abs")
    assert status == 0, text
    assert re.match(r"device: (cpu|gpu) ", text)
    assert "1 of 1 cases passed, 0 failed as expected" in text


def test_it_names_each_surprise_and_goes_on(capsys, monkeypatch, pytestconfig):
    paths = [str(pytestconfig.rootpath), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    monkeypatch.setenv("OPMILL_MAX_RUN_SECONDS", "2")
    monkeypatch.setattr(doctor, "WORKER", "tests.service.cli.test_doctor:troubled_worker")
    status, text = examine(capsys, "--device", "cpu")
    assert status == 1
    for line in (
        r"crash +It crashed the process \(Killed",
        r"wrong +\[red\]1 != 2",
        r"raises +ZeroDivisionError",
        r"hang +It did not finish in 2 seconds",
        r"mended +It passes, but is listed",
        r"2 of 8 cases passed, 1 failed as expected, and 5 had an unexpected result",
    ):
        assert re.search(line, text), text
    assert examine(capsys, "--only", "zzz") == (1, "Error: No case has 'zzz' in its name.\n")
