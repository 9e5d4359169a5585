"""Values that are easily changed on the way, bad tensors and bad programs, at every endpoint."""

import base64
import json
import math

import numpy as np
import pytest

from tests.service.wire import RELU, documented, ok


def pipeline(tensor, encoding):
    return {"inputs": {"x": tensor}, "steps": ["identity"], "encoding": encoding}


def post(client, path, body):
    return documented(client.post(path, content=json.dumps(body)))


def through_run(client, tensor, encoding):
    return post(client, "/v1/run", pipeline(tensor, encoding))


def through_batch(client, tensor, encoding):
    (result,) = post(client, "/v1/batch", {"requests": [pipeline(tensor, encoding)]})["results"]
    return result.get("error", result)


def through_stream(client, tensor, encoding):
    reply = post(client, "/v1/stream", pipeline(tensor, encoding))
    return reply[0] if isinstance(reply, list) else reply


def through_model(client, tensor, encoding):
    dtype = tensor.get("dtype", "float32") if isinstance(tensor, dict) else "float32"
    path = f"/v1/models/echo-{dtype}"
    if client.get(path).is_error:
        ok(client.put(path, json={"inputs": {"x": {"dtype": dtype}}, "steps": ["identity"]}))
    return post(client, f"{path}/run", {"inputs": {"x": tensor}, "encoding": encoding})


def through_constant(client, tensor, encoding):
    saved = {"constants": {"x": tensor}, "steps": [{"op": "identity", "inputs": ["x"]}]}
    response = client.put("/v1/models/constant", content=json.dumps(saved))
    if response.is_error:
        return documented(response)
    return post(client, "/v1/models/constant/run", {"encoding": encoding})


every_endpoint = pytest.mark.parametrize(
    "send", [through_run, through_batch, through_stream, through_model, through_constant]
)


@every_endpoint
@pytest.mark.parametrize(
    "array",
    [
        np.int64([9007199254740993, -(2**63)]),
        np.int64([9007199254740993] * 500),
        np.uint64([2**64 - 1]),
        np.float64([1e300, 5e-324, -0.0]),
        np.float32([math.inf, -math.inf, -0.0]),
        np.array(1.5, np.float32),
        np.zeros((2, 0, 3), np.float32),
        np.bool_([[True], [False]]),
    ],
    ids=lambda array: f"{array.dtype}{list(array.shape)}",
)
def test_values_come_back_unchanged(client, send, array):
    header = {"dtype": array.dtype.name, "shape": list(array.shape)}
    packed = header | {"base64": base64.b64encode(array.tobytes()).decode()}
    listed = header | {"data": array.tolist()}
    assert send(client, listed, "base64")["outputs"] == {"output": packed}
    data = send(client, packed, "json")["outputs"]["output"]["data"]
    assert np.array(data, array.dtype).tobytes() == array.tobytes()


@every_endpoint
@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ({"shape": [1, 5], "data": [314159] * 7}, "takes 5 values, but the data has 7"),
        ({"shape": [-1, 4], "data": [314159] * 4}, "greater than or equal to 0"),
        ({"shape": [2**30, 2**30, 16], "data": [314159]}, "too large"),
        ([[314159, 2], [3]], "ragged"),
        ([[314159] * 1000, [3] * 999], "ragged"),
        ({"shape": [1], "base64": "AAAA!AA=="}, "base64"),
        ({"shape": [1500], "base64": "A" * 7999 + "!"}, "base64"),
        ({"dtype": "uint8", "data": [300]}, "uint8 can't hold 300"),
        ({"dtype": "int64", "data": [314159, 1.5]}, "int64 can't hold 1.5"),
        ([314159, 1e39], "float32 can't hold 1e+39"),
        ([314159, None], "can't hold null"),
        ([314159] * 1000 + ["2"], "can't hold the string '2'"),
        ({"dtype": "bool", "shape": [1], "base64": "Ag=="}, "from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_refused_with_its_cause_and_not_echoed(client, send, tensor, cause):
    problem = send(client, tensor, "json")
    assert (problem["status"], problem["input"]) == (422, "x")
    assert cause in problem["detail"]
    assert "314159" not in problem["detail"]
    assert through_run(client, [1], "json")["outputs"]["output"]["data"] == [1]


def as_run(client, run):
    return post(client, "/v1/run", run)


def in_batch(client, run):
    result, neighbour = post(client, "/v1/batch", {"requests": [run, RELU]})["results"]
    assert neighbour["outputs"]["output"]["data"] == [1, 0]
    return result["error"]


def as_stream(client, run):
    reply = post(client, "/v1/stream", run)
    return reply[-1]["error"] if isinstance(reply, list) else reply


def as_saved_pipeline(client, run):
    declared = {name: {"dtype": tensor["dtype"]} for name, tensor in run["inputs"].items()}
    response = client.put("/v1/models/faulty", json={"inputs": declared, "steps": run["steps"]})
    if response.is_error:
        return documented(response)
    return post(client, "/v1/models/faulty/run", {"inputs": run["inputs"]})


def ints(data):
    return {"dtype": "int32", "data": data}


def floats(data):
    return {"dtype": "float32", "data": data}


def step(op, *inputs, **attrs):
    return {"op": op, "inputs": inputs, "attrs": attrs}


FOUR = floats([1, 2, 3, 4])


@pytest.mark.parametrize("send", [as_run, in_batch, as_stream, as_saved_pipeline])
@pytest.mark.parametrize(
    ("inputs", "steps", "status", "cause"),
    [
        *(
            ({"x": FOUR, "i": ints([index])}, [step("gather", "x", "i")], 422, "range")
            for index in (4, -5, 2**30)
        ),
        (
            {"x": FOUR, "i": ints([2])},
            [step("add", "i", "i"), step("gather", "x", "_")],
            422,
            "range",
        ),
        ({"a": ints([1]), "b": ints([0])}, [step("div", "a", "b")], 422, "zero"),
        ({"a": ints([1]), "b": ints([0])}, [step("mod", "a", "b")], 422, "zero"),
        ({"x": FOUR}, [step("slice", "x", starts=[0], ends=[2], steps=[0])], 422, "step"),
        ({"x": floats([[[1]]])}, [step("conv", "x", "x", group=0)], 422, "group"),
        ({}, [step("zeros", shape=[2**20, 2**20])], 413, "max_run_bytes"),
        (
            {},
            [
                step("ones", shape=[10**6, 1]) | {"outputs": ["column"]},
                step("ones", shape=[1, 10**6]),
                step("add", "column", "_"),
            ],
            413,
            "max_run_bytes",
        ),
        ({"x": floats([[1]])}, [step("softmax", "x", axis=3)], 422, "axis"),
        ({"x": FOUR, "i": ints([1])}, [step("add", "x", "i")], 422, "int32"),
        ({"x": FOUR}, ["sofmax"], 422, "'softmax'"),
        ({"x": FOUR}, [step("softmax", "x", axs=0)], 422, "'axis'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_program_is_refused_with_its_cause(client, send, inputs, steps, status, cause):
    problem = send(client, {"inputs": inputs, "steps": steps, "encoding": "base64"})
    assert problem["status"] == status
    assert cause in problem["detail"].lower()
    assert as_run(client, RELU)["outputs"]["output"]["data"] == [1, 0]
