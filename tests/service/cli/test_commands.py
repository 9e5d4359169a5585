"""The commands that talk to a server, against a real one."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opmill.cli import main
from tests.service.wire import model, model_file

PAIR = "(float[n, 2] a, int32[n, 2] b) => (float[n, 2] sum, float[n, 2] file)"
PAIR += "{ c = Cast<to=1>(b)  sum = Add(a, c)  file = Neg(a) }"
SUM = [[11, 22]]


@pytest.fixture(scope="module", autouse=True)
def _stored(server):
    server.client.put("/v1/models/cli-pair", content=model_file(PAIR))
    one = model_file("(float[n] data) => (float[n] y) { y = Neg(data) }")
    server.client.put("/v1/models/cli-one", content=one)


@pytest.fixture
def opmill(server, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder of its own, and gives stdout, or for a failure stderr too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPMILL_URL", server.url)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return out + err if status else out

    return run


def outputs(text):
    return {name: tensor["data"] for name, tensor in json.loads(text)["outputs"].items()}


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "opmill", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "NAME=FILE" in done.stdout
    assert not re.findall(r"\| +(numpy|httpx|mlx|onnx|fastapi)\n", done.stderr)


def test_push_list_describe_and_delete(opmill, server):
    Path("cli net.onnx").write_bytes(model_file(PAIR))
    assert "cli_net, version 1 (onnx)" in opmill("push", "cli net.onnx")
    assert json.loads(opmill("push", "cli net.onnx", "cli_net", "--json"))["version"] == 2
    assert re.search(r"cli_net +1, 2 +\d+ bytes +loaded", opmill("models"))
    assert re.search(r"input +b +int32 +\[n, 2\]", opmill("models", "describe", "cli_net"))
    assert "version 1" in opmill("models", "delete", "cli_net", "--version", "1")
    listed = json.loads(opmill("models", "--json", "--url", server.url, "list"))
    assert [each["versions"] for each in listed if each["name"] == "cli_net"] == [[2]]
    opmill("models", "delete", "cli_net")
    assert "no model 'cli_net'" in opmill("models", "describe", "cli_net", status=1)


def test_a_terminal_gets_a_progress_bar(opmill, monkeypatch, capsys):
    Path("[red]m.onnx").write_bytes(model_file(PAIR))
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        main(["check", "[red]m.onnx"])
    assert re.search(r"(\d+)/\1 bytes.*loading \[red\]m.onnx", capsys.readouterr().err)


def test_unsupported_nodes_are_listed_with_their_names_as_text(opmill):
    proto = model("(float x) => (float y) { y = Odd(x) }")
    proto.graph.node[0].name = "[/bold]:smile:\x1b[2J"
    Path("odd.onnx").write_bytes(proto.SerializeToString())
    for command in ("check", "push"):
        assert re.search(r"\[/bold\]:smile:\\x1b\[2J +Odd", opmill(command, "odd.onnx", status=1))
    assert not json.loads(opmill("check", "odd.onnx", "--json", status=1))["supported"]


def test_inputs_in_every_form(opmill, monkeypatch):
    np.save("a.npy", np.asfortranarray([[1.0, 2.0]]).astype(">f8"))
    np.save("other=b.npy", np.array([[10, 20]]))
    np.savez_compressed("both.npz", a=[[1, 2]], b=[[10.0, 20.0]])
    named = {"a": [[1, 2]], "b": {"shape": [1, 2], "data": [10, 20]}}
    Path("named.json").write_text(json.dumps(named), "utf-16")
    Path("request.json").write_text(json.dumps({"inputs": named, "outputs": ["sum"]}), "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(named).encode())))
    for sources in (
        ["a.npy", "b=other=b.npy"],
        ["a=[[1, 2]]", '{"b": [[10, 20]]}'],
        ["both.npz"],
        ["named.json"],
        ["-"],
    ):
        assert outputs(opmill("run", "cli-pair", *sources, "--json"))["sum"] == SUM, sources
    assert outputs(opmill("run", "cli-pair", "request.json", "--json")) == {"sum": SUM}


def test_the_only_input_needs_no_name(opmill):
    np.savez("unnamed.npz", [1, 2])
    tensor = '{"dtype": "float32", "data": [1, 2]}'
    for source in ("unnamed.npz", "[1, 2]", '{"data": [1, 2]}', tensor):
        assert outputs(opmill("run", "cli-one", source, "--json")) == {"y": [-1, -2]}
    Path("long.json").write_text(json.dumps({"inputs": {"data": list(range(5000))}}))
    assert outputs(opmill("run", "cli-one", "long.json", "--json"))["y"][-1] == -4999


def test_a_pipeline_file_runs_and_can_be_stored(opmill):
    steps = [{"op": "add", "inputs": ["x", "y"]}, {"op": "cast", "attrs": {"to": "bfloat16"}}]
    Path("p.json").write_text(json.dumps({"inputs": {"x": [1], "y": [2]}, "steps": steps}))
    assert "output: bfloat16 [1]\n[3]" in opmill("run", "p.json")
    opmill("run", "p.json", "y=[5]", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.float32([6]), strict=True)
    Path("steps.json").write_text('["neg"]')
    assert outputs(opmill("run", "steps.json", "out.npy", "--json")) == {"output": [-6]}
    Path("cli-saved.json").write_text(json.dumps({"inputs": {"x": {}, "y": {}}, "steps": steps}))
    assert "(pipeline)" in opmill("push", "cli-saved.json")


def test_outputs_are_saved(opmill):
    run = ("run", "cli-pair", "a=[[1, 2]]", "b=[[10, 20]]")
    opmill(*run, "-o", "all.npz")
    assert {k: v.tolist() for k, v in np.load("all.npz").items()} == {
        "sum": SUM,
        "file": [[-1, -2]],
    }
    opmill(*run, "-o", "sum.npy", "--output", "sum")
    assert np.load("sum.npy").tolist() == SUM
    opmill(*run, "-o", "all.json")
    assert outputs(Path("all.json").read_text())["sum"] == SUM
    assert "one array" in opmill(*run, "-o", "sum.npy", status=1)
    assert np.load("sum.npy").tolist() == SUM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run cli-pari", "Did you mean 'cli-pair'"),
        ("run cli-pair", "'a' is missing"),
        ("run cli-pair absent.npy", "absent.npy: No such file"),
        ("run cli-pair .", "Is a directory"),
        ("run cli-pair half.npy", "Say which input it is"),
        ("run cli-pair b=half.npy", "b=half.npy: Input 'b': int32 can't hold 0.5"),
        ("run cli-pair a=half.npy a=half.npy", "given twice"),
        ("run cli-one cut.npy", "NumPy can't read it"),
        ("run cli-one objects.npy", "NumPy can't read it"),
        ("run cli-one complex.npy", "not as complex128"),
        ("run cli-one table.csv", "Not .npy, .npz or valid JSON"),
        ("run cli-one [1] -o out.txt", ".npy, .npz or .json"),
        ("run cli-one [1] --url nonsense:x", "not a server's URL"),
        ("run absent.json", "No such file"),
        ("push absent.onnx", "No such file"),
        ("push table.csv", "ONNX"),
        ("bench cli-one --dim batch=2", "names are ['n']"),
    ],
)
def test_a_mistake_gets_one_line(opmill, arguments, message):
    np.save("half.npy", [[0.5, 1]])
    np.save("objects.npy", np.array([{}]))
    np.save("complex.npy", [1j])
    Path("cut.npy").write_bytes(Path("half.npy").read_bytes()[:-1])
    Path("table.csv").write_text("1,2\n")
    (line,) = opmill(*arguments.split(), status=1).splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_a_server_that_is_not_running(opmill):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{reserved.getsockname()[1]}"
        (line,) = opmill("bench", "m", "--url", url, status=1).splitlines()
    assert f"Can't connect to {url}" in line


def test_the_environments_proxy_is_not_for_loopback(opmill, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        assert "cli-one" in opmill("models")


def test_bench_reports_percentiles_and_ops(opmill):
    arguments = ("bench", "cli-pair", "--seconds", "0.2")
    report = json.loads(opmill(*arguments, "--dim", "n=7", "-c", "3", "--json"))
    assert report["inputs"] == {"a": [7, 2], "b": [7, 2]}
    assert report["requests"] >= 3
    assert {op["op"]: op["nodes"] for op in report["ops"]} == {"cast": 1, "add": 1, "neg": 1}
    trip, execute = report["latency"]["round_trip_ms"], report["latency"]["execute_ms"]
    assert 0 < execute["p50"] < trip["p50"] <= trip["p90"] <= trip["p99"] <= trip["max"]
    text = opmill(*arguments, "a=[[1, 2]]", "b=[[1, 2]]")
    assert re.search(r"round trip( +[\d,.]+){4}", text)
    assert re.search(r"\nneg +1( +[\d.]+){2}", text)
