"""A model's description, its warm-up, and the precision and pad options."""

import json

import numpy as np
import pytest
from onnx import helper

from opmill_ops import model as model_module
from opmill_ops.errors import Invalid
from opmill_ops.runner import Job, Runner
from opmill_ops.samples import deviation, made_up_inputs
from opmill_ops.stepping import run_steps
from tests.ops.passes.blocks import LOWEST, encoder, linear, tokens
from tests.ops.passes.sketch import Sketch, assert_same
from tests.support import DEVICE, LIMITS, never_built, run_batch, run_graph

TOLERANCES = {"float16": 5e-3, "bfloat16": 5e-2, "int8": 5e-2, "int4": 0.5}


def test_the_description_is_json():
    s = Sketch()
    y = encoder(s, *tokens(s))
    described = json.loads(json.dumps(s.prepared(y, precision="int8", pad="length").describe()))
    assert described["inputs"][0]["shape"] == ["batch", "length"]
    assert described["fused"]["attention"] == 1
    assert described["off_gpu"] == []
    assert described["pad"]["trimmed_axes"] == {y.name: [1]}
    assert described["precision"]["type"] == "int8"


def test_warm_up_runs_the_model():
    s, runner = Sketch(), Runner(LIMITS, builder=never_built)
    model = s.prepared(s.input(np.ones((1, 2), "f"), shape=["n", "m"]).Relu())
    model.warm_up(runner, DEVICE)
    assert runner.room_for(Job(model.graph, made_up_inputs(model.graph), DEVICE)) > 1


@pytest.mark.parametrize("shape", [None, [3], [2**20, 2**20]])
def test_warm_up_is_never_an_error(shape):
    s, runner = Sketch(), Runner(LIMITS, builder=never_built)
    s.prepared(s.input(np.ones(3, "f"), shape=shape).Reshape([2])).warm_up(runner, DEVICE)
    assert runner.stats.size == 0


def test_warm_up_leaves_an_endless_loop(monkeypatch):
    monkeypatch.setattr(model_module, "WARM_UP_SECONDS", 0.1)
    s, runner = Sketch(), Runner(LIMITS, builder=never_built)
    turn, goes_on, x, y = map(helper.make_empty_tensor_value_info, ("turn", "goes_on", "x", "y"))
    negate = helper.make_node("Neg", ["x"], ["y"])
    body = helper.make_graph([negate], "body", [turn, goes_on, x], [goes_on, y])
    y = s.node("Loop", None, np.array(True), s.input(np.ones(1, "f"), shape=[1]), body=body)
    s.prepared(y).warm_up(runner, DEVICE)
    assert runner.stats.misses > 0


@pytest.mark.parametrize("precision", TOLERANCES)
def test_precision_saves_memory_and_reports_its_cost(precision):
    s = Sketch()
    y = encoder(s, *tokens(s), positions=64, vocabulary=4096)
    full, model = s.prepared(y), s.prepared(y, precision=precision)
    share = {"float16": 0.51, "bfloat16": 0.51, "int8": 0.3, "int4": 0.18}[precision]
    assert model.graph.nbytes < share * full.graph.nbytes
    wanted, actual = (run_graph(each.graph, s.inputs) for each in (full, model))
    assert_same(actual, wanted, TOLERANCES[precision])
    reported = model.describe()["precision"]["deviation"][y.name]
    assert reported / 4 < deviation(wanted[y.name], actual[y.name]) < 4 * reported
    for result in run_batch(model.graph, [s.inputs] * 2):
        assert result.batch_size == 2
        assert_same(result.outputs, actual, TOLERANCES[precision] / 2)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_network_stays_in_halves_and_a_row_of_padding_stays_finite(precision):
    s = Sketch()
    graph = s.prepared(encoder(s, *tokens(s)), precision=precision).graph
    s.inputs["attention_mask"][1] = 0
    steps = list(run_steps(Job(graph, s.inputs, DEVICE), LIMITS))
    fused = [step for step in steps if "fused" in step.node.op.name]
    assert {dtype for step in fused[1:] for dtype, _ in step.specs.values()} == {precision}
    # The mask, the embeddings' sum (there and back), and the output.
    assert sum(step.node.op.name == "cast" for step in steps) <= 4
    assert all(np.isfinite(array).all() for array in steps[-1].read().values())


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y * 1e-12,
        lambda y: (y * 400.0 * (y * 400.0)).Sqrt(),
        lambda y: (y * 400.0).Pow(2.0).ReduceSum(),
        lambda y: (y * 30.0).Exp().Log(),
        lambda y: (y + np.full(8, LOWEST, "f")).Softmax(),
    ],
)
def test_what_a_half_cannot_hold_is_computed_in_float32(finish):
    s = Sketch()
    y = finish(linear(s.input(np.eye(8, dtype="f"), shape=[8, 8]), 8, 8))
    wanted, actual = (
        run_graph(s.prepared(y, precision=p).graph, s.inputs) for p in (None, "float16")
    )
    assert_same(actual, wanted, 5e-3)


def test_shape_arithmetic_stays_exact_in_halves():
    s = Sketch()
    y = linear(s.input(np.ones((4099, 8), "f"), shape=["n", 8]), 8, 8)
    rows = (y.Shape().Cast(to=1) * 3.0).Cast(to=7)
    graph = s.prepared(y, rows, precision="float16").graph
    assert run_graph(graph, s.inputs)[rows.name].tolist() == [12297, 24]


def test_a_precision_that_overflows_is_refused():
    s = Sketch()
    x = s.input(np.ones((1, 8), "f"), shape=[1, 8])
    y = x @ np.full((8, 8), 6e3, "f") @ np.full((8, 8), 6e3, "f")
    with pytest.raises(Invalid, match=r"overflows.*bfloat16"):
        s.prepared(y, precision="float16")
    assert s.prepared(y, precision="bfloat16").describe()["precision"]["layers"] == 2


def test_a_deviation_that_cannot_be_measured_says_why():
    s = Sketch()
    report = s.prepared(linear(s.random(2, 8), 8, 8), precision="float16").describe()["precision"]
    assert report["deviation"] is None
    assert "declared" in report["not_measured"]


def test_packed_gemms_and_tables():
    s = Sketch()
    ids = s.input(np.array([0, -1, 77]), shape=["n"])
    y = s.weight(4096, 96).Gather(ids).Gemm(s.weight(5, 96), s.weight(5), transB=1)
    full, model = s.prepared(y), s.prepared(y, precision="int8")
    assert model.describe()["ops"] == {"packed_gather": 1, "packed_linear": 1}
    assert_same(run_graph(model.graph, s.inputs), run_graph(full.graph, s.inputs), 2e-2)
    with pytest.raises(Invalid, match="out of range"):
        run_graph(model.graph, {ids.name: np.array([4096])})


@pytest.fixture(scope="module")
def padded():
    s = Sketch()
    y = encoder(s, *tokens(s), positions=100)
    return s.prepared(y, y.Gather(0, axis=1), pad="length")


def request(batch, length):
    s = Sketch()
    tokens(s, batch, length)
    return s.inputs


@pytest.mark.parametrize(("length", "runs_at"), [(1, 16), (16, 16), (17, 32), (63, 64), (90, 90)])
def test_padding_changes_no_answer_and_stays_within_the_positions(padded, length, runs_at):
    inputs = request(3, length)
    longer, trim = padded.pad(inputs)
    assert {array.shape for array in longer.values()} == {(3, runs_at)}
    outputs = trim(run_graph(padded.graph, longer))
    assert_same(outputs, run_graph(padded.graph, inputs))
    assert all(array.flags.c_contiguous for array in outputs.values())


@pytest.mark.parametrize(
    "change",
    [
        {"attention_mask": np.zeros((2, 5), np.int64)},
        {"attention_mask": np.ones((2, 6), np.int64)},
        {"attention_mask": None},
        {"ids": np.ones(5, np.int64)},
        {"ids": np.ones((2, 5), np.float32)},
        request(2, 0),
        request(200_000, 5),
    ],
)
def test_an_unusual_request_is_not_padded(padded, change):
    inputs = request(2, 5) | change
    assert padded.pad(inputs)[0] is inputs


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda s: encoder(s, *tokens(s, masked=False)), "changes output"),
        (lambda s: encoder(s, *tokens(s)).Gather(-1, axis=1), "changes output"),
        (lambda s: encoder(s, *tokens(s)).ReduceMean(axes=[1]), "changes output"),
        (lambda s: s.input(np.ones(3, "f"), shape=["length"]).ReduceMax(), "changes output"),
        (lambda s: tokens(s)[0].Shape(), "changes output"),
        (lambda s: tokens(s)[0].Tile([1, 2]), "can't be cut"),
        (lambda s: tokens(s)[0].Reshape([1000]), "doesn't run"),
        (lambda s: s.input(np.ones(3, "f"), shape=["lenght"]).Relu(), "Did you mean 'lenght'"),
    ],
)
def test_padding_is_refused_with_the_reason(build, reason):
    s = Sketch()
    with pytest.raises(Invalid, match=f"Can't pad 'length'.*{reason}"):
        s.prepared(build(s), pad="length")
