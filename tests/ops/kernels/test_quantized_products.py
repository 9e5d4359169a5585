"""Integer products, and the ops that ONNX Runtime's quantizers write."""

import ml_dtypes
import numpy as np
import pytest

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from tests.ops.kernels.single_node import (
    check_node,
    integers,
    node_model,
    normal,
    pick,
    run_node,
    scales,
    seeded,
    sizes,
)
from tests.support import model_graph, run_op

# A float on the edge between two codes may round to either.
ONE_CODE = 1


def quantized(rng, dtype, shape, lines=()):
    """Codes, scales and zero points."""
    return [integers(rng, dtype, *shape), scales(rng, *lines), integers(rng, dtype, *lines)]


def weights(rng, shape, lines):
    """Without VNNI, ONNX Runtime saturates on x86 unless weights keep to seven bits."""
    codes, scale, zero = quantized(rng, pick(rng, np.uint8, np.int8), shape, pick(rng, (), lines))
    return [codes // 2, scale, zero // 2]


def output(rng, scale, dtype=np.uint8):
    return [np.float32(scale), integers(rng, dtype)]


@seeded(10)
def test_matmuls(rng):
    (batch, rows, columns), depth = sizes(rng, 3), pick(rng, 1, 7, 1500)
    a, a_scale, a_zero = quantized(rng, np.uint8, (batch, rows, depth)[pick(rng, 0, 1) :])
    b, b_scale, b_zero = weights(rng, (depth, columns), [columns])
    bias = pick(rng, None, normal(rng, columns))
    check_node("MatMulInteger", [a, b, a_zero, pick(rng, None, b_zero)], fed=(0, pick(rng, 2, 9)))
    operands = [a, a_scale, a_zero, b, b_scale, b_zero]
    check_node("QLinearMatMul", operands + output(rng, depth / 20), version=21, tolerance=ONE_CODE)
    check_node("com.microsoft.MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, bias])
    x = normal(rng, *a.shape)
    check_node("com.microsoft.DynamicQuantizeMatMul", [x, b, b_scale, b_zero, bias])


@pytest.mark.parametrize(
    ("a", "b"), [(np.uint8(255), np.uint8(255)), (np.uint8(255), np.int8(-127))]
)
def test_long_integer_sums_are_exact(a, b):
    y = run_op("matmul_integer", np.full((1, 4099), a), np.full((4099, 1), b))
    assert y.item() == 4099 * int(a) * int(b)


def test_zero_points_go_by_the_rows_of_a_and_the_columns_of_b():
    ones, zeros = np.ones((2, 2), np.int8), np.int8([0, 3])
    assert run_op("matmul_integer", ones, ones, zeros, -zeros).tolist() == [[2, 8], [-4, -16]]
    with pytest.raises(Invalid, match="each row"):
        run_op("matmul_integer", ones, ones, zeros[None])


@seeded(8)
def test_qlinear_gemm(rng):
    rows, depth, columns = sizes(rng, 3, 9)
    a, b = quantized(rng, np.uint8, (rows, depth)), weights(rng, (depth, columns), [columns])
    flips = {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1)}
    a[0], b[0] = a[0].T if flips["transA"] else a[0], b[0].T if flips["transB"] else b[0]
    c, y = integers(rng, np.int32, columns) // 16, pick(rng, [], output(rng, 0.3))
    tolerance = ONE_CODE if y else 1e-6
    check_node("com.microsoft.QGemm", [*a, *b, c, *y], alpha=0.7, tolerance=tolerance, **flips)


@seeded(10)
def test_convolutions(rng):
    rank, (batch, group, ins, outs) = pick(rng, 1, 2), sizes(rng, 4, 3)
    x, x_scale, x_zero = quantized(rng, np.uint8, (batch, group * ins, *[8] * rank))
    w, w_scale, w_zero = weights(rng, (group * outs, ins, *sizes(rng, rank, 3)), [group * outs])
    w_zero = np.full_like(w_zero, w_zero.flat[0])
    attrs = {name: sizes(rng, rank, 2) for name in ("strides", "dilations")}
    attrs |= {"group": group, "pads": sizes(rng, 2 * rank, 2)}
    check_node("ConvInteger", [x, w, x_zero, w_zero.flat[0]], **attrs)
    bias = pick(rng, None, integers(rng, np.int32, group * outs) // 16)
    tensors = [x, x_scale, x_zero, w, w_scale, w_zero, *output(rng, 0.4), bias]
    check_node("QLinearConv", tensors, tolerance=ONE_CODE, **attrs)


@seeded(6)
def test_qlinear_ops(rng):
    dtype, shape = pick(rng, np.uint8, np.int8), [*sizes(rng, 1), 3, 4, 5]
    a, b, row = (quantized(rng, dtype, each) for each in (shape, shape, [5]))
    y, layout = output(rng, 0.05, dtype), {"channels_last": pick(rng, 0, 1)}
    unit = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
    for name, tensors, attrs in [
        ("Add", a + row + y, {}),
        ("Mul", a + row + y, {}),
        ("Where", [a[0] > 9, *a, *b, *y], {}),
        ("Concat", y + a + b, {"axis": pick(rng, 0, -1), "fed": [2]}),
        ("Sigmoid", a + unit, {}),
        ("Softmax", a + unit, {"axis": -1, "opset": 13}),
        ("LeakyRelu", a + y, {"alpha": 0.2}),
        ("GlobalAveragePool", a + y, layout),
        ("AveragePool", a + y, {"kernel_shape": [2, 3], "pads": [1, 0, 1, 1], **layout}),
    ]:
        check_node(f"com.microsoft.QLinear{name}", tensors, tolerance=ONE_CODE, **attrs)


@seeded(6)
def test_quantized_attention(rng):
    batch, heads, length, size = sizes(rng, 4)
    width = heads * size
    x, x_scale, x_zero = quantized(rng, np.uint8, (batch, length, width))
    w, w_scale, w_zero = weights(rng, (width, 3 * width), [3 * width])
    mask = pick(rng, None, rng.integers(1, length + 1, batch).astype(np.int32))
    tensors = [x, w, normal(rng, 3 * width), x_scale, w_scale, mask, x_zero, w_zero]
    check_node("com.microsoft.QAttention", tensors, num_heads=heads, tolerance=1e-4)


def nbits_node(rng):
    bits, block_size = pick(rng, 2, 4, 4, 8), pick(rng, 16, 32, 64, 128, 256)
    outs, blocks = sizes(rng, 2, 5)
    ins = blocks * block_size - pick(rng, 0, 0, 5)
    packed_zeros = integers(rng, np.uint8, outs, -(-blocks * bits // 8))
    float_zeros = rng.uniform(0, 15, (outs, blocks)).astype(np.float32)
    order = rng.permutation(np.arange(ins, dtype=np.int32) // block_size)
    tensors = [
        normal(rng, *pick(rng, (1,), (1, 1), (2, 9)), ins),
        integers(rng, np.uint8, outs, blocks, block_size * bits // 8),
        scales(rng, *pick(rng, (outs, blocks), [outs * blocks])),
        pick(rng, None, packed_zeros, float_zeros if bits == 4 else None),
        pick(rng, None, None, order) if bits == 4 and ins % block_size == 0 else None,
        pick(rng, None, normal(rng, outs)),
    ]
    if tensors[4] is not None and tensors[3] is packed_zeros:
        # ONNX Runtime misreads packed zero points beside block indices.
        tensors[3] = float_zeros
    return tensors, {"K": ins, "N": outs, "bits": bits, "block_size": block_size}


@seeded(30)
def test_matmul_nbits(rng):
    tensors, attrs = nbits_node(rng)
    check_node("com.microsoft.MatMulNBits", tensors, tolerance=1e-4, **attrs)


@pytest.mark.parametrize("seed", [0, 27])
def test_matmul_nbits_of_many_rows_as_cuda_takes_them(seed, monkeypatch):
    for name in ("on_gpu", "on_cuda"):
        monkeypatch.setattr(f"opmill_ops.kernels.quantized_matmul.{name}", lambda: True)
    monkeypatch.delattr(mx, "quantized_matmul")
    tensors, attrs = nbits_node(np.random.default_rng(seed))
    check_node("com.microsoft.MatMulNBits", tensors, tolerance=1e-4, **attrs)


def test_matmul_nbits_is_repacked_when_the_model_loads():
    tensors, attrs = nbits_node(np.random.default_rng(0))
    model, _ = node_model("com.microsoft.MatMulNBits", tensors[:3], **attrs)
    assert [node.op.name for node in model_graph(model).nodes] == ["repacked_matmul"]


@seeded(20)
def test_gather_block_quantized(rng):
    dtype = pick(rng, np.uint8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4)
    shape, bits, axis = [20, 16 * sizes(rng, 1, 5)[0]], 4, pick(rng, 0, 1)
    blocks = [20, shape[1] // 16]
    data, zeros = integers(rng, dtype, *shape), integers(rng, dtype, *blocks)
    if dtype is np.uint8:
        bits, axis = pick(rng, 2, 4, 8), 0
        data, zeros = data[:, : shape[1] * bits // 8], zeros[:, : -(-blocks[1] * bits // 8)]
    indices = rng.integers(-16, 16, sizes(rng, pick(rng, 0, 1, 2)))
    tensors = [data, indices, scales(rng, *blocks), pick(rng, None, zeros)]
    attrs = {"bits": bits, "block_size": 16, "gather_axis": axis}
    check_node("com.microsoft.GatherBlockQuantized", tensors, fed=[1], **attrs)


def test_gathering_blocks_out_of_range_gives_zeros():
    tensors = [np.full((2, 8), 255, np.uint8), np.array([1, 2, -3, 2**40]), np.ones((2, 1), "f")]
    (y,) = run_node("com.microsoft.GatherBlockQuantized", tensors, fed=[1], block_size=16)
    assert y[:, 0].tolist() == [7, 0, 0, 0]


@seeded(10)
def test_dynamic_quantize_lstm(rng):
    steps, batch, features, hidden = sizes(rng, 4, 5)
    direction = pick(rng, "forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    lines = pick(rng, [count], [count, 4 * hidden])
    w, r = (integers(rng, np.int8, count, size, 4 * hidden) // 2 for size in (features, hidden))
    tensors = [normal(rng, steps, batch, features), w, r, normal(rng, count, 8 * hidden), None]
    tensors += [normal(rng, count, batch, hidden), normal(rng, count, batch, hidden), None]
    tensors += [each for _ in "wr" for each in (scales(rng, *lines), np.zeros(lines, np.int8))]
    attrs = {"direction": direction, "hidden_size": hidden, "outputs": ("y", "h", "c")}
    check_node("com.microsoft.DynamicQuantizeLSTM", tensors, fed=(0, 5, 6), **attrs)


@pytest.mark.parametrize("heavy", [0, 500, 4099])
def test_sums_with_stored_weights_are_exact_however_few_of_them_are_large(heavy):
    weights = np.ones((4099, 2), np.int8)
    weights[:heavy, 1] = -127
    x = np.full((1, 4099), 255, np.uint8)
    expected = x.astype(np.int64) @ weights
    np.testing.assert_array_equal(run_node("MatMulInteger", [x, weights])[0], expected)
    (y,) = run_node("ConvInteger", [x[..., None], weights.T[..., None]])
    np.testing.assert_array_equal(y[..., 0], expected)
