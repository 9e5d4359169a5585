"""Matrix products and determinants."""

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.kernels import integer_products
from tests.support import make_model, pipeline_graph, run_batch, run_model, run_op, run_pipeline

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def whole(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def test_float32_means_float32():
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    assert np.abs(run_op("matmul", a, b) - a.astype(float) @ b).max() < 2e-4


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("in_float32", [False, True])
def test_integer_products_wrap_exactly(dtype, in_float32, monkeypatch):
    if in_float32:
        monkeypatch.setattr(integer_products, "on_gpu", lambda: True)
    rng = np.random.default_rng(0)
    for left, right in [
        ((3, 5), (5, 2)),
        ((2, 3, 1001), (1001, 2)),
        ((700,), (2, 700, 3)),
        ((2, 1, 2, 600), (3, 600, 1)),
        ((2, 900), (900,)),
        ((2, 0), (0, 3)),
    ]:
        a, b = whole(rng, dtype, *left), whole(rng, dtype, *right)
        np.testing.assert_array_equal(run_op("matmul", a, b), a @ b, strict=True)


def test_integer_products_in_a_batch():
    rng = np.random.default_rng(0)
    b = whole(rng, np.int64, 4, 3)
    graph = pipeline_graph(["a"], [{"op": "matmul", "inputs": ["a", "b"]}], constants={"b": b})
    requests = [{"a": whole(rng, np.int64, 2, 4)} for _ in range(3)]
    for request, result in zip(requests, run_batch(graph, requests), strict=True):
        np.testing.assert_array_equal(result.outputs["output"], request["a"] @ b)


def test_gemm_of_integers_is_exact():
    a, b, c = np.int64([[2**40 + 1, 3]]), np.int64([[5], [7]]), np.int64([2**55 + 1])
    assert run_op("gemm", a, b, c, alpha=2, beta=-1).item() == (2 * a @ b - c).item()


def test_gemm_of_halves_scales_before_it_rounds():
    a = np.full((1, 100), 100, np.float16)
    assert run_op("gemm", a, a, transB=True, alpha=1e-3).item() == 1000


def test_gemm_at_opset_6():
    inputs = {"a": np.float32([[1, 2]]), "b": np.float32([[3], [4]]), "c": np.float32([5])}
    node = helper.make_node("Gemm", [*inputs], ["y"], broadcast=1)
    assert run_model(make_model([node], inputs, ["y"], opset=6), inputs)[0].item() == 16


def test_copies_of_broadcast_operands_count_against_the_budget():
    a = np.ones((1, 1, 1, 1), np.float32)
    steps = [
        {"op": "expand", "inputs": ["a"], "attrs": {"shape": shape}, "outputs": [name]}
        for name, shape in {"rows": [5000, 1, 1, 10**4], "columns": [5000, 10**4, 1]}.items()
    ]
    with pytest.raises(LimitExceeded):
        run_pipeline(
            {"a": a}, [*steps, {"op": "matmul", "inputs": ["rows", "columns"]}], device="cpu"
        )


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("iii->i", [(3, 3, 3)]),
        (",", [(), ()]),
        ("Bb, b A", [(2, 3), (3, 4)]),
        ("ij,ij->i", [(2, 1), (2, 5)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("a...b,...b->...a", [(2, 3, 1, 4), (5, 4)]),
        ("ab,cd,bc->ad", [(2, 3), (4, 5), (3, 4)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes, dtype):
    rng = np.random.default_rng(0)
    operands = [np.asarray(rng.normal(0, 100, shape), dtype) for shape in shapes]
    actual = run_op("einsum", *operands, equation=equation)
    np.testing.assert_allclose(actual, np.einsum(equation, *operands), 1e-12, strict=True)


@pytest.mark.parametrize(
    "equation", ["ij", "ij,k", "ij,ij->x", "ij,jk->ii", "i.,jk", "ij,jk", "ii,ab"]
)
def test_einsum_refuses(equation):
    with pytest.raises(Invalid):
        run_op("einsum", np.ones((2, 3)), np.ones((2, 3)), equation=equation)


def test_det():
    x = np.random.default_rng(0).standard_normal((3, 9, 9))
    np.testing.assert_allclose(run_op("det", x), np.linalg.det(x), 1e-12)
    assert run_op("det", np.ones((5, 5), np.float32)) == 0
    assert run_op("det", np.ones((0, 0), np.float32)) == 1
    assert run_op("det", np.diag(np.float32([1e30, 1e30, 1e-30, 1e-30]))) == pytest.approx(1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_grouped_matmul(dtype):
    rng = np.random.default_rng(0)
    x, weights, bias = (rng.integers(-4, 4, s).astype(dtype) for s in [(5, 3), (4, 3, 2), (4, 2)])
    picks = rng.integers(0, 4, (5, 2))
    expected = np.einsum("mk,mskn->msn", x, weights[picks]) + bias[picks]
    np.testing.assert_array_equal(run_op("grouped_matmul", x, weights, picks, bias), expected)
    for bad in (-1, 4):
        with pytest.raises(Invalid, match="out of range"):
            run_op("grouped_matmul", x, weights, np.full((5, 2), bad))
