import numpy as np
import pytest
from onnx import helper, parser
from scipy import stats

from opmill_ops.errors import Invalid, LimitExceeded
from tests.support import (
    make_model,
    model_graph,
    pipeline_graph,
    run_batch,
    run_graph,
    run_model,
    run_op,
    run_pipeline,
)

HALVES = np.full((2, 100), 0.5, np.float32)
STEPS = [
    {"op": "random_normal_like"},
    {"op": "random_uniform_like"},
    {"op": "random_normal", "attrs": {"shape": [50]}},
    {"op": "random_uniform", "attrs": {"shape": [50]}},
    {"op": "bernoulli"},
    {"op": "multinomial", "attrs": {"sample_size": 20}},
    {"op": "dropout", "attrs": {"training_mode": True}},
]


def draw(name, x, **attrs):
    return run_pipeline({"x": x}, [{"op": name, "attrs": attrs}], seed=0)["output"]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step["op"])
def test_noise_is_fresh_unless_the_request_has_a_seed(step):
    graph, inputs = pipeline_graph(["x"], [step]), {"x": HALVES}
    outputs = [run_graph(graph, inputs) for _ in range(10)]
    outputs += [result.outputs for result in run_batch(graph, [inputs] * 10)]
    assert len({output["output"].tobytes() for output in outputs}) == 20
    first, again, other = (run_graph(graph, inputs, seed=seed)["output"] for seed in (1, 1, 2))
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_a_seed_attribute_fixes_the_noise():
    first, again, other = (run_op("random_normal_like", HALVES, seed=seed) for seed in (1, 1, 2))
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_a_seeded_node_draws_anew_on_each_turn_of_a_loop():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        f(int64 turns) => (float[2, 4] draws) {
            draws = Loop(turns, "") <body = g(int64 i, bool go) => (bool on, float[4] y) {
                on = Identity(go)  y = RandomNormal<shape = [4], seed = 1.0>() }> }""")
    ((first, second),) = run_model(model, {"turns": np.array(2)})
    assert not np.any(first == second)


def test_two_steps_draw_different_noise():
    steps = [{"op": "random_normal_like", "outputs": [name]} for name in "ab"]
    outputs = run_pipeline({"x": HALVES}, steps, ["a", "b"], seed=0)
    assert not np.any(outputs["a"] == outputs["b"])


def test_distributions():
    x = np.full(20_000, 0.25, np.float32)
    normal = draw("random_normal_like", x, mean=3, scale=2)
    assert stats.kstest(normal, stats.norm(3, 2).cdf).statistic < 0.015
    uniform = draw("random_uniform_like", x, low=-1, high=3, dtype="float64")
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).statistic < 0.015
    assert draw("random_uniform_like", x, dtype="float16").max() < 1
    assert draw("bernoulli", x).mean() == pytest.approx(0.25, abs=0.015)
    classes = draw("multinomial", np.float32([[0, -np.inf, np.log(3)]]), sample_size=x.size)
    np.testing.assert_allclose(np.bincount(classes[0]) / x.size, [0.25, 0, 0.75], 0.05)


def test_dropout_scales_what_it_keeps():
    attrs = {"training_mode": True, "ratio": 0.75}
    steps = [{"op": "dropout", "attrs": attrs, "outputs": ["y", "kept"]}]
    outputs = run_pipeline({"x": np.ones(20_000, np.float16)}, steps, seed=0)
    np.testing.assert_array_equal(outputs["y"], outputs["kept"] * np.float16(4), strict=True)
    assert outputs["kept"].mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize(("opset", "attrs"), [(6, {"is_test": 1}), (7, {}), (10, {}), (22, {})])
def test_dropout_for_inference_changes_nothing(opset, attrs):
    node = helper.make_node("Dropout", ["x"], ["y", "mask"], **attrs)
    nodes = [node, helper.make_node("Neg", ["y"], ["z"])]
    graph = model_graph(make_model(nodes, {"x": HALVES}, ["z", "mask"], opset=opset))
    result = run_batch(graph, [{"x": HALVES}] * 2)[1]
    np.testing.assert_array_equal(result.outputs["z"], -HALVES)
    assert result.outputs["mask"].all()
    assert result.outputs["mask"].dtype == (bool if opset >= 10 else np.float32)
    assert result.batch_size == 2 or opset == 6


@pytest.mark.parametrize(
    ("name", "x", "attrs", "message"),
    [
        ("bernoulli", HALVES * 3, {}, "probability"),
        ("dropout", HALVES, {"training_mode": True, "ratio": 1}, "ratio"),
        ("multinomial", HALVES[0], {}, "rows, classes"),
        ("multinomial", HALVES * np.nan, {}, "NaN"),
        ("multinomial", HALVES, {"dtype": "float32"}, "int32 or int64"),
        ("random_normal_like", np.int32([1]), {}, "set `dtype`"),
    ],
)
def test_refusals(name, x, attrs, message):
    with pytest.raises(Invalid, match=message):
        draw(name, x, **attrs)


def test_noise_is_held_to_the_memory_limit():
    with pytest.raises(LimitExceeded):
        run_op("random_normal", shape=[2**30, 2**30, 16])
    with pytest.raises(LimitExceeded):
        draw("multinomial", HALVES, sample_size=2**27)
