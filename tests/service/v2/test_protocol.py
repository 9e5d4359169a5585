"""What tritonclient doesn't send: raw tensors, malformed requests, keys and limits."""

import base64
import json

import numpy as np
import pytest

from tests.service.wire import assert_fits, model_file, spec

LENGTH = "Inference-Header-Content-Length"
NEGATE = model_file("(float[n, m, 2] x) => (float[n, m, 2] y) { y = Neg(x) }")
INFER = "/v2/models/v2-negate/infer"
X = {"name": "x", "datatype": "FP32", "shape": [1, 1, 2]}
IN_JSON = X | {"data": [1, 2]}
IN_BINARY = X | {"parameters": {"binary_data_size": 8}}


@pytest.fixture(scope="module", autouse=True)
def _stored(server):
    assert server.client.put("/v1/models/v2-negate", content=NEGATE).is_success


def send(client, request, binary=b"", path=INFER):
    text = json.dumps(request).encode()
    return client.post(path, content=text + binary, headers={LENGTH: str(len(text))})


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    return response.json()["error"]


def test_a_raw_tensor_takes_its_shape_from_the_model(client):
    x = np.arange(6, dtype=np.float32)
    response = client.post(INFER, content=x.tobytes(), headers={LENGTH: "0"})
    length = int(response.headers[LENGTH])
    assert json.loads(response.content[:length])["outputs"][0]["shape"] == [1, 3, 2]
    assert response.content[length:] == (-x).tobytes()
    assert "20 were sent" in error_of(
        client.post(INFER, content=b"0" * 20, headers={LENGTH: "0"}), 422
    )


def test_nested_data_and_fields_of_other_servers_are_taken(client):
    request = {"inputs": [X | {"data": [[[1, 2]]], "parameters": {"content_type": "np"}}]}
    response = client.post(INFER, json=request | {"parameters": None, "model_name": "v2-negate"})
    assert response.json()["outputs"] == [X | {"name": "y", "data": [-1, -2]}]
    assert "execute;dur=" in response.headers["server-timing"]


@pytest.mark.parametrize(
    ("request_", "binary", "status", "message"),
    [
        ({}, b"", 422, "'inputs' is required"),
        ({"inputs": [X]}, b"", 422, "either"),
        ({"inputs": [IN_BINARY | IN_JSON]}, bytes(8), 422, "either"),
        ({"inputs": [IN_BINARY]}, bytes(7), 400, "7 bytes follow"),
        ({"inputs": [IN_JSON]}, bytes(8), 400, "8 bytes follow"),
        ({"inputs": [IN_BINARY | {"shape": [2**40, 1, 2]}]}, bytes(8), 422, "too large"),
        ({"inputs": [IN_BINARY | {"shape": [-1, 1, 2]}]}, bytes(8), 422, "shape"),
        ({"inputs": [IN_BINARY | {"shape": [1] * 99}]}, bytes(8), 413, "max_rank"),
        ({"inputs": [IN_JSON | {"data": [1] * 7}]}, b"", 422, "the data has 7"),
        ({"inputs": [IN_JSON | {"data": [[1, 2], [3]]}]}, b"", 422, "ragged"),
        ({"inputs": [IN_JSON, IN_JSON]}, b"", 422, "more than once"),
        ({"inputs": [IN_JSON | {"datatype": "FP33"}]}, b"", 422, "not a dtype"),
        ({"inputs": [IN_JSON | {"data": [1, None]}]}, b"", 422, "null"),
        ({"inputs": [X | {"parameters": {"shared_memory_region": "r"}}]}, b"", 422, "Shared"),
        ({"inputs": [IN_JSON], "outputs": [{"name": "z"}]}, b"", 422, "no output 'z'"),
        ({"inputs": [IN_JSON], "outputs": [{"name": "y"}] * 2}, b"", 422, "more than once"),
        ({"inputs": [IN_JSON], "parameters": {"timeout": 1}}, b"", 504, "timeout"),
    ],
)
def test_a_wrong_request_is_told_why(client, request_, binary, status, message):
    assert message in error_of(send(client, request_, binary), status)


@pytest.mark.parametrize("length", ["-1", "x", "99999", "9" * 5000, ""])
def test_a_wrong_header_length(client, length):
    response = client.post(INFER, json={"inputs": [IN_JSON]}, headers={LENGTH: length})
    assert LENGTH in error_of(response, 400)


def test_wrong_paths(client):
    assert "no version 9" in error_of(client.get("/v2/models/v2-negate/versions/9/config"), 404)
    assert "version" in error_of(client.get("/v2/models/v2-negate/versions/x/ready"), 422)
    assert "can't name a model" in error_of(client.get("/v2/models/a%00b"), 422)
    assert "POST" in error_of(client.get(INFER), 405)
    error_of(client.get("/v2/systemsharedmemory/status"), 404)


def test_an_output_that_the_protocol_has_no_type_for(client):
    pipeline = {"inputs": {"x": {}}, "steps": ["quantize"]}
    assert client.put("/v1/models/v2-quantize", json=pipeline).is_success
    response = send(client, {"inputs": [IN_JSON]}, path="/v2/models/v2-quantize/infer")
    assert "use /v1" in error_of(response, 422)


@pytest.mark.parametrize(
    ("parameters", "status", "message"),
    [
        ({"config": "{"}, 400, "`config`"),
        ({"config": {}}, 422, "in a string"),
        ({"config": '{"max_batch_size": -1}'}, 422, "`config`"),
        ({"file:1/model.onnx": "not base64"}, 400, "base64"),
        ({"file:1/model.onnx": 5}, 400, "base64"),
        ({"file:1/model.plan": ""}, 422, "file:1/model.onnx"),
        ({"file:1/model.onnx": "", "file:2/model.onnx": ""}, 422, "one version"),
        ({"file:1/model.onnx": "", "file:1/../../x": ""}, 422, "relative path"),
        ({"file:1/model.onnx": base64.b64encode(b"text").decode()}, 400, "ONNX"),
    ],
)
def test_a_wrong_load_stores_nothing(server, parameters, status, message):
    path = "/v2/repository/models/v2-wrong/load"
    assert message in error_of(server.client.post(path, json={"parameters": parameters}), status)
    assert not (server.models_dir / "v2-wrong").exists()


def test_keys_and_limits_hold_on_every_front_end(start_server):
    limits = {"max_body_bytes": 4000, "max_reply_bytes": 1000}
    client = start_server(api_key="owner", run_key="guest", workers=2, **limits).client
    client.put("/v1/models/v2-negate", content=NEGATE)
    guest, stranger = {"Authorization": "Bearer guest"}, {"Authorization": ""}
    assert client.get("/v2/health/ready", headers=stranger).is_success
    error_of(client.post(INFER, json={"inputs": [IN_JSON]}, headers=stranger), 401)
    assert client.post(INFER, json={"inputs": [IN_JSON]}, headers=guest).is_success
    assert client.post("/v2/repository/index", headers=guest).is_success
    for action in ("load", "unload"):
        error_of(client.post(f"/v2/repository/models/v2-negate/{action}", headers=guest), 403)
    for rows, limit in ((1000, "max_body_bytes"), (200, "max_reply_bytes")):
        large = X | {"shape": [1, rows, 2], "parameters": {"binary_data_size": rows * 8}}
        assert limit in error_of(send(client, {"inputs": [large]}, bytes(rows * 8)), 413)
    client.post("/v2/repository/models/v2-negate/unload")
    for _ in range(12):
        response = client.get("/v2/models/v2-negate/ready", headers={"Connection": "close"})
        assert "unloaded" in error_of(response, 404)


def test_every_call_answers_its_examples_as_documented(client):
    stored = client.put("/v1/models/v2-example", content=client.get("/docs/example.onnx").content)
    assert stored.is_success
    calls = [(path, *call) for path, each in spec()["paths"].items() for call in each.items()]
    calls = [call for call in calls if call[0].startswith("/v2")]
    assert len(calls) == 17
    for path, method, operation in calls:
        content = operation.get("requestBody", {}).get("content", {}).get("application/json")
        for example in content["examples"].values() if content else [{"value": None}]:
            if content:
                assert_fits(example["value"], content["schema"])
            url = path.format(name="v2-example", version=1)
            response = client.request(method, url, json=example["value"])
            assert response.status_code == 200, (path, response.text)
            reply = operation["responses"]["200"]["content"]["application/json"]
            assert_fits(response.json(), reply["schema"])
