"""Values, dtypes and refusals of the ops that make, move and order elements."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from opmill_ops.dtypes import DTYPES, FLOATS, INTEGERS, NARROW, NUMBERS, ORDINARY
from opmill_ops.errors import Invalid, LimitExceeded
from tests.ops.kernels.movement import assert_same, check_node, ints, refused
from tests.support import (
    make_model,
    pipeline_graph,
    run_batch,
    run_model,
    run_onnxruntime,
    run_op,
    run_pipeline,
)

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
FOUR = np.float32([10, 11, 12, 13])
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def extremes(name):
    """A [2, 4] tensor with the dtype's hardest values, and a tie."""
    if name in FLOATS:
        huge, tiny = {"float16": (65504, 1e-4), "float64": (1e300, 1e-300)}.get(name, (3e38, 1e-37))
        values = [np.inf, tiny, -huge, 1, 1, -np.inf, huge, 1 + 2**-40]
    elif name in INTEGERS:
        low, high = np.iinfo(name).min, np.iinfo(name).max
        values = [high, 1, low, high - 1, high - 1, low + 1, 2, high - 2]
    else:
        values = [1, 0, 1, 1, 0, 0, 1, 0]
    return np.array(values, DTYPES[name]).reshape(2, 4)


MOVES = [
    ("reshape", {"shape": [4, -1]}, lambda x: x.reshape(4, 2)),
    ("transpose", {}, lambda x: x.T),
    ("swap_axes", {}, lambda x: x.T),
    ("flip", {}, np.flip),
    ("flip", {"axes": [-1]}, lambda x: x[:, ::-1]),
    ("slice", {"starts": 3, "ends": 0, "axes": 1, "steps": -2}, lambda x: x[:, 3:0:-2]),
    ("expand", {"shape": [2, 1, 1]}, lambda x: np.stack([x, x])),
    ("gather", {"indices": [3, 0, -2], "axis": 1}, lambda x: x[:, [3, 0, -2]]),
    ("gather_nd", {"indices": [[1, 2], [0, 0]]}, lambda x: x[[1, 0], [2, 0]]),
    ("tile", {"repeats": [1, 2]}, lambda x: np.tile(x, 2)),
    ("stack", {"axis": 1}, lambda x: x[:, None]),
    ("pad", {"pads": [0, 1, 0, 2], "mode": "wrap"}, lambda x: x[:, [3, 0, 1, 2, 3, 0, 1]]),
]


@pytest.mark.parametrize("dtype", ORDINARY + NARROW)
def test_elements_move_unchanged(dtype):
    x = extremes(dtype)
    for name, attrs, reference in MOVES:
        actual, expected = run_op(name, x, **attrs), reference(x)
        assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("dtype", ORDINARY)
def test_elements_are_placed_unchanged(dtype):
    x, zero = extremes(dtype), np.zeros((), DTYPES[dtype])
    assert_same(run_op("zeros", shape=[2, 0], dtype=dtype), np.zeros((2, 0), x.dtype))
    assert_same(run_op("ones", shape=[], dtype=dtype), np.ones((), x.dtype))
    assert_same(run_op("eye_like", x, k=1), np.eye(2, 4, 1).astype(x.dtype))
    assert_same(run_op("trilu", x, k=1), np.where(np.tri(2, 4, dtype=bool), zero, x))
    assert_same(run_op("pad", x[0], None, x[1, 3, ...], pads=[0, 1]), np.append(x[0], x[1, 3]))
    assert_same(run_op("one_hot", ints(1), None, x[1, 2:], depth=2), x[1:, 2:])
    backwards = ints(3, 2, 1, 0)
    assert_same(run_op("scatter_elements", x[0], backwards, x[1]), x[1, ::-1])
    assert_same(run_op("scatter_nd", x[0], backwards[:, None], x[1]), x[1, ::-1])
    for reduction, combine in (("max", np.maximum), ("min", np.minimum)):
        combined = run_op("scatter_elements", x[0], backwards, x[1], reduction=reduction)
        assert_same(combined, combine(x[0], x[1, ::-1]))


@pytest.mark.parametrize("dtype", ORDINARY)
def test_order_is_exact_and_stable(dtype):
    x = np.tile(extremes(dtype).reshape(-1), 40)
    keys = [float(v) for v in x] if dtype in FLOATS else x.tolist()
    for descending in (False, True):
        order = ints(*sorted(range(x.size), key=keys.__getitem__, reverse=descending))
        assert_same(run_op("argsort", x, descending=descending), order)
        assert_same(run_op("sort", x, descending=descending), x[order])
        for k in (1, 50, 300):
            step = {"op": "topk", "attrs": {"k": k, "largest": descending}}
            assert_same(list(run_pipeline({"x": x}, [step]).values()), [x[order[:k]], order[:k]])
    assert_same(run_op("unique", x), np.array(sorted(set(keys)), x.dtype))
    assert_same(run_op("nonzero", x), np.flatnonzero(keys)[None])


def test_nan_is_the_largest_and_one_value():
    x = np.float32([1, np.nan, np.inf, -0.0, np.nan, 0.0] + [-1] * 20)
    assert_same(run_op("argsort", x[:6]), ints(3, 5, 0, 2, 1, 4))
    assert_same(run_op("argsort", x[:6], descending=True), ints(1, 4, 2, 0, 3, 5))
    assert_same(run_op("topk", x, k=3), np.float32([np.nan, np.nan, np.inf]))
    assert_same(run_op("topk", -x, k=2, largest=False), np.float32([-np.inf, -1]))
    assert_same(run_op("unique", x), np.float32([-1, 0, 1, np.inf, np.nan]))
    assert_same(run_op("nonzero", x[:6]), ints(0, 1, 2, 4)[None])


def test_slice_to_int64_min_reverses():
    bounds = {"starts": [-1], "ends": [INT64_MIN], "steps": [-1]}
    assert_same(run_op("slice", ints(0, 1, 2), **bounds), ints(2, 1, 0))


def test_slice_with_a_huge_step_takes_one():
    assert_same(run_op("slice", FOUR, starts=0, ends=INT64_MAX, steps=2**31 - 1), FOUR[:1])


def test_scatter_keeps_all_64_bits():
    assert_same(run_op("scatter_elements", ints(0, 0, 0), ints(1), ints(2**40)), ints(0, 2**40, 0))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_scatter_mean_does_not_overflow(dtype):
    x = extremes(dtype)[1, [2, 3]] if dtype in FLOATS else extremes(dtype)[0, [0, 2]]
    assert_same(run_op("scatter_elements", x, ints(0, 1, 0, 1), np.tile(x, 2), reduction="mean"), x)


def test_integer_scatter_mean_rounds_down():
    mean = run_op(
        "scatter_elements", np.int8([-1, 1]), ints(0, 1), np.int8([-2, 2]), reduction="mean"
    )
    assert_same(mean, np.int8([-2, 1]))


def test_halves_are_summed_in_float32():
    ones = np.ones(5000, np.float16)
    total = run_op("scatter_elements", ones[:1] * 0, np.zeros(5000, int), ones, reduction="add")
    assert_same(total, np.float16([5000]))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_pads_may_be_longer_than_the_axis(mode, length):
    x = FOUR[:length]
    assert_same(run_op("pad", x, pads=[9, 4], mode=mode), np.pad(x, (9, 4), mode))


def test_a_pad_may_crop_past_the_data():
    assert_same(run_op("pad", FOUR, constant_value=7, pads=[-5, 3]), np.float32([7, 7]))
    assert_same(run_op("pad", FOUR, constant_value=7, pads=[3, -5]), np.float32([7, 7]))


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((2**53 + 1, 2**53 + 6, 2), "int64"),
        ((INT64_MIN, INT64_MAX, INT64_MAX), "int64"),
        ((2**64 - 1, 2**64 - 4, -1), "uint64"),
        ((-128, 128, 85), "int8"),
        ((5, 0, 1), "int32"),
    ],
)
def test_integer_ranges_are_exact(bounds, dtype):
    attrs = dict(zip(["start", "limit", "delta"], bounds, strict=True))
    assert_same(run_op("arange", **attrs, dtype=dtype), np.array(range(*bounds), dtype))


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-15)])
def test_float_ranges_do_not_drift(dtype, rtol):
    actual = run_op("arange", start=0.1, limit=1000, delta=0.1, dtype=dtype)
    np.testing.assert_allclose(actual, np.arange(1, 10000) / 10, rtol=rtol)


def test_a_float_range_may_start_past_int64():
    assert_same(run_op("arange", start=2**70, limit=2**71, delta=2**70), np.float32([2.0**70]))


def test_a_float32_range_is_as_long_as_onnxruntimes():
    for limit in np.float32([0.3, 0.7, 1, 2.1]):
        inputs = {"a": np.float32(0), "b": limit, "c": np.float32(0.1)}
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        model = make_model([helper.make_node("Range", list(inputs), ["y"])], inputs, ["y"])
        np.testing.assert_allclose(*run_model(model, inputs), *run_onnxruntime(model, inputs), 1e-6)


def test_one_hot_marks_nothing_for_a_stray_index():
    strays = np.float32([np.nan, np.inf, -1e30, 3, -4, -1])
    assert_same(run_op("one_hot", strays, depth=3), np.float32([[0, 0, 0]] * 5 + [[0, 0, 1]]))
    assert not run_op("one_hot", np.uint64([2**64 - 1, 2**32]), depth=3).any()


def test_a_constant_may_be_narrow():
    value = np.array([-6], DTYPES["float4_e2m1fn"])
    node = helper.make_node("ConstantOfShape", ["s"], ["y"], value=numpy_helper.from_array(value))
    (filled,) = run_model(make_model([node], {"s": ints(2)}, ["y"]), {"s": ints(2)})
    assert (filled.dtype, filled.tolist()) == (value.dtype, [-6, -6])


@pytest.mark.parametrize(
    ("name", "others", "attrs", "shape"),
    [
        ("flip", [], {}, (0, 3)),
        ("sort", [], {}, (0, 3)),
        ("argsort", [], {"axis": 0}, (0, 3)),
        ("topk", [], {"k": 2}, (0, 2)),
        ("unique", [], {}, (0,)),
        ("unique", [], {"axis": 0}, (0, 3)),
        ("unique", [], {"axis": 1}, (0, 1)),
        ("nonzero", [], {}, (2, 0)),
        ("gather", [ints()], {}, (0, 3)),
        ("gather", [ints(2, 0, 1, 1)], {"axis": 1}, (0, 4)),
        ("gather_nd", [np.zeros((0, 2), int)], {}, (0,)),
        ("scatter_nd", [np.zeros((0, 2), int), np.float32([])], {}, (0, 3)),
        ("pad", [], {"pads": [1, 0, 1, 1]}, (2, 4)),
        ("pad", [], {"pads": [0, 7, 0, 1], "mode": "reflect"}, (0, 11)),
        ("one_hot", [], {"depth": 2}, (0, 3, 2)),
        ("eye_like", [], {}, (0, 3)),
    ],
)
def test_empty_tensors_work(name, others, attrs, shape):
    assert run_op(name, np.zeros((0, 3), np.float32), *others, **attrs).shape == shape


INDEXED = {
    "gather": lambda i: [FOUR, i],
    "gather_elements": lambda i: [FOUR, i],
    "gather_nd": lambda i: [FOUR, i],
    "scatter_elements": lambda i: [FOUR, i, FOUR[:1]],
    "scatter_nd": lambda i: [FOUR, i[None], FOUR[:1]],
    "tensor_scatter": lambda i: [FOUR[None, :, None], FOUR[None, :1, None], i],
    "reverse_sequence": lambda i: [FOUR[:3, None], i],
}


@pytest.mark.parametrize("index", [4, -5, 2**30, 2**32, INT64_MAX, INT64_MIN])
@pytest.mark.parametrize("name", INDEXED)
def test_a_stray_index_fails_its_request_alone(name, index):
    names = ["a", "b", "c"][: len(INDEXED[name](ints(0)))]
    graph = pipeline_graph(names, [{"op": name, "inputs": names}])
    good, bad = (dict(zip(names, INDEXED[name](ints(i)), strict=True)) for i in (1, index))
    first, second, third = run_batch(graph, [good, bad, good])
    assert isinstance(second, Invalid) and second.code == "index_out_of_range"
    assert first.batch_size == 3
    assert_same(third.outputs["output"], run_op(name, *good.values()))


@pytest.mark.parametrize("index", [4, -5, 2**30, [0, 1, 4], [[-5]]])
def test_a_stray_index_is_refused_when_it_is_known_or_computed(index):
    with refused("out of range"):
        run_op("gather", FOUR, indices=index)
    steps = [{"op": "flip", "inputs": ["i"]}, {"op": "gather", "inputs": ["x", "_"]}]
    with refused("out of range"):
        run_pipeline({"x": FOUR, "i": np.array(index)}, steps, compiled=True)


@pytest.mark.parametrize(
    ("name", "tensors", "attrs", "cause"),
    [
        ("reshape", [GRID], {"shape": [5, -1]}, "don't fill"),
        ("reshape", [GRID], {"shape": [-1, -1, 12]}, "don't fill"),
        ("reshape", [GRID], {"shape": [-3, -4]}, "don't fill"),
        ("reshape", [GRID[:0]], {"shape": [2**30, 2**30, 16]}, "don't fill"),
        ("reshape", [GRID[:0]], {"shape": [0, -1]}, "don't fill"),
        ("reshape", [GRID[:0]], {"shape": [0, 10**30]}, "the most is"),
        ("flatten", [GRID], {"axis": 3}, "out of range"),
        ("squeeze", [GRID], {"axes": [0]}, "size 1"),
        ("unsqueeze", [GRID], {"axes": [0, -4]}, "twice"),
        ("transpose", [GRID], {"perm": [0, 0]}, "twice"),
        ("transpose", [GRID], {"perm": [0]}, "each of the 2"),
        ("swap_axes", [FOUR], {}, "out of range"),
        ("flip", [GRID], {"axes": [2**63]}, "out of range"),
        ("expand", [GRID], {"shape": [2, 4]}, "broadcast"),
        ("expand", [GRID], {"shape": [-1, 4]}, "greater than or equal to 0"),
        ("zeros", [], {"shape": [-1, 4]}, "greater than or equal to 0"),
        ("slice", [FOUR], {"starts": 0, "ends": 4, "steps": 0}, "step can't be 0"),
        ("slice", [GRID], {"starts": [0, 0], "ends": 4}, "equally long"),
        ("concat", [GRID, FOUR], {"axis": 1}, "can't run on shapes"),
        ("concat", [GRID, GRID.T], {}, "can't run on shapes"),
        ("concat", [FOUR, ints(1)], {}, "one dtype"),
        ("concat", [], {}, "at least one"),
        ("stack", [GRID, FOUR], {}, "one shape"),
        ("split", [FOUR], {"split": [1, 2]}, "add up to 4"),
        ("tile", [FOUR], {"repeats": [2**30]}, "the most is"),
        ("tile", [GRID], {"repeats": [2]}, "each of the 2"),
        ("pad", [FOUR], {"pads": [1]}, "needs 2 counts"),
        ("pad", [FOUR], {"pads": [-3, -2]}, "removes more"),
        ("pad", [FOUR], {"pads": [2**31, 2**31]}, "the most is"),
        ("pad", [FOUR[:0]], {"pads": [1, 0], "mode": "edge"}, "empty"),
        ("pad", [FOUR, None, FOUR], {"pads": [1, 0]}, "one number"),
        ("depth_to_space", [GRID[None, :, None]], {"blocksize": 2}, "multiple of 4"),
        ("space_to_depth", [GRID[None, None]], {"blocksize": 0}, "greater than 0"),
        ("trilu", [FOUR], {}, "two axes"),
        ("arange", [], {"limit": 3, "delta": 0}, "not 0"),
        ("arange", [], {"limit": 1e30}, "the most is"),
        ("arange", [], {"limit": 300, "dtype": "uint8"}, "can't hold"),
        ("arange", [], {"limit": 1.5, "delta": 0.5, "dtype": "int32"}, "whole"),
        ("one_hot", [ints(0)], {"depth": 0}, "1 or more"),
        ("gather", [FOUR[:0], ints(0)], {}, "empty"),
        ("gather", [FOUR, FOUR], {}, "Cast it first"),
        ("gather_elements", [GRID, np.zeros((1, 5), int)], {}, "don't fit"),
        ("gather_nd", [GRID, ints(0, 0, 0)], {}, "1 to 2 coordinates"),
        ("scatter_elements", [FOUR, ints(0), FOUR], {}, r"shape \[1\]"),
        ("scatter_nd", [GRID, ints(0)[None], FOUR[:1]], {}, r"shape \[1, 4\]"),
        ("tensor_scatter", [GRID[:, :2], GRID], {"axis": 1}, r"shape \[3, 2\]"),
        ("topk", [FOUR], {"k": 5}, "has 4 entries"),
        ("compress", [FOUR, np.ones(5, bool)], {}, "true past"),
        ("non_max_suppression", [GRID, GRID], {}, "must be"),
        ("sequence_at", [FOUR], {"position": 0}, "takes a sequence"),
        ("split_to_sequence", [FOUR], {"split": 0}, "1 or more"),
        ("split_to_sequence", [FOUR], {"split": [5, -1]}, "0 or more"),
    ],
)
def test_bad_arguments_are_refused(name, tensors, attrs, cause):
    with pytest.raises(Invalid, match=cause):
        run_op(name, *tensors, **attrs)


@pytest.mark.parametrize(
    ("name", "tensors", "attrs"),
    [
        ("zeros", [], {"shape": [2**20, 2**20]}),
        ("ones", [], {"shape": [2**30, 2**30, 16]}),
        ("expand", [FOUR], {"shape": [2**30, 2**30, 4]}),
        ("tile", [GRID], {"repeats": [2**20, 2**20]}),
        ("pad", [GRID], {"pads": [2**20] * 4}),
        ("pad", [GRID], {"pads": [2**20] * 4, "mode": "reflect"}),
        ("one_hot", [GRID], {"depth": 2**30}),
        ("arange", [], {"limit": 2**31 - 1, "dtype": "int64"}),
        ("unsqueeze", [FOUR], {"axes": list(range(100_000))}),
        ("reshape", [FOUR], {"shape": [2**62] * 100_000}),
        ("split_to_sequence", [np.zeros(300_000, bool)], {}),
    ],
)
def test_oversize_results_are_refused(name, tensors, attrs):
    with pytest.raises(LimitExceeded):
        run_op(name, *tensors, **attrs, device="cpu")


def test_ops_with_fixed_shapes_share_a_batch():
    rows = ints(2, 0, 1)
    assert check_node("Gather", GRID, rows, fed=[1]) == 3
    assert check_node("ScatterND", GRID, rows[:, None], -GRID, fed=[1, 2]) == 3
    assert check_node("Pad", GRID, ints(1, 0, 0, 2), np.float32(5), fed=[0, 2]) == 3
    assert check_node("TopK", np.tile(GRID, 5), ints(2), outputs=2) == 3
    assert check_node("SplitToSequence", GRID) == 3
