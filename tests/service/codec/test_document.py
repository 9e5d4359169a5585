"""Long tensors take another way through the reader than short ones, and must end up the same."""

import json
import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opmill.codec import array_text, decode_data, document, read_json, syntax
from opmill.codec.array_text import ArrayText
from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import LimitExceeded, OpmillError, Unreadable

READERS = [False, True] if array_text.HAS_SIMD else [False]

ELEMENTS = [
    st.integers(0, 1),
    st.integers(-(2**63) - 1, 2**64),
    st.floats(),
    st.integers(-9, 9) | st.floats(-9, 9, width=16),
    st.booleans(),
    st.sampled_from([0, 1, 2.0, -0.0, 2**53 + 1, 1e39, math.inf, "NaN", "a,]", None, [], [1]]),
]


@st.composite
def array_texts(draw):
    """Arrays of any rank and spacing, half of them then damaged."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    rows = draw(st.sampled_from(ELEMENTS))
    for length in shape:
        rows = st.lists(rows, min_size=length, max_size=length)
    text = json.dumps(draw(rows), indent=draw(st.sampled_from([None, 1])))
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        at = draw(st.integers(1, len(text) - 1))
        patch_ = draw(st.sampled_from(["", ",", "[", "]", "[]", "1", ",1", "],[", "e999"]))
        text = text[:at] + patch_ + text[min(at + draw(st.integers(0, 2)), len(text) - 1) :]
    return text.encode()


def outcome(read):
    try:
        array = read()
    except OpmillError:
        return "refused"
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("simd", READERS)
@settings(max_examples=300)
@given(
    text=array_texts(),
    dtype=st.sampled_from(["float32", "float64", "bfloat16", "int64", "uint64", "int8", "bool"]),
    piece_bytes=st.sampled_from([0, 3, 10, 1000]),
)
def test_reading_in_pieces_agrees_with_the_general_reader(simd, text, dtype, piece_bytes):
    general = outcome(lambda: decode_data(syntax.parse(text), DTYPES[dtype]))
    with patch.multiple(array_text, HAS_SIMD=simd, PIECE_BYTES=piece_bytes):
        pieces = outcome(lambda: decode_data(ArrayText(text, 0, len(text)), DTYPES[dtype]))
    # `read_json` leaves an array that starts with an empty row to the general reader.
    assert pieces == general or (pieces == "refused" and general[2] == b"")


WORDS = st.sampled_from(["data", "base64", "inputs", "steps", "x:0", "x[0]"]) | st.text(
    '[]{}:,"\\ 1a', max_size=14
)
DOCUMENTS = st.recursive(
    WORDS | st.integers(0, 99) | st.lists(st.integers(0, 99), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


def plain(value):
    if isinstance(value, ArrayText):
        return value.parse()
    if isinstance(value, memoryview):
        return bytes(value).decode()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


@settings(max_examples=300)
@given(st.dictionaries(WORDS, DOCUMENTS, max_size=3), st.integers(2, 12))
def test_lifting_long_values_changes_no_document(value, long_bytes):
    with patch.object(document, "LONG_BYTES", long_bytes):
        assert plain(read_json(json.dumps(value).encode())) == value


@pytest.mark.parametrize("indent", [None, 2])
def test_only_tensors_are_left_as_text(indent):
    long = list(range(3000))
    sent = {
        "inputs": {
            "a:0": [long],
            "b": {"data": long, "shape": [3000]},
            "c": {"base64": "A" * 9000},
        },
        "steps": [{"attrs": {"data": long}}],
    }
    read = read_json(json.dumps(sent, indent=indent).encode())
    assert decode_data(read["inputs"]["a:0"], DTYPES["int32"]).tolist() == [long]
    assert isinstance(read["inputs"]["a:0"], ArrayText)
    assert isinstance(read["inputs"]["b"]["data"], ArrayText)
    assert isinstance(read["inputs"]["c"]["base64"], memoryview)
    assert read["steps"] == sent["steps"]


def test_a_tensor_of_many_pieces():
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    image[0, 1, 5, 5] = np.nan
    read = read_json(json.dumps({"data": image.tolist()}).encode())
    np.testing.assert_array_equal(decode_data(read["data"], image.dtype), image, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_reads_text_as_editors_save_it(encoding):
    assert read_json('{\r\n"é": 1}\r\n'.encode(encoding)) == {"é": 1}


@pytest.mark.parametrize("text", [b'{"caf\xe9": 1}', b'["\\ud800"]', b"\xff\xfe{\0\0\xd8"])
def test_refuses_text_that_is_not_unicode(text):
    with pytest.raises(Unreadable):
        read_json(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"run.json", "at 'run.json'"),
        (b'// mine\n{"a": 1}', "at '// mine"),
        (b'{"a": [NaN, 1,]}', "trailing comma"),
        (b'{"a": [1, 2}', "column 12"),
    ],
)
def test_a_syntax_error_is_pointed_at(text, cause):
    with pytest.raises(Unreadable, match=cause):
        read_json(text)


@pytest.mark.parametrize("depth", [9, 300, 100_000])
@pytest.mark.parametrize("core", [b"1", b"NaN"])
def test_depth_is_limited(depth, core):
    assert read_json(b"[" * 8 + core + b"]" * 8, max_depth=8)
    with pytest.raises(LimitExceeded, match="max_json_depth"):
        read_json(b"[" * depth + core + b"]" * depth, max_depth=8)


def test_values_outside_long_tensors_are_limited():
    assert read_json(json.dumps({"data": [0] * 5000}).encode(), max_values=100)
    for crowd in ({"data": [[]] * 5000}, {"steps": [0] * 5000}):
        with pytest.raises(LimitExceeded, match="max_json_values"):
            read_json(json.dumps(crowd).encode(), max_values=100)
