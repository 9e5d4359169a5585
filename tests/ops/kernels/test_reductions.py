"""Reductions, running totals and softmax."""

import numpy as np
import pytest
from scipy import special

from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.errors import Invalid
from tests.support import run_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "max": np.max,
    "min": np.min,
    "sum_square": lambda x, axes: np.sum(x * x, axes),
    "l1_norm": lambda x, axes: np.sum(abs(x), axes),
    "l2_norm": lambda x, axes: np.sqrt(np.sum(x * x, axes)),
    "log_sum": lambda x, axes: np.log(np.sum(x, axes)),
    "logsumexp": special.logsumexp,
}
ALONG_AN_AXIS = {
    "softmax": special.softmax,
    "log_softmax": special.log_softmax,
    "cumsum": np.cumsum,
    "cumprod": np.cumprod,
    "logcumsumexp": np.logaddexp.accumulate,
}
TOLERANCE = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 5e-6, "float64": 1e-13}


def assert_close(actual, expected, dtype):
    assert actual.dtype == DTYPES[dtype]
    np.testing.assert_allclose(actual.astype(np.float64), expected, TOLERANCE[dtype])


@pytest.fixture(params=FLOATS)
def x(request):
    return np.random.default_rng(0).uniform(0.9, 1.1, (3, 131, 2)).astype(DTYPES[request.param])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(name, x):
    for axes in (None, [1], [-1, 0], [0, 1]):
        expected = REDUCTIONS[name](x.astype(np.float64), axes and tuple(axes))
        assert_close(run_op(name, x, axes=axes), expected, x.dtype.name)


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_along_an_axis(name, x):
    for axis in (0, 1, -1):
        expected = ALONG_AN_AXIS[name](x.astype(np.float64), axis)
        assert_close(run_op(name, x, axis=axis), expected, x.dtype.name)


@pytest.mark.parametrize(
    ("shape", "axes"), [((10**7,), None), ((2_000_003, 2), [0]), ((2, 1500, 1500), [1, 2])]
)
def test_long_sums_lose_no_terms(shape, axes):
    x = np.full(shape, 0.1, np.float32)
    actual = run_op("sum", x, axes=axes)
    np.testing.assert_allclose(actual, 0.1 * x.size / actual.size, 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "large", "small"),
    [("float32", 2e38, 1e-37), ("bfloat16", 2e38, 1e-37), ("float64", 1e308, 1e-307)],
)
def test_a_result_in_range_survives_sums_and_squares_that_are_not(dtype, large, small, compiled):
    sizes = np.array([large, large**0.6, 1, small**0.6, small, 0, np.inf], DTYPES[dtype])
    wide = sizes.astype(np.float64)
    for name, count, expected in [
        ("mean", 2, wide),
        ("mean", 50_000, wide),
        ("l2_norm", 2, wide * 2**0.5),
        ("log_sum", 300, np.log(wide) + np.log(300)),
    ]:
        x = np.repeat(sizes[:, None], count, 1)
        assert_close(run_op(name, x, axes=1, compiled=compiled), expected, dtype)
    assert_close(run_op("mean_n", sizes, sizes, sizes, compiled=compiled), wide, dtype)
    mixed = np.concatenate([sizes[:1], sizes[:1], -sizes[:1]])
    assert_close(run_op("mean", mixed, compiled=compiled), wide[0] / 3, dtype)


def test_halves_accumulate_in_float32():
    assert run_op("mean", np.full(1024, 100, np.float16)) == 100
    assert run_op("cumsum", np.ones(5000, np.float16), axis=0)[-1] == 5000
    weights = run_op("softmax", np.zeros(5000, DTYPES["bfloat16"]))
    assert weights.astype(np.float64).sum() == pytest.approx(1, 2**-8)


def test_long_running_sums_and_softmaxes_lose_no_terms():
    x = np.full(10**6, 0.1, np.float32)
    assert run_op("cumsum", x, axis=0)[-1] == pytest.approx(1e5, 1e-5)
    x[0] = 1
    assert run_op("softmax", x).sum(dtype=np.float64) == pytest.approx(1, 1e-5)


def test_extreme_logits():
    x = np.float32([[1000, 1000], [0, 0], [-3e38, -3e38], [0, -np.inf], [0, -17]])
    wide = x.astype(np.float64)
    assert_close(run_op("softmax", x), special.softmax(wide, 1), "float32")
    assert_close(run_op("log_softmax", x), special.log_softmax(wide, 1), "float32")
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, np.inf], [np.nan, np.inf]])
    expected = [1000.6931, -np.inf, np.inf, np.nan]
    assert_close(run_op("logsumexp", x, axes=1), expected, "float32")
    assert_close(run_op("logcumsumexp", x, axis=1)[:, 1], expected, "float32")


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("sum", "float32", 0),
        ("prod", "int32", 1),
        ("mean", "float32", np.nan),
        ("mean", "int32", 0),
        ("max", "float16", -np.inf),
        ("max", "int64", -(2**63)),
        ("min", "uint64", 2**64 - 1),
        ("min", "bool", True),
        ("l2_norm", "float32", 0),
        ("logsumexp", "float32", -np.inf),
    ],
)
def test_the_empty_set(name, dtype, expected):
    x = np.zeros((2, 0), dtype)
    np.testing.assert_array_equal(run_op(name, x, axes=1), np.full(2, expected, dtype), strict=True)
    assert run_op(name, x, axes=0, keepdims=True).shape == (1, 0)


def test_no_axes_may_mean_no_reduction():
    x = np.float32([[-2, 3]])
    assert run_op("sum_square", x, noop_with_empty_axes=True).tolist() == [[4, 9]]
    assert run_op("sum_square", x, axes=[]).tolist() == 13


def test_integers():
    assert run_op("sum", np.array([2**53, 1])).tolist() == 2**53 + 1
    assert run_op("mean", np.int8([-100, -100, -99])).tolist() == -99
    assert run_op("l2_norm", np.int32([300_000, 400_000])).tolist() == 500_000


def test_ties_and_empty_tensors():
    x = np.float32([[1, 3, 3, 1]])
    assert run_op("argmax", x, axis=1).tolist() == [1]
    assert run_op("argmin", x, axis=1, select_last_index=True).tolist() == [3]
    assert run_op("hardmax", x).tolist() == [[0, 1, 0, 0]]
    assert run_op("argmax", x[:0], axis=1).shape == (0,)
    for name in ("hardmax", *ALONG_AN_AXIS):
        assert run_op(name, x[:0], axis=0).shape == (0, 4)


@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [
        ("softmax", {"axis": 3}, "out of range"),
        ("cumsum", {"axis": -(2**70)}, "out of range"),
        ("sum", {"axes": [2]}, "out of range"),
        ("max", {"axes": [0, -2]}, "twice"),
        ("argmax", {"axis": 1}, "empty"),
    ],
)
def test_bad_axes_are_refused(name, attrs, message):
    with pytest.raises(Invalid, match=message):
        run_op(name, np.zeros((2, 0), np.float32), **attrs)
