"""Folding, identities, duplicates and transposes."""

import numpy as np
import pytest

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.model import prepare
from opmill_ops.options import ModelOptions
from tests.ops.passes.sketch import Sketch, noise
from tests.support import RUNNERS, model_graph, pipeline_graph, run_graph


def test_constants_fold_and_become_attributes():
    s = Sketch()
    shape = s.constant([3]).Concat(s.constant([1]) * 2, axis=0)
    described = s.check(s.random(6).Reshape(shape) + s.weight(2, 3).Transpose().Exp())
    assert described["ops"] == {"add": 1, "reshape": 1}
    assert described["weight_bytes"] == 24


def test_a_folded_output_and_a_repeated_one_keep_their_names():
    s = Sketch()
    x = s.random(3)
    s.check(s.weight(3).Neg(), x.Identity(), x.Relu(), x.Relu())


def test_folding_does_not_blow_a_small_model_up():
    s = Sketch()
    grown = s.weight(1 << 16)
    for _ in range(9):
        grown = grown.Concat(grown, axis=0)
    filled = s.constant([4096, 4096]).ConstantOfShape()
    x = s.random(1)
    assert s.prepared(x + grown, x + filled).graph.nbytes < 16 << 20


def test_a_large_weight_is_replaced_by_its_fold():
    s = Sketch()
    x = s.random(1, 2048)
    described = s.check(x @ s.constant(np.ones((1500, 2048), np.float32)).Transpose().Neg())
    assert described["ops"] == {"fused_linear": 1}
    assert described["weight_bytes"] == 1500 * 2048 * 4


def test_random_ops_are_neither_folded_nor_merged():
    s = Sketch()
    first, second = (s.weight(50).RandomUniformLike() for _ in range(2))
    same_input = s.random(50)
    graph = s.prepared(
        first - second, same_input.RandomNormalLike() - same_input.RandomNormalLike()
    )
    runs = [run_graph(graph.graph, s.inputs, seed=seed) for seed in (1, 2)]
    for one, other in zip(runs[0].values(), runs[1].values(), strict=True):
        assert one.any()
        assert (one != other).any()


def test_an_error_in_a_branch_is_left_to_the_request_that_takes_it():
    s = Sketch()
    table, x = s.weight(3), s.random(1)
    good, bad = (s.branch(lambda at=at: table.Gather([at]) + x) for at in (2, 3))
    chosen = s.input(np.array(True), "choice").If(then_branch=good, else_branch=bad)
    assert s.check(chosen)["ops"]["gather"] == 1
    with pytest.raises(Invalid, match="out of range"):
        run_graph(s.prepared(chosen).graph, s.inputs | {"choice": np.array(False)})


def test_a_subgraph_still_finds_what_was_dropped_around_it():
    s = Sketch()
    x = s.random(4)
    kept, same, twin, number = x.Relu(), x.Identity(), x.Relu(), s.constant(2.0).Identity()
    branch = s.branch(lambda: same + twin * number)
    s.check(s.input(np.array(True)).If(then_branch=branch, else_branch=s.branch(lambda: kept)))


def test_dropout_goes_unless_it_trains_and_its_mask_stays():
    s = Sketch()
    x = s.random(40)
    assert s.check(x.Dropout().Relu())["ops"] == {"relu": 1}
    y, mask = x.Dropout(results=2)
    s.check(y.Relu(), mask.Shape(), mask)
    assert s.prepared(x.Dropout(0.5, np.array(True))).describe()["ops"] == {"dropout": 1}


def test_only_casts_to_the_same_dtype_go():
    s = Sketch()
    x = s.random(5)
    assert s.check(x.Relu().Cast(to=1).Neg())["ops"] == {"neg": 1, "relu": 1}
    assert s.check(x.Cast(to=10).Relu().Cast(to=1).Neg())["ops"]["cast"] == 2


def test_duplicates_differ_by_sign_dtype_shape_and_attribute():
    s = Sketch()
    x = s.input(np.ones(3, np.float32))
    described = s.check(
        x / 0.0,
        x / -0.0,
        x / np.zeros((1, 1), np.float32),
        x.LeakyRelu(alpha=0.1) + x.LeakyRelu(alpha=0.1) + x.LeakyRelu(alpha=0.2),
    )
    assert (described["ops"]["div"], described["ops"]["leaky_relu"]) == (3, 2)


@pytest.mark.parametrize(("second", "count"), [([2, 0, 1], 0), ([1, 2, 0], 1), (None, 2)])
def test_transposes_merge(second, count):
    s = Sketch()
    y = s.random(2, 3, 4).Transpose(perm=[1, 2, 0]).Transpose(perm=second).Relu()
    assert s.check(y)["ops"].get("transpose", 0) == count


def test_shared_weights_are_not_copied_without_bound():
    s = Sketch()
    weight, x = s.weight(512, 512), s.random(1, 512)
    branches = [s.branch(lambda i=i: x @ weight * (i + 2.0)) for i in range(60)]
    choice = s.input(np.array(True))
    ys = [
        choice.If(then_branch=a, else_branch=b)
        for a, b in zip(branches[::2], branches[1::2], strict=True)
    ]
    assert s.check(*ys)["weight_bytes"] < 36 << 20


def test_replaced_weights_are_freed_as_they_go():
    s = Sketch()
    x = s.random(1, 128, 4, 4)
    for _ in range(16):
        x = x.Conv(s.weight(128, 128, 3, 3), pads=[1] * 4)
    graphs = [model_graph(s.onnx(x), optimized=False)]
    size, before = graphs[0].nbytes, mx.get_active_memory()
    mx.reset_peak_memory()
    model = prepare(graphs.pop(), ModelOptions(), RUNNERS[False])
    assert model.graph.nbytes == size
    assert mx.get_peak_memory() - before < 0.3 * size


def test_a_saved_pipeline_and_the_models_that_it_calls_stay_as_written():
    s = Sketch()
    called = s.prepared(s.random(2, 64) @ s.weight(64, 64)).graph
    steps = [
        {"op": "model", "attrs": {"name": "m"}},
        "identity",
        {"op": "matmul", "inputs": ["_", "w"]},
    ]
    graph = pipeline_graph(["x"], steps, constants={"w": noise(64, 64)}, models=lambda *_: called)
    assert prepare(graph, ModelOptions(), RUNNERS[False]).graph.nodes == graph.nodes
    for precision in ("float16", "int8"):
        model = prepare(graph, ModelOptions(precision=precision), RUNNERS[False])
        assert model.graph.nodes[0].attrs["body"] is called
        assert model.describe()["precision"]["layers"] == 1
