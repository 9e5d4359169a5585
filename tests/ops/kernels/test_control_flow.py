"""If, Loop, Scan, sequences and optionals."""

import time

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from opmill_ops.errors import DeadlineExceeded, Invalid, LimitExceeded
from opmill_ops.kernels.turns import MAX_UNROLLED_TURNS
from opmill_ops.limits import Limits
from opmill_ops.runner import Job, Runner
from opmill_ops.stepping import run_steps
from tests.ops.kernels.movement import assert_same, check_model, ints, refused
from tests.support import DEVICE, LIMITS, make_model, model_graph, run_batch, run_model

X = np.float32([[1, 2, 3], [4, 5, 6]])
# Unrolled, and eager with more than one block of outputs.
COUNTS = [1, 5, MAX_UNROLLED_TURNS + 1, 600]


def node(op_type, inputs, outputs, **attrs):
    """`-` leaves an input out."""
    sources = [name.strip("-") for name in inputs.split()]
    return helper.make_node(op_type, sources, outputs.split(), **attrs)


def port(name, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def sequence_port(name):
    return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)


def body(nodes, inputs, outputs, **constants):
    ports = [[port(p) if isinstance(p, str) else p for p in side] for side in (inputs, outputs)]
    weights = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    return helper.make_graph(nodes, "body", *ports, weights)


def loop_body(nodes, inputs, outputs, **constants):
    """It takes `i` and `going`, and returns `more`, by default `going`."""
    if not any("more" in each.output for each in nodes):
        nodes = [*nodes, node("Identity", "going", "more")]
    first = [port("i", TensorProto.INT64, []), port("going", TensorProto.BOOL, [])]
    more = port("more", TensorProto.BOOL, [])
    return body(nodes, [*first, *inputs], [more, *outputs], **constants)


def summing_loop(count, dtype=np.float32):
    """Each turn adds `x` and its own number, and emits the total."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [node("Cast", "i", "n", to=code), node("Add", "a x", "s"), node("Add", "s n", "b")]
    outputs = [port("b", code), port("each", code, [2, 3])]
    inner = loop_body([*nodes, node("Identity", "b", "each")], [port("a", code)], outputs)
    nodes = [node("Loop", "count - x", "y ys", body=inner)]
    return make_model(nodes, {"x": X.astype(dtype)}, ["y", "ys"], {"count": np.int64(count)})


def branching(condition):
    inner = node(
        "If",
        "flag",
        "t",
        then_branch=body([node("Add", "x x", "u")], [], ["u"]),
        else_branch=body([node("Neg", "x", "v")], [], ["v"]),
    )
    otherwise = body([node("Transpose", "x", "e")], [], ["e"])
    return [
        *condition,
        node("If", "c", "y", then_branch=body([inner], [], ["t"]), else_branch=otherwise),
    ]


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_that_shapes_decide_is_batched(flag):
    nodes = branching([node("Size", "x", "n"), node("Equal", "n six", "c")])
    model = make_model(nodes, {"x": X}, ["y"], {"six": np.int64(6), "flag": np.array([flag])})
    assert check_model(model, {"x": X}) == 3
    assert check_model(model, {"x": X[:1]}) == 3


@pytest.mark.parametrize("opset", [11, 23])
def test_each_request_takes_its_own_branch(opset):
    inputs = {"x": X, "c": np.array(True), "flag": np.array(False)}
    model = make_model(branching([]), inputs, ["y"], opset=opset)
    check_model(model, inputs, inputs | {"c": np.array(False)})
    check_model(model, inputs, inputs | {"flag": np.array(True)})
    with refused("cond"):
        run_model(model, inputs | {"c": np.array([True, True])})


def test_the_branch_not_taken_cannot_fail():
    branches = {
        "then_branch": body([node("Gather", "x far", "t")], [], ["t"], far=np.int64(9)),
        "else_branch": body([node("Identity", "x", "e")], [], ["e"]),
    }
    inputs = {"x": X, "c": np.array(False)}
    model = make_model([node("If", "c", "y", **branches)], inputs, ["y"])
    assert_same(run_model(model, inputs), [X])
    with refused("out of range"):
        run_model(model, inputs | {"c": np.array(True)})


@pytest.mark.parametrize("count", [-1, 0, *COUNTS])
def test_counted_loops(count):
    batch_size = check_model(summing_loop(count), {"x": X})
    assert batch_size == (3 if count <= MAX_UNROLLED_TURNS else 1)


@pytest.mark.parametrize("count", [3, 300])
def test_loops_in_float64_and_step_by_step(count):
    model, inputs = summing_loop(count, np.float64), {"x": X.astype(np.float64) / 7}
    check_model(model, inputs)
    (step,) = run_steps(Job(model_graph(model), inputs, DEVICE), LIMITS)
    assert step.specs["ys"][1] == [count, 2, 3]


@pytest.mark.parametrize(("limit", "going"), [(1e3, True), (0, True), (1e3, False), (1e30, True)])
def test_a_loop_ends_by_its_condition_or_its_count(limit, going):
    nodes = [node("Add", "a a", "b"), node("Less", "b limit", "more"), node("Neg", "b", "each")]
    inner = loop_body(nodes, ["a"], ["b", port("each", shape=[])])
    inputs = {"x": np.array(1, np.float32), "count": np.array(50), "c": np.array(going)}
    nodes = [node("Loop", "count c x", "y ys", body=inner)]
    model = make_model(nodes, inputs, ["y", "ys"], {"limit": np.float32(limit)})
    check_model(model, inputs, inputs | {"x": np.array(100, np.float32)})


@pytest.mark.parametrize("count", [3, 40])
def test_a_carried_value_may_grow_in_a_nested_loop(count):
    inner = loop_body([node("Concat", "c x", "d", axis=0)], ["c"], ["d"])
    outer = loop_body([node("Loop", "two - a", "b", body=inner)], ["a"], ["b"], two=np.int64(2))
    nodes = [node("Loop", "count - x", "y", body=outer)]
    model = make_model(nodes, {"x": X}, ["y"], {"count": np.int64(count)})
    assert_same(run_model(model, {"x": X}), [np.tile(X, (1 + 2 * count, 1))])


def appending_loop(count, insert):
    nodes = [node("Add", "a x", "b"), *insert]
    carried = ["a", sequence_port("s")], ["b", sequence_port("t")]
    loop = node("Loop", "count - x first", "y items", body=loop_body(nodes, *carried))
    nodes = [node("SequenceConstruct", "x", "first"), loop]
    return make_model(nodes, {"x": X}, ["items"], {"count": np.int64(count), "zero": np.int64(0)})


@pytest.mark.parametrize("count", [0, 4, 40])
@pytest.mark.parametrize(
    "insert",
    [
        [node("SequenceInsert", "s b", "t")],
        [node("SequenceInsert", "s b zero", "t")],
        [node("SequenceAt", "s i", "old"), node("SequenceInsert", "s old", "t")],
    ],
    ids=["append", "prepend", "read and append"],
)
def test_a_loop_builds_a_sequence(count, insert):
    check_model(appending_loop(count, insert), {"x": X})


@pytest.mark.parametrize(
    "model",
    [summing_loop(500), appending_loop(500, [node("SequenceInsert", "s b", "t")])],
    ids=["scan output", "sequence"],
)
def test_all_turns_of_a_long_loop_share_a_plan(model):
    runner = Runner(LIMITS)
    runner.run(Job(model_graph(model), {"x": X}, DEVICE))
    assert runner.stats.misses < 10 < 490 < runner.stats.hits


def test_a_loop_that_never_ends_meets_its_deadline():
    inner = loop_body([node("Neg", "a", "b")], ["a"], ["b"])
    model = make_model([node("Loop", "- - x", "y", body=inner)], {"x": X}, ["y"])
    runner = Runner(LIMITS)
    with pytest.raises(DeadlineExceeded):
        runner.run(Job(model_graph(model), {"x": X}, DEVICE, deadline=time.monotonic() + 0.2))
    after = runner.run(Job(model_graph(summing_loop(1)), {"x": X}, DEVICE))
    assert_same(after.outputs["y"], 2 * X)


@pytest.mark.parametrize(
    "model",
    [summing_loop(2**62), appending_loop(2**62, [node("SequenceInsert", "s b", "t")])],
    ids=["scan output", "sequence"],
)
def test_what_a_loop_collects_meets_the_memory_limit(model):
    with pytest.raises(LimitExceeded, match="max_run_bytes"):
        Runner(Limits(max_run_bytes=100_000)).run(Job(model_graph(model), {"x": X}, "cpu"))


@pytest.mark.parametrize("count", [2, 100])
def test_a_fault_in_a_turn_fails_its_request_alone(count):
    inner = loop_body([node("Gather", "x index", "each")], [], ["each"])
    good, bad = ({"x": X, "index": np.array(index)} for index in (1, 2))
    nodes = [node("Loop", "count -", "ys", body=inner)]
    graph = model_graph(make_model(nodes, good, ["ys"], {"count": np.int64(count)}))
    _, failed, after = run_batch(graph, [good, bad, good])
    assert isinstance(failed, Invalid)
    assert_same(after.outputs["ys"], np.tile(X[1], (count, 1)))


def test_a_scan_output_keeps_its_shape():
    nodes = [node("Concat", "a a", "b", axis=0), node("Identity", "b", "each")]
    nodes = [node("Loop", "count - x", "y ys", body=loop_body(nodes, ["a"], ["b", "each"]))]
    with refused("one dtype and shape"):
        run_model(make_model(nodes, {"x": X}, ["ys"], {"count": np.int64(2)}), {"x": X})


def scan_body(*shape):
    nodes = [node("Add", "a p", "s"), node("Sub", "s q", "b"), node("Mul", "b q", "each")]
    return body(nodes, ["a", "p", "q"], [port(name, shape=shape) for name in ("b", "each")])


@pytest.mark.parametrize("length", COUNTS)
@pytest.mark.parametrize("opset", [9, 23])
def test_scan_axes_and_directions(length, opset):
    rng = np.random.default_rng(length + opset)
    p, q = rng.integers(-5, 5, (2, length, 2, 3)).astype(np.float32)
    axis = int(rng.integers(-3 * (opset > 9), 3))
    inputs = {"x": X, "ps": p, "qs": np.moveaxis(q, 0, axis).copy()}
    attrs = {
        "scan_input_axes": [0, axis],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [int(rng.integers(-3 * (opset > 9), 3))],
        "scan_output_directions": [int(opset > 9)],
    }
    scan = node("Scan", "x ps qs", "y ys", body=scan_body(2, 3), num_scan_inputs=2, **attrs)
    check_model(make_model([scan], inputs, ["y", "ys"], opset=opset), inputs)
    with refused("differ in length"):
        run_model(make_model([scan], inputs, ["y"], opset=opset), inputs | {"ps": p[1:]})


@pytest.mark.parametrize("lengths", ["-", "lengths"])
def test_scan_at_opset_8_has_a_batch_axis(lengths):
    p, q = np.random.default_rng(0).integers(-5, 5, (2, 2, 4, 3)).astype(np.float32)
    inputs = {"x": X, "ps": p, "qs": q, "lengths": ints(2, 4)}
    attrs = {"body": scan_body(3), "num_scan_inputs": 2, "directions": [1, 0]}
    scan = node("Scan", f"{lengths} x ps qs", "y ys", **attrs)
    check_model(make_model([scan], inputs, ["y", "ys"], opset=8), inputs)


@pytest.mark.parametrize("length", [2, 50])
def test_sequence_map(length):
    inner = body([node("Mul", "a b", "c"), node("Neg", "a", "d")], ["a", "b"], ["c", "d"])
    nodes = [node("SplitToSequence", "x", "s"), node("SequenceMap", "s w", "y z", body=inner)]
    inputs = {"x": np.arange(length, dtype=np.float32)[:, None], "w": X}
    check_model(make_model(nodes, inputs, ["y", "z"]), inputs)


def editing_model(position):
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceAt", "rows p", "row"),
        node("Neg", "row", "negated"),
        node("SequenceInsert", "rows negated p", "longer"),
        node("SequenceErase", "longer p", "shorter"),
        node("SequenceErase", "shorter", "shortest"),
        node("SequenceLength", "longer", "length"),
        node("ConcatFromSequence", "longer", "joined", axis=0),
        node("ConcatFromSequence", "shorter", "stacked", axis=-1, new_axis=1),
    ]
    outputs = ["shortest", "length", "joined", "stacked"]
    return make_model(nodes, {"x": X}, outputs, {"p": np.int64(position)})


@pytest.mark.parametrize("position", [-2, -1, 0, 1])
def test_sequences_are_edited_by_position(position):
    assert check_model(editing_model(position), {"x": X}) == 3


@pytest.mark.parametrize("position", [-3, 2, 2**62])
def test_a_stray_position_is_refused(position):
    with refused("the sequence has 2 tensors"):
        run_model(editing_model(position), {"x": X})


def test_an_optional_holds_a_value_or_nothing():
    empty = node("Optional", "", "none", type=port("t").type)
    nodes = [empty, node("Optional", "x", "some"), node("OptionalGetElement", "some", "y")]
    nodes += [node("OptionalHasElement", name, f"has_{name}") for name in ("none", "some")]
    assert check_model(make_model(nodes, {"x": X}, ["y", "has_none", "has_some"]), {"x": X}) == 3
    with refused("optional is empty"):
        run_model(make_model([empty, node("OptionalGetElement", "none", "y")], {}, ["y"]), {})


def test_a_body_with_new_shapes_in_each_turn_leaves_the_plan_cache_alone():
    inner = loop_body([node("Concat", "a x", "b", axis=0)], ["a"], ["b"])
    nodes = [node("Loop", "count - x", "y", body=inner)]
    graph = model_graph(make_model(nodes, {"x": X}, ["y"], {"count": np.int64(300)}))
    runner = Runner(LIMITS)
    for _ in range(2):
        assert_same(runner.run(Job(graph, {"x": X}, DEVICE)).outputs["y"], np.tile(X, (301, 1)))
    assert runner.stats.size < 2 * MAX_UNROLLED_TURNS
