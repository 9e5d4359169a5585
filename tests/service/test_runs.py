"""Pipelines over HTTP: /v1/run, /v1/batch and /v1/stream."""

import base64
import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opmill.schemas import examples
from opmill_ops.dtypes import DTYPES
from tests.service.wire import RELU, SAVED_RELU, ok, refused

LAYER = examples.RUN["A layer and a softmax"]


def run(client, inputs, *steps, **options):
    return ok(client.post("/v1/run", json={"inputs": inputs, "steps": steps, **options}))


def as_base64(array):
    text = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": text}


def test_a_pipeline_gives_outputs_and_timing(client):
    response = client.post("/v1/run", json=LAYER)
    reply = ok(response)
    assert reply["outputs"]["hidden"] == {"dtype": "float32", "shape": [1, 2], "data": [[1, -0.2]]}
    assert reply["outputs"]["output"]["data"][0] == pytest.approx([0.9168273, 0.0831727], rel=1e-6)
    header = dict(part.split(";dur=") for part in response.headers["server-timing"].split(", "))
    assert {f"{phase}_ms": float(ms) for phase, ms in header.items()} == reply["timing"]
    assert reply["timing"]["total_ms"] >= reply["timing"]["execute_ms"] > 0


def test_the_reply_is_encoded_like_the_request_unless_it_says(client):
    x = np.float32([[1, 2], [3, 4]])
    assert run(client, {"x": as_base64(x)}, "transpose")["outputs"]["output"] == as_base64(x.T)
    as_json = run(client, {"x": as_base64(x)}, "transpose", encoding="json")
    assert as_json["outputs"]["output"]["data"] == [[1, 3], [2, 4]]
    asked = run(client, {"x": x.tolist()}, "transpose", encoding="base64")
    assert asked["outputs"]["output"] == as_base64(x.T)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_crosses_the_wire(client, name):
    ones = np.ones((2, 1), DTYPES[name])
    sent = {"x": {"dtype": name, "data": [[1], [1]]}}
    assert run(client, sent, "identity", encoding="base64")["outputs"]["output"] == as_base64(ones)
    reply = run(client, {"x": as_base64(ones)}, "identity", encoding="json")
    assert reply["outputs"]["output"] == sent["x"] | {"shape": [2, 1]}


def test_non_finite_results_are_strings(client):
    assert run(client, {"x": [-1, 0]}, "log")["outputs"]["output"]["data"] == ["NaN", "-Infinity"]


@pytest.mark.parametrize("shape", [(150_528,), (1, 3, 224, 224)])
def test_a_large_tensor(client, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = np.maximum(x, 0)
    reply = client.post("/v1/run", json={"inputs": {"x": x.tolist()}, "steps": ["relu"]}).json()
    np.testing.assert_array_equal(np.float32(reply["outputs"]["output"]["data"]), expected)
    assert run(client, {"x": as_base64(x)}, "relu")["outputs"]["output"] == as_base64(expected)


def test_quantized_tensors_go_in_and_out(client):
    parameters = {"scale": [0.5, 2], "zero_point": [0, 1]}
    q = {"dtype": "int8", "data": [[1, 2]], "quantization": parameters | {"axis": 1}}
    steps = [{"op": "transpose", "outputs": ["t"]}, "dequantize"]
    outputs = run(client, {"q": q}, *steps, outputs=["t", "output"])["outputs"]
    assert outputs["t"]["quantization"] == parameters | {"axis": 0}
    assert outputs["output"]["data"] == [[0.5], [2]]


def test_gradients(client):
    square = {"op": "mul", "inputs": ["x", "x"]}
    reply = run(client, {"x": [1, -3]}, square, gradients={"of": "output", "wrt": ["x"]})
    assert list(reply["outputs"]) == ["output"]
    assert reply["gradients"] == {"x": {"dtype": "float32", "shape": [2], "data": [2, -6]}}


def test_profile(client):
    reply = ok(client.post("/v1/run", json=LAYER | {"profile": True}))
    assert reply["outputs"]["hidden"]["data"] == [[1, -0.2]]
    assert "leaky_relu" in json.dumps(reply["profile"])


def test_clients_at_once_get_their_own_answers(client):
    def total(value):
        return run(client, {"x": [[value]]}, "sum")["outputs"]["output"]["data"]

    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(total, range(40))) == list(range(40))


@pytest.mark.parametrize(
    ("change", "where", "hint"),
    [
        ({"steps": ["relu", "rellu"]}, {"step": 1}, "'relu'"),
        ({"steps": [{"op": "leaky_relu", "attrs": {"alhpa": 1}}]}, {"step": 0}, "'alpha'"),
        ({"steps": [{"op": "relu", "input": ["x"]}]}, {"step": 0}, "'inputs'"),
        ({"inputs": {"x": {"dytpe": "int8", "data": 1}}}, {"input": "x"}, "'dtype'"),
        ({"timeout": 5}, {"field": "timeout"}, "'timeout_ms'"),
        ({"timeout_ms": -1}, {"field": "timeout_ms"}, "greater than 0"),
        ({"encoding": "hex"}, {"field": "encoding"}, "'base64'"),
        ({"steps": []}, {"field": "steps"}, "at least 1"),
    ],
)
def test_a_mistake_is_located_and_explained(client, change, where, hint):
    problem = refused(client.post("/v1/run", json=RELU | change), 422)
    assert problem.items() >= where.items()
    assert hint in problem["detail"]


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"{", 400), (b"{'a': 1}", 400), (b"\x08\xff\0", 400), (b"[]", 422), (b"1", 422)],
)
@pytest.mark.parametrize("path", ["/v1/run", "/v1/batch", "/v1/stream"])
def test_a_body_that_is_no_request(client, path, body, status):
    refused(client.post(path, content=body), status)


def in_chunks(data):
    return (data[at : at + 7] for at in range(0, len(data), 7))


@pytest.mark.parametrize(
    ("save", "headers"),
    [
        (str.encode, {"Content-Type": "application/x-www-form-urlencoded"}),
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (lambda text: text.encode("utf-16"), {}),
        (lambda text: in_chunks(text.encode()), {}),
        (lambda text: in_chunks(gzip.compress(text.encode())), {"Content-Encoding": "gzip"}),
        (lambda text: zlib.compress(text.encode()), {"Content-Encoding": "deflate"}),
        (
            lambda text: gzip.compress(b" ") + gzip.compress(text.encode()),
            {"Content-Encoding": "gzip"},
        ),
    ],
)
def test_bodies_as_people_send_them(client, save, headers):
    reply = ok(client.post("/v1/run", content=save(json.dumps(RELU, indent=2)), headers=headers))
    assert reply["outputs"]["output"]["data"] == [1, 0]
    saved = save(json.dumps(SAVED_RELU, indent=2))
    assert (
        ok(client.put("/v1/models/as-sent", content=saved, headers=headers))["kind"] == "pipeline"
    )


@pytest.mark.parametrize(
    ("coding", "body", "code"),
    [
        ("gzip", gzip.compress(json.dumps(RELU).encode())[:-4], "invalid_compression"),
        ("gzip", json.dumps(RELU).encode(), "invalid_compression"),
        ("br", b"x", "unsupported_encoding"),
    ],
    ids=["truncated", "mislabelled", "unknown"],
)
def test_bad_compression(client, coding, body, code):
    refused(client.post("/v1/run", content=body, headers={"Content-Encoding": coding}), 400, code)


def test_a_batch_keeps_order_and_its_runs_fail_alone(client):
    ok(client.put("/v1/models/batched", json=SAVED_RELU))
    requests = [
        RELU,
        {"inputs": {"x": [[1], []]}, "steps": ["relu"]},
        "no run",
        RELU | {"steps": ["rellu"]},
        {"model": "absent"},
        {"model": "batched", "inputs": {"x": [-3, 4]}},
        RELU | {"steps": ["neg"]},
    ]
    results = ok(client.post("/v1/batch", json={"requests": requests}))["results"]
    assert [
        item["error"]["status"] if "error" in item else item["outputs"]["output"]["data"]
        for item in results
    ] == [[1, 0], 422, 422, 422, 404, [0, 4], [-1, 2]]
    assert ok(client.post("/v1/batch", json={"requests": []}))["results"] == []


def test_a_stream_has_a_line_for_each_step(client):
    lines = ok(client.post("/v1/stream", json=RELU | {"steps": ["neg", "relu"]}))
    assert [(line["step"], line["op"]) for line in lines] == [(0, "neg"), (1, "relu")]
    data = [[tensor["data"] for tensor in line["outputs"].values()] for line in lines]
    assert data == [[[-1, 2]], [[0, 2]]]


def test_an_error_midway_is_the_last_line_and_before_that_a_status(client):
    bad_axis = {"op": "softmax", "attrs": {"axis": 3}}
    first, last = ok(client.post("/v1/stream", json=RELU | {"steps": ["neg", bad_axis, "relu"]}))
    assert (first["op"], last["error"]["status"], last["error"]["step"]) == ("neg", 422, 1)
    refused(client.post("/v1/stream", json=RELU | {"steps": ["neg", "rellu"]}), 422)
    refused(client.post("/v1/stream", json=RELU | {"profile": True}), 422)
