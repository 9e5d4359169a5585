"""Storing, describing, running, checking and deleting models over HTTP."""

import gzip

import numpy as np
import onnx
import pytest

from tests.service.wire import SAVED_RELU, model, model_file, ok, refused

UNKNOWN_OPS = "(float[2] x) => (float[2] y) { [a] t = NoSuchOp(x) [b] y = NorThis(t) }"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"0" * 64)


def times(factor):
    return f"(int64[n] x) => (int64[n] y) <int64[1] w = {{{factor}}}> {{ y = Mul(x, w) }}"


def with_external_weights(location):
    external = model(times(0))
    weights = external.graph.initializer[0]
    weights.ClearField("int64_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    return external.SerializeToString()


def answer(client, name, **query):
    response = client.post(f"/v1/models/{name}/run", params=query, json={"inputs": {"x": [1, 2]}})
    return ok(response)["outputs"]["y"]["data"]


def names(client):
    return [entry["name"] for entry in ok(client.get("/v1/models"))["models"]]


def test_the_life_of_a_model(client):
    created = client.put("/v1/models/life", content=model_file(times(2)))
    assert (created.status_code, ok(created)["version"]) == (201, 1)
    assert ok(client.put("/v1/models/life", content=model_file(times(3))))["versions"] == [1, 2]
    first = ok(client.get(created.url.join(created.headers["location"])))
    assert (first["version"], first["inputs"][0]["shape"]) == (1, ["n"])
    assert (answer(client, "life"), answer(client, "life", version=1)) == ([3, 6], [2, 4])
    assert "life" in names(client)

    assert client.delete("/v1/models/life?version=2").status_code == 204
    assert answer(client, "life") == [2, 4]
    assert client.delete("/v1/models/life").status_code == 204
    refused(client.get("/v1/models/life"), 404)
    refused(client.post("/v1/models/life/run", json={}), 404)


@pytest.mark.parametrize("query", ["verison=1", "version=", "version=one", "version=-1"])
def test_a_mistyped_version_deletes_nothing(client, query):
    ok(client.put("/v1/models/kept", content=model_file(times(2))))
    refused(client.delete(f"/v1/models/kept?{query}"), 422)
    assert answer(client, "kept") == [2, 4]


def test_a_mistyped_option_is_refused(client):
    response = client.put("/v1/models/option?precison=float16", content=model_file(times(2)))
    assert "'precision'" in refused(response, 422)["detail"]


def test_a_compressed_upload(client):
    packed = gzip.compress(model_file(times(4)))
    ok(client.put("/v1/models/packed", content=packed, headers={"Content-Encoding": "gzip"}))
    assert answer(client, "packed") == [4, 8]


@pytest.mark.parametrize(
    ("location", "part", "filename"),
    [
        ("m.onnx.data", "data", "m.onnx.data"),
        ("m.onnx.data", "m.onnx.data", "upload"),
        ("weights/w", "weights/w", "w"),
        ("weights", "weights", None),
        ("poids é.bin", "data", "poids é.bin"),
    ],
)
def test_external_data_is_named_by_its_part_or_its_filename(client, location, part, filename):
    files = [(part, (filename, np.int64(5).tobytes())), ("model", with_external_weights(location))]
    ok(client.put("/v1/models/external", files=files))
    assert answer(client, "external") == [5, 10]


@pytest.mark.parametrize("method_and_path", [("PUT", "/v1/models/leak"), ("POST", "/v1/check")])
def test_external_data_outside_the_upload_is_neither_read_nor_written(server, method_and_path):
    canary = server.models_dir / "canary.bin"
    canary.write_bytes(b"canary!!")
    for location in (str(canary), *("../" * depth + canary.name for depth in (1, 2, 3))):
        parts = {"model": with_external_weights(location)}
        for files in (parts, parts | {location: bytes(8)}):
            response = server.client.request(*method_and_path, files=files)
            assert response.status_code in (400, 422), response.text
    assert canary.read_bytes() == b"canary!!"
    canary.unlink()


@pytest.mark.parametrize("method_and_path", [("PUT", "/v1/models/bad"), ("POST", "/v1/check")])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (model_file(times(2))[:-9], "ONNX"),
        (b"hello\n", "ONNX"),
        (LFS_POINTER, "LFS"),
    ],
    ids=["empty", "truncated", "text", "lfs"],
)
def test_a_file_that_is_no_model(client, method_and_path, content, cause):
    assert cause in refused(client.request(*method_and_path, content=content), 400)["detail"]
    assert "bad" not in names(client)


def test_malformed_multipart_stores_nothing(client):
    onnx_file, path = model_file(times(2)), "/v1/models/parts"
    refused(client.put(path, files={"file": onnx_file}), 422, "missing_model")
    refused(client.put(path, files=[("model", onnx_file)] * 2), 422, "duplicate_model")
    whole = client.build_request("PUT", path, files={"model": onnx_file, "data": bytes(99)})
    labelled = whole.headers["content-type"]
    for content_type, content in [
        (labelled, whole.read()[:-60]),
        (labelled, onnx_file),
        ("multipart/form-data", whole.read()),
        ("multipart/form-data; boundary=" + "x" * 5000, whole.read()),
    ]:
        response = client.put(path, content=content, headers={"Content-Type": content_type})
        refused(response, 400, "invalid_multipart")
    assert "parts" not in names(client)


@pytest.mark.parametrize(
    "name", ["%2E%2E", "a%2Fb", "a/b", "a%00", "a%0D%0Ab", "a%0A", "x" * 300, ""]
)
def test_unsafe_names_are_refused(client, name):
    refused(client.put(f"/v1/models/{name}", content=model_file(times(2))), 422)
    refused(client.put(f"/v1/models/{name}", json=SAVED_RELU), 422)
    assert client.delete(f"/v1/models/{name}").status_code in (404, 422)


def test_unsupported_nodes_are_all_listed(client):
    before = names(client)
    upload = refused(client.put("/v1/models/odd", content=model_file(UNKNOWN_OPS)), 422)
    check = ok(client.post("/v1/check", content=model_file(UNKNOWN_OPS)))
    assert check == {"supported": False, "problems": upload["problems"]}
    assert [problem["op"] for problem in check["problems"]] == ["NoSuchOp", "NorThis"]
    as_curl_sends_it = client.put("/v1/check", content=model_file(times(2)))
    assert as_curl_sends_it.json() == {"supported": True, "problems": []}
    assert names(client) == before


def test_sequences_go_in_and_out(client):
    graph = "(seq(int32[n]) s) => (seq(int32[n]) t) { t = Identity(s) }"
    ok(client.put("/v1/models/sequence", content=model_file(graph)))
    reply = ok(client.post("/v1/models/sequence/run", json={"inputs": {"s": [[1, 2], [3]]}}))
    assert reply["outputs"]["t"] == [
        {"dtype": "int32", "shape": [2], "data": [1, 2]},
        {"dtype": "int32", "shape": [1], "data": [3]},
    ]


def test_a_saved_pipeline_calls_a_model_and_keeps_it_from_deletion(client):
    ok(client.put("/v1/models/inner", content=model_file(times(2))))
    outer = {
        "inputs": {"x": {"dtype": "int64", "shape": ["n"]}},
        "constants": {"one": {"dtype": "int64", "data": 1}},
        "steps": [
            {"op": "model", "attrs": {"name": "inner"}},
            {"op": "add", "inputs": ["_", "one"], "outputs": ["y"]},
        ],
    }
    assert ok(client.put("/v1/models/outer", json=outer))["needs"] == ["inner"]
    assert answer(client, "outer") == [3, 5]
    assert "outer" in refused(client.delete("/v1/models/inner"), 409)["detail"]
