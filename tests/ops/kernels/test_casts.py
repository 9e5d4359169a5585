import ml_dtypes
import numpy as np
import pytest

from opmill_ops.dtypes import DTYPES, NARROW, NARROW_FLOATS, NARROW_INTEGERS, ORDINARY
from opmill_ops.errors import Invalid
from tests.support import pipeline_graph, run_batch, run_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WITH_MANTISSA = [name for name in NARROW_FLOATS if name != "float8_e8m0fnu"]
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(source):
    x = np.ones((1, 2), DTYPES[source])
    for to in DTYPES.values():
        assert_same(run_op("cast", x, to=to.name), np.ones((1, 2), to))
        assert_same(run_op("cast_like", x, np.ones(3, to)), np.ones((1, 2), to))


@pytest.mark.parametrize("to", ORDINARY)
def test_floats_truncate_and_integers_wrap(to):
    for x in np.float32([0, 0.5, 1.9, 100.7]), np.array([-1, 200, 2**31 + 3]):
        assert_same(run_op("cast", x, to=to), x.astype(DTYPES[to]))


@pytest.mark.parametrize("to", WITH_MANTISSA)
def test_narrow_floats_round_as_ml_dtypes_does(to):
    x = EVERY_HALF if "float8" in to else EVERY_HALF[~np.isnan(EVERY_HALF)]
    top = float(ml_dtypes.finfo(DTYPES[to]).max)
    assert_same(run_op("cast", x, to=to, saturate=False), x.astype(DTYPES[to]))
    assert_same(run_op("cast", x, to=to), np.clip(x, -top, top).astype(DTYPES[to]))


@pytest.mark.parametrize("to", ["float16", "bfloat16", "float8_e4m3fn"])
def test_float64_is_rounded_once(to):
    eps = float(ml_dtypes.finfo(DTYPES[to]).eps)
    x = np.float64([1 + eps / 2, 1 + eps / 2 + 1e-12, -0.0, np.nan])
    assert_same(run_op("cast", x, to=to), np.array([1, 1 + eps, -0.0, np.nan], DTYPES[to]))


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({}, [1, 2, 2, 2**127]),
        ({"round_mode": "down"}, [1, 1, 1, 2**127]),
        ({"round_mode": "nearest", "saturate": False}, [1, 1, 2, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(attrs, expected):
    actual = run_op("cast", np.float32([1, 1.25, 1.5, np.inf]), to="float8_e8m0fnu", **attrs)
    np.testing.assert_array_equal(actual.astype(np.float32), np.float32(expected))


@pytest.mark.parametrize("to", NARROW_INTEGERS)
def test_narrow_integers_wrap(to):
    x = np.arange(-20, 20)
    assert_same(run_op("cast", x, to=to), x.astype(DTYPES[to]))


@pytest.mark.parametrize(
    ("source", "to", "count"),
    [("uint8", name, 256) for name in NARROW if "float8" in name]
    + [("uint4", "float4_e2m1fn", 16), ("uint4", "int4", 16), ("uint2", "int2", 4)]
    + [("uint8", "bool", 2), ("int32", "float32", 3), ("uint16", "bfloat16", 3)],
)
def test_bit_cast_there_and_back(source, to, count):
    codes = np.arange(count).astype(DTYPES[source])
    values = run_op("bit_cast", codes, to=to)
    assert_same(values, codes.view(DTYPES[to]))
    numbers = ~np.isnan(values.astype(np.float32))
    assert_same(run_op("bit_cast", values[numbers], to=source), codes[numbers])


def test_bit_cast_needs_one_width():
    with pytest.raises(Invalid, match="32 bits"):
        run_op("bit_cast", np.float32([1]), to="int64")


@pytest.mark.parametrize("to", NARROW)
def test_a_batch_equals_single_runs(to):
    graph = pipeline_graph(["x"], [{"op": "cast", "attrs": {"to": to}}])
    requests = [{"x": np.float32([[0.3, 1], [size, 5]])} for size in (1, 1.7, 3)]
    for request, result in zip(requests, run_batch(graph, requests, "cpu"), strict=True):
        assert_same(result.outputs["output"], run_op("cast", request["x"], to=to))
