import json
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

from benchmarks.options import Options
from benchmarks.report import Report, Table
from benchmarks.servers import PROJECT
from benchmarks.timing import WrongAnswer, latency
from benchmarks.workers import Workers

OPTIONS = Options(None, None, None, None, "cpu", 2, "dynamo", tiny=True)


@pytest.mark.parametrize("answer", [[1, 2.001], [1, np.nan], [[1, 2]]])
def test_a_wrong_answer_is_not_timed(answer):
    with pytest.raises(WrongAnswer):
        latency(lambda: np.array(answer), np.array([1.0, 2.0]), seconds=0)


def test_a_failed_cell_loses_no_other(tmp_path, capsys):
    table = Table("rates", "Rates", {"gain": ("ours", "peer")})
    report = Report(tmp_path / "results.json", OPTIONS)
    report.measure(table, "small", "ours", lambda: {"rate": 1200})
    report.measure(table, "small", "peer a", lambda: {"rate": 1 / 0})
    report.measure(table, "small", "peer b", lambda: {"rate": 300})
    report.measure(table, "small", "peer c", lambda: {"rate": 400})

    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["tables"]["rates"]["small"]["ours"] == {"rate": 1200}
    assert saved["failures"] == ["rates / small / peer a: ZeroDivisionError: division by zero"]
    report.print_tables([table])
    assert "| small | 1,200 | failed | 300 | 400 | 3 |" in capsys.readouterr().out
    assert report.finish() == 1


def test_a_crashed_worker_leaves_the_others():
    with Workers() as workers:
        survivor = workers.call("survivor", os.getpid)
        with pytest.raises(BrokenProcessPool):
            workers.call("victim", os._exit, 1)
        assert workers.call("survivor", os.getpid) == survivor


def test_the_command_measures_a_real_server(tmp_path):
    output = tmp_path / "results.json"
    command = ["benchmarks", "wire", "--tables", "batch", "--seconds", "0.01", "--output", output]
    printed = subprocess.check_output([sys.executable, "-m", *command], cwd=PROJECT, text=True)
    cells = json.loads(output.read_text())["tables"]["batch"]["Relu of 16 floats"]
    assert [cell["runs"] >= 3 for cell in cells.values()] == [True, True]
    assert "| 100 calls | one /v1/batch | gain |" in printed
