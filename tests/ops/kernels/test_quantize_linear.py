import ml_dtypes
import numpy as np
import pytest

from opmill_ops.errors import Invalid, Unsupported
from tests.ops.kernels.single_node import (
    check_node,
    integers,
    normal,
    onnx_reference,
    pick,
    run_node,
    scales,
    seeded,
    sizes,
)
from tests.support import run_op, run_pipeline

INTEGER_CODES = ["int8", "uint8", "int16", "uint16", "int4", "uint4", "int2", "uint2"]
FLOAT_CODES = ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "float6_e3m2fn"]


@seeded(16)
def test_quantize_and_dequantize_at_each_opset(rng):
    opset, shape = pick(rng, 10, 13, 19, 21, 23), sizes(rng, 3, 5)
    axis, dtype = int(rng.integers(-3, 3)), pick(rng, *INTEGER_CODES[: 4 if opset > 19 else 2])
    blocks = [-(-size // 2) if i == axis % 3 else size for i, size in enumerate(shape)]
    forms = [((), {}), ([shape[axis]], {"axis": axis}), (blocks, {"axis": axis, "block_size": 2})]
    size, attrs = pick(rng, *forms[: 1 + (opset >= 13) + (opset >= 21)])
    if attrs.get("block_size") and np.prod(size) == 1:
        size, attrs = forms[0]
    parameters = [scales(rng, *size), integers(rng, dtype, *size)]
    check_node("QuantizeLinear", [normal(rng, *shape), *parameters], version=opset, **attrs)
    codes = integers(rng, dtype, *shape)
    check_node("DequantizeLinear", [codes, *parameters], version=opset, tolerance=0, **attrs)


@pytest.mark.parametrize("name", INTEGER_CODES[4:] + FLOAT_CODES)
def test_narrow_codes(name):
    rng, dtype = np.random.default_rng(0), getattr(ml_dtypes, name)
    parameters = [10 * scales(rng, 3), np.full(3, name in INTEGER_CODES).astype(dtype)]
    x, options = normal(rng, 20, 3), {"oracle": onnx_reference, "version": 28, "tolerance": 0}
    check_node("QuantizeLinear", [x, *parameters], **options)
    (codes,) = run_node("QuantizeLinear", [x, *parameters], version=28)
    check_node("DequantizeLinear", [codes, *parameters], **options)


def test_quantizing_rounds_ties_to_even_and_saturates():
    x = np.array([0.5, 1.5, 2.5, -0.5, 1e30, np.inf, -np.inf, np.nan], np.float32)
    codes = run_op("quantize_linear", x, 1, np.int8([1]))
    assert codes.tolist() == [1, 3, 3, 1, 127, 127, -128, -128]


def test_a_pipeline_may_write_the_scale_as_a_number():
    x = np.array([1, -2], np.float32)
    assert run_op("quantize_linear", x, 0.5, output_dtype="int8").tolist() == [2, -4]
    assert run_op("dequantize_linear", np.int8([2, -4]), 0.5).tolist() == [1, -2]


@pytest.mark.parametrize(
    ("scale", "attrs"),
    [(3, {}), (2, {"axis": 2}), (2, {"block_size": 2}), (1, {"output_dtype": "float32"})],
)
def test_parameters_that_do_not_fit_are_refused(scale, attrs):
    with pytest.raises(Invalid):
        run_op("quantize_linear", np.ones((3, 2), "f"), np.ones(scale, "f"), **attrs)


@seeded(8)
def test_dynamic_quantization_gives_each_request_its_own_range(rng):
    x = pick(rng, 0, 1, 100) * (normal(rng, *sizes(rng, 3, 9)) + pick(rng, -5, 0, 5))
    check_node("DynamicQuantizeLinear", [x], outputs=("y", "scale", "zero"), tolerance=2e-7)


@seeded(16)
def test_pack_and_unpack(rng):
    radix, group_size = pick(rng, (3, 5), (7, 22), (256, 7), (2 ** int(rng.integers(1, 9)), 1))
    attrs = {"radix": radix, "group_size": group_size}
    attrs = {"bits": radix.bit_length() - 1} if group_size == 1 else attrs
    axis = pick(rng, 0, -1)
    codes = rng.integers(0, radix, rng.integers(0, 30, 2)).astype(np.uint8)
    options = {"version": 29, "axis": axis, **attrs}
    packing = {"output_type": pick(rng, 2, 12), **options}
    check_node("Pack", [codes], oracle=onnx_reference, **packing)
    (words,) = run_node("Pack", [codes], **packing)
    (again,) = run_node("Unpack", [words, codes.shape[axis]], **options)
    np.testing.assert_array_equal(again, codes, strict=True)


def test_packing_refuses_what_does_not_fit():
    with pytest.raises(Invalid, match="under 4"):
        run_op("pack", np.uint8([4]), bits=2)
    with pytest.raises(Invalid, match="take 2 words"):
        run_op("unpack", np.uint8([4]), bits=2, count=5)


GGUF_BLOCKS = {
    (32, 17): ["mxfp4"],
    (32, 18): ["q4_0", "iq4_nl"],
    (32, 20): ["q4_1"],
    (32, 22): ["q5_0"],
    (32, 24): ["q5_1"],
    (32, 34): ["q8_0"],
    (32, 36): ["q8_1"],
    (64, 18): ["q2_0"],
    (64, 36): ["nvfp4"],
    (128, 18): ["q1_0"],
    (256, 54): ["tq1_0"],
    (256, 66): ["tq2_0"],
    (256, 84): ["q2_k"],
    (256, 110): ["q3_k"],
    (256, 136): ["iq4_xs"],
    (256, 144): ["q4_k"],
    (256, 176): ["q5_k"],
    (256, 210): ["q6_k"],
    (256, 292): ["q8_k"],
}


@pytest.mark.parametrize(
    ("name", "elements", "size"),
    [(name, *block) for block, names in GGUF_BLOCKS.items() for name in names],
)
def test_gguf_formats(name, elements, size):
    # Without this bit, no scale is infinite or NaN.
    data = integers(np.random.default_rng(0), np.uint8, 6 * size) & 0b1101_1111
    attrs = {"format": f"gguf:{name}", "shape": [2, 3 * elements]}
    check_node(
        "DequantizePacked", [data], oracle=onnx_reference, version=29, tolerance=2e-7, **attrs
    )


def test_a_gguf_format_with_a_codebook_is_refused_at_upload():
    with pytest.raises(Unsupported, match="can't decode 'gguf:iq1_s'"):
        run_node("DequantizePacked", [np.uint8([0])], version=29, format="gguf:iq1_s", shape=[256])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (4, 64), (8, 128)])
@pytest.mark.parametrize("shape", [(256,), (1, 256), (2, 9, 256), (0, 256)])
def test_quantized_matmul_multiplies_by_the_packed_matrix(dtype, bits, group_size, shape):
    rng, attrs = np.random.default_rng(0), {"bits": bits, "group_size": group_size}
    inputs = {"x": normal(rng, *shape).astype(dtype), "w": normal(rng, 24, 256).astype(dtype)}
    packed = ["weights", "scales", "biases"]
    steps = [
        {"op": "pack_weights", "inputs": ["w"], "outputs": packed, "attrs": attrs},
        {"op": "unpack_weights", "inputs": packed, "outputs": ["matrix"], "attrs": attrs},
        {"op": "quantized_matmul", "inputs": ["x", *packed], "outputs": ["y"], "attrs": attrs},
    ]
    got = run_pipeline(inputs, steps, [*packed, "matrix", "y"])
    assert (got["weights"].shape, got["y"].dtype) == ((24, 8 * bits), dtype)
    codes = (got["weights"][..., None] >> np.arange(0, 32, bits)) % 2**bits
    scale, bias = (got[name].astype(np.float64).repeat(group_size, 1) for name in packed[1:])
    matrix = codes.reshape(24, 256) * scale + bias
    rounding = 8 * float(ml_dtypes.finfo(dtype).eps)
    assert (np.abs(matrix - inputs["w"].astype(np.float64)) <= np.abs(scale) + rounding).all()
    np.testing.assert_allclose(got["matrix"].astype(np.float64), matrix, atol=rounding)
    expected = inputs["x"].astype(np.float64) @ matrix.T
    np.testing.assert_allclose(got["y"].astype(np.float64), expected, atol=max(64 * rounding, 2e-4))


@pytest.mark.parametrize("attrs", [{"bits": 8}, {"group_size": 32}, {"group_size": 0}])
def test_quantized_matmul_refuses_other_settings_than_the_weights_have(attrs):
    x, weights = np.ones((1, 128), np.float32), np.ones((4, 16), np.uint32)
    with pytest.raises(Invalid, match="group_size"):
        run_op("quantized_matmul", x, weights, np.ones((4, 2), "f"), np.ones((4, 2), "f"), **attrs)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_not_packed(value):
    with pytest.raises(Invalid, match="finite"):
        run_op("pack_weights", np.full((1, 64), value, np.float32))
