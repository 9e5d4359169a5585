import base64
import json
import math
import subprocess
import sys

import numpy as np
import orjson
import pytest

from opmill.codec import Tensor, decode_value, encode, encode_value, encoded_size, read_json
from opmill.validation import validate
from opmill_ops.dtypes import DTYPES, NARROW
from opmill_ops.errors import OpmillError


def decode(tensor, dtype=None, **options):
    text = tensor if isinstance(tensor, bytes) else json.dumps(tensor).encode()
    return decode_value(validate(Tensor, read_json(text)), dtype, **options)


def on_wire(value, encoding):
    return orjson.dumps(encode_value(value, encoding))


def every_kind_of(name):
    """Every value of a small dtype, and random bit patterns of a large one."""
    dtype = DTYPES[name]
    if name == "bool":
        return np.array([True, False])
    if name in NARROW:
        bits = int(name.lstrip("floatuin")[0])
        return np.arange(1 << bits, dtype=np.uint8).view(dtype)
    if dtype.itemsize <= 2:
        return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    return np.frombuffer(np.random.default_rng(0).bytes(4096 * dtype.itemsize), dtype)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        known = expected == expected
        assert np.array_equal(actual == actual, known)
    assert actual[known].tobytes() == expected[known].tobytes()


@pytest.mark.parametrize("encoding", ["json", "base64"])
@pytest.mark.parametrize("name", DTYPES)
def test_values_survive_the_round_trip(name, encoding):
    values = every_kind_of(name).reshape(2, -1)
    for array in (values, values.T, values[1, -1, ...], values[:, :0], values[:0]):
        text = on_wire(array, encoding)
        orjson.loads(text)  # strict JSON
        assert_identical(decode(text), array)


@pytest.mark.parametrize("shape", [(100,), (50, 2), (2, 50), (2, 5, 10), (1, 1, 100)])
def test_encoding_in_pieces_writes_the_same_text(shape, monkeypatch):
    array = np.arange(100.0).reshape(shape)
    array.flat[::7], array.flat[::11] = np.nan, -np.inf
    whole = on_wire(array, "json")
    monkeypatch.setattr(encode, "PIECE_ELEMENTS", 8)
    assert on_wire(array, "json") == whole


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ([[1, 2], [3, 4]], np.float32([[1, 2], [3, 4]])),
        (2, np.float32(2)),
        ([], np.float32([])),
        ({"data": [1, 2, 3, 4], "shape": [2.0, 2]}, np.float32([[1, 2], [3, 4]])),
        ({"data": [[], []], "shape": [2, 0, 3]}, np.zeros((2, 0, 3), np.float32)),
        ({"data": [7], "shape": []}, np.float32(7)),
        ({"dtype": "np.int8", "data": [2.0, -128]}, np.int8([2, -128])),
        ({"dtype": "FP64", "data": [1e300, -0.0, 2**70]}, np.float64([1e300, -0.0, 2**70])),
        ({"dtype": "int64", "data": [2**53 + 1, 2.0]}, np.int64([2**53 + 1, 2])),
        ({"dtype": "uint64", "data": [2**64 - 1, 0]}, np.uint64([2**64 - 1, 0])),
        ({"dtype": "bool", "data": [True, 0, 1.0]}, np.bool_([1, 0, 1])),
        ([math.nan, "NaN", -math.inf, "Infinity"], np.float32([np.nan, np.nan, -np.inf, np.inf])),
        ([3.4028235e38, 1e-50], np.float32([np.finfo(np.float32).max, 0])),
        ({"dtype": "float16", "shape": [2], "base64": "ADwA\r\nQA==\n"}, np.float16([1, 2])),
        ({"dtype": "np.float32", "data": [1]}, np.float32([1])),
        ({"dtype": "FP32", "data": [1]}, np.float32([1])),
    ],
)
def test_reads(tensor, expected):
    assert_identical(decode(tensor), np.asarray(expected))


def test_declared_dtype_is_only_a_default():
    assert decode([1], DTYPES["int64"]).dtype == np.int64
    assert decode({"dtype": "int8", "data": [1]}, DTYPES["int64"]).dtype == np.int8


def test_non_finite_values_are_written_as_strings():
    written = json.loads(on_wire(np.float32([np.nan, np.inf, -np.inf, -0.0, 0.1]), "json"))
    assert str(written["data"]) == "['NaN', 'Infinity', '-Infinity', -0.0, 0.1]"


def test_base64_is_little_endian_and_row_major():
    written = json.loads(on_wire(np.int16([[1, 2], [3, 4]]).T, "base64"))
    assert base64.b64decode(written["base64"]) == b"\1\0\3\0\2\0\4\0"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", -1),
        ("int64", 1.5),
        ("int64", 2**63),
        ("int64", -(2**63) - 1),
        ("int64", 9007199254740993.0),
        ("uint64", 2**64),
        ("int32", math.nan),
        ("int32", "Infinity"),
        ("int32", True),
        ("int4", 8),
        ("uint2", 4),
        ("bool", 2),
        ("float32", 1e39),
        ("float32", None),
        ("float32", "1.5"),
        ("float32", True),
        ("float32", {}),
        ("float16", 65520),
        ("bfloat16", 1e39),
        ("float8_e4m3fn", 500),
        ("float8_e4m3fn", math.inf),
        ("float8_e8m0fnu", -1),
        ("float4_e2m1fn", 7),
        ("float4_e2m1fn", math.nan),
    ],
)
def test_refuses_what_the_dtype_cannot_hold(dtype, value):
    with pytest.raises(OpmillError, match=f"{dtype} can't hold") as refusal:
        decode({"dtype": dtype, "data": [1, value]})
    assert refusal.value.code == "invalid_value"


def quantized(data, dtype="int8", **parameters):
    return {"dtype": dtype, "data": data, "quantization": parameters}


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        ([[1, 2], 3], "ragged_data"),
        ([1, [2, 3]], "ragged_data"),
        ([[[1], [2]], [[3], [4, 5]]], "ragged_data"),
        ({"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}, "shape_mismatch"),
        ({"shape": [2**40, 2**40, 0], "data": []}, "shape_mismatch"),
        ({"shape": [2], "base64": "AAAA"}, "shape_mismatch"),
        ({"shape": [1] * 17, "data": [1]}, "limit_exceeded"),
        (np.ones([1] * 17).tolist(), "limit_exceeded"),
        ({"dtype": "bool", "shape": [3], "base64": "AAEC"}, "invalid_value"),
        ({"dtype": "int4", "shape": [1], "base64": "/w=="}, "invalid_value"),
        ({"shape": [1], "base64": "AAAAAA"}, "invalid_base64"),
        ({"shape": [1], "base64": "AAé\u00a0AA=="}, "invalid_base64"),
        ({"shape": [1], "base64": 2**40}, "invalid_base64"),
        ({"dtype": "uint8", "shape": [3], "base64": [65, 65, 65, 65]}, "invalid_base64"),
        ({"base64": "AAAAAA=="}, "invalid_tensor"),
        ({"shape": [1]}, "invalid_tensor"),
        ({"shape": [1], "data": [0], "base64": "AAAAAA=="}, "invalid_tensor"),
        ({"dtype": "flaot32", "data": 1}, "unknown_dtype"),
        (b"[1e999]", "invalid_json"),
        (b"[NaN, 1e999]", "invalid_json"),
        (quantized([1], "float32", scale=1), "invalid_quantization"),
        (quantized([1], scale=0), "invalid_quantization"),
        (quantized([1], scale="NaN"), "invalid_quantization"),
        (quantized([1], scale=1, zero_point=128), "invalid_quantization"),
        (quantized([1, 2], scale=[1, 2]), "invalid_quantization"),
        (quantized([1, 2], scale=[1], axis=0), "invalid_quantization"),
        (quantized([1, 2], scale=[1, 2], axis=1), "invalid_quantization"),
        ([{"data": 1}, {"dtype": "int8", "data": 1}], "invalid_tensor"),
    ],
)
def test_refusals(tensor, code):
    with pytest.raises(OpmillError) as refusal:
        decode(tensor)
    assert refusal.value.code == code


def test_quantized_tensors_keep_their_parameters():
    per_tensor = decode(quantized([1, 2], scale=0.1))
    assert json.loads(on_wire(per_tensor, "json"))["quantization"] == {
        "scale": 0.1,
        "zero_point": 0,
    }
    per_axis = decode(quantized([[1, 2]], "uint8", scale=[0.5, 2], zero_point=3, axis=-1))
    assert (per_axis.scale.dtype, per_axis.zero_point.dtype) == (np.float32, np.uint8)
    assert json.loads(on_wire(per_axis, "base64")) == {
        "dtype": "uint8",
        "shape": [1, 2],
        "base64": "AQI=",
        "quantization": {"scale": [0.5, 2], "zero_point": [3, 3], "axis": 1},
    }


def test_a_sequence_is_a_list_of_tensors():
    declared = decode([[1, 2], [3]], DTYPES["int32"], sequence=True)
    assert [item.tolist() for item in declared] == [[1, 2], [3]]
    spelt_out = decode(on_wire(declared, "base64"))
    assert [(item.dtype, item.tolist()) for item in spelt_out] == [
        ("int32", [1, 2]),
        ("int32", [3]),
    ]
    assert decode([], sequence=True) == []


def test_the_rows_of_an_empty_tensor_count_towards_its_size():
    assert encoded_size(np.zeros((2**30, 0)), "json") > 2**30
    assert encoded_size(np.zeros((2**30, 0)), "base64") == 0


def test_importing_the_codec_loads_neither_mlx_nor_the_server():
    heavy = "{'mlx', 'fastapi', 'starlette', 'uvicorn', 'onnx'}"
    check = f"import sys, opmill.codec; sys.exit(sorted({heavy} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", check], check=True)
