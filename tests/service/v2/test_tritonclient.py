"""A Triton repository, served as it is to the real tritonclient."""

import asyncio
import json

import ml_dtypes
import numpy as np
import pytest

from opmill_ops.dtypes import DTYPES, ORDINARY
from tests.service.engine.support import external_adder
from tests.service.wire import model_file

triton = pytest.importorskip("tritonclient.http")
triton_aio = pytest.importorskip("tritonclient.http.aio")
utils = pytest.importorskip("tritonclient.utils")

Refused = utils.InferenceServerException


def times(factor):
    return model_file(
        f"(float[n, 3] x) => (float[n, 3] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )


PETS_CONFIG = """\ufeff# As people write it.\r
name: "pets"
platform: "onnxruntime_onnx"
max_batch_size : 4
default_model_filename: "net #1.onnx"  # not a comment inside the quotes
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 3 ] } ]
output { name: "y", data_type: TYPE_FP32, dims: 3, label_filename: 'labels.txt' }
dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100 }
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] } ]
parameters { key: "intra_op_thread_count" value: { string_value: "0" } }
optimization { execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt" } ] } }
version_policy: { latest: { num_versions: 2 } }
"""
RESHAPED_CONFIG = """
max_batch_size: 8
input [
  { name: "x" data_type: TYPE_FP32 dims: [ -1, 4 ] reshape: { shape: [ -1, 2, 2 ] } },
  { name: "k" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] reshape { } } ]
"""
RESHAPED = """(float[n, m, 2, 2] x, float[n] k) => (float[n] y) <int64[3] axes = {1, 2, 3}>
    { s = ReduceSum<keepdims=0>(x, axes)  y = Mul(s, k) }"""
PAIR = (
    "(float[n] a, float[n] b) => (float[n] sum, float[n] gap) { sum = Add(a, b) gap = Sub(a, b) }"
)
REPOSITORY = {
    "pets/config.pbtxt": PETS_CONFIG.encode(),
    "pets/labels.txt": "cat\r\ndog: big\r\nfauve é\r\n".encode(),
    **{f"pets/{version}/net #1.onnx": times(version) for version in (1, 2, 10)},
    "reshaped/config.pbtxt": RESHAPED_CONFIG.encode(),
    "reshaped/1/model.onnx": model_file(RESHAPED),
    "bare/1/model.onnx": times(1),
    "whole/config.pbtxt": b'max_batch_size: 0 input { name: "x" dims: [-1, 3] }',
    "whole/1/model.onnx": times(1),
    "pair/1/model.onnx": model_file(PAIR),
    "typo/config.pbtxt": b"input [ { name: 'x' dims: [ 3 } ]",
    "typo/1/model.onnx": times(1),
    "nosy/config.pbtxt": b'output { name: "y" dims: 3 label_filename: "../pets/labels.txt" }',
    "nosy/1/model.onnx": times(1),
    "python/config.pbtxt": b'backend: "python"',
    "python/1/model.py": b"",
}
X = np.array([[1, 5, 2], [0.5, -1, 7]], np.float32)


@pytest.fixture(scope="module")
def served(start_server, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, content in REPOSITORY.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    yield start_server(models_dir=root)
    files = (path for path in root.rglob("*") if path.is_file())
    assert {str(path.relative_to(root)): path.read_bytes() for path in files} == REPOSITORY


@pytest.fixture
def repository(served):
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        yield client


@pytest.fixture
def store(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, a.shape, utils.np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def classes(client, model, count, binary=True, x=X):
    wanted = [triton.InferRequestedOutput("y", binary, class_count=count)]
    found = client.infer(model, tensors(x=x), outputs=wanted).as_numpy("y")
    return np.vectorize(lambda text: text.decode() if binary else text)(found).tolist()


def test_the_server_and_its_models_describe_themselves(repository):
    assert repository.is_server_live()
    assert repository.is_server_ready()
    assert "binary_tensor_data" in repository.get_server_metadata()["extensions"]
    assert repository.get_model_metadata("pets") == {
        "name": "pets",
        "versions": ["2", "10"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}],
    }
    config = repository.get_model_config("pets", "2")
    assert config["max_batch_size"] == 4
    assert config["input"][0].items() >= {"dims": [3], "format": "FORMAT_NONE"}.items()
    assert config["output"][0]["data_type"] == "TYPE_FP32"
    ready = [repository.is_model_ready(*which) for which in (["pets"], ["pets", "1"], ["python"])]
    assert ready == [True, False, False]


def test_the_index_has_each_version_and_says_what_is_wrong(repository):
    index = repository.get_model_repository_index()
    assert [(e["version"], e["state"]) for e in index if e["name"] == "pets"] == [
        ("2", "READY"),
        ("10", "READY"),
    ]
    (typo,) = (entry for entry in index if entry["state"] != "READY")
    assert "config.pbtxt of 'typo' can't be read: 1:31" in typo["reason"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_versions_in_each_encoding(repository, binary, compression):
    for version, factor in (("", 10), ("2", 2)):
        result = repository.infer(
            "pets",
            tensors(binary, x=X),
            version,
            [triton.InferRequestedOutput("y", binary)],
            request_id="é1" if binary else "",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
            priority=1,
            timeout=60_000_000,
        )
        np.testing.assert_array_equal(result.as_numpy("y"), X * factor, strict=True)
        assert result.get_response()["model_version"] == str(factor)
        assert result.get_response().get("id") == ("é1" if binary else None)


def test_binary_and_json_tensors_mix_in_the_order_asked_for(repository):
    a, b = np.arange(50_000, dtype=np.float32), np.ones(50_000, np.float32)
    wanted = [triton.InferRequestedOutput("gap"), triton.InferRequestedOutput("sum", False)]
    result = repository.infer("pair", [*tensors(False, b=b), *tensors(a=a)], outputs=wanted)
    assert [output["name"] for output in result.get_response()["outputs"]] == ["gap", "sum"]
    np.testing.assert_array_equal(result.as_numpy("gap"), a - b)
    np.testing.assert_array_equal(result.as_numpy("sum"), a + b)
    result = repository.infer("pair", tensors(a=a, b=b), outputs=wanted[:1])
    assert result.as_numpy("sum") is None


@pytest.mark.parametrize("binary", [True, False])
def test_non_finite_and_empty_tensors(repository, binary):
    for x in (np.array([[np.nan, np.inf, -np.inf]], np.float32), X[:0]):
        wanted = [triton.InferRequestedOutput("y", binary)]
        result = repository.infer("bare", tensors(binary, x=x), outputs=wanted)
        np.testing.assert_array_equal(result.as_numpy("y"), x, strict=True)


@pytest.mark.parametrize("name", ORDINARY)
def test_every_datatype_comes_back_as_it_went(store, client, name):
    dtype = DTYPES[name]
    client.put(f"/v1/models/v2-{name}", json={"inputs": {"x": {"dtype": name}}, "steps": ["flip"]})
    if name == "bool":
        x = np.array([True, False, False])
    else:
        limits = ml_dtypes.finfo(dtype) if "float" in name else np.iinfo(dtype)
        x = np.array([limits.min, 1, limits.max], dtype)
    for binary in (True, False)[: 1 if name == "bfloat16" else 2]:
        wanted = [triton.InferRequestedOutput("output", binary)]
        result = store.infer(f"v2-{name}", tensors(binary, x=x), outputs=wanted)
        np.testing.assert_array_equal(result.as_numpy("output"), x[::-1], strict=True)
    wanted = [triton.InferRequestedOutput("output", class_count=1)]
    (best,) = store.infer(f"v2-{name}", tensors(x=x), outputs=wanted).as_numpy("output")
    value, index = best.split(b":")
    assert (float(value), int(index)) == (float(x.max()), 2 - x.argmax())


@pytest.mark.parametrize("binary", [True, False])
def test_classes_have_their_labels(repository, binary):
    assert classes(repository, "pets", 2, binary) == [
        ["50.000000:1:dog: big", "20.000000:2:fauve é"],
        ["70.000000:2:fauve é", "5.000000:0:cat"],
    ]


def test_classes_are_for_each_row_only_if_there_is_a_batch_axis(repository):
    assert classes(repository, "bare", 1) == [["5.000000:1"], ["7.000000:2"]]
    assert classes(repository, "whole", 2) == ["7.000000:5", "5.000000:1"]
    x = np.array([[np.nan, 1, 1]], np.float32)
    assert classes(repository, "bare", 99, x=x) == [["1.000000:1", "1.000000:2", "nan:0"]]
    with pytest.raises(Refused, match="not in the model's folder"):
        classes(repository, "nosy", 1)


def test_reshape_stands_between_the_client_and_the_model(repository):
    x, k = np.ones((2, 5, 4), np.float32), np.array([[1], [3]], np.float32)
    assert repository.infer("reshaped", tensors(x=x, k=k)).as_numpy("y").tolist() == [[20], [60]]
    shapes = [each["shape"] for each in repository.get_model_metadata("reshaped")["inputs"]]
    assert shapes == [[-1, -1, 4], [-1, 1]]


@pytest.mark.parametrize(
    ("model", "inputs", "status", "message"),
    [
        ("pet", {"x": X}, "404", "Did you mean 'pets'"),
        ("pets", {"z": X}, "422", "no input 'z'"),
        ("pets", {"x": X.astype(np.float64)}, "422", "must be float32"),
        ("pets", {"x": X.T.copy()}, "422", r"must be \[-1, 3\], not \[3, 2\]"),
        ("pets", {"x": np.tile(X, (3, 1))}, "422", "max_batch_size is 4"),
        ("pets", {"x": np.array([b"text"], object)}, "422", "not BYTES"),
        ("pair", {"a": X[0]}, "422", "'b' is missing"),
        ("typo", {"x": X}, "409", "config.pbtxt"),
    ],
)
def test_errors_reach_the_client_in_words(repository, model, inputs, status, message):
    with pytest.raises(Refused, match=message) as caught:
        repository.infer(model, tensors(**inputs))
    assert caught.value.status() == status


def test_unloading_and_another_configuration_leave_the_files_alone(repository):
    repository.unload_model("whole")
    assert not repository.is_model_ready("whole")
    (entry,) = (e for e in repository.get_model_repository_index() if e["name"] == "whole")
    assert (entry["state"], entry["reason"]) == ("UNAVAILABLE", "unloaded")
    with pytest.raises(Refused, match="unloaded"):
        repository.infer("whole", tensors(x=X))
    repository.load_model("whole", config='{"max_batch_size": "16"}')
    assert repository.get_model_config("whole")["max_batch_size"] == 16
    repository.load_model("whole")
    assert repository.get_model_config("whole")["max_batch_size"] == 0
    with pytest.raises(Refused, match="no model"):
        repository.load_model("absent")


def test_a_load_can_bring_its_files(store, client):
    config = {"maxBatchSize": 2, "output": [{"name": "y", "dims": ["3"], "label_filename": "l"}]}
    files = {"file:7/model.onnx": times(2), "file:l": b"a\nb\nc"}
    store.load_model("v2-sent", config=json.dumps(config), files=files)
    assert classes(store, "v2-sent", 1) == [["10.000000:1:b"], ["14.000000:2:c"]]
    store.unload_model("v2-sent")
    client.put("/v1/models/v2-sent", content=times(3))
    assert classes(store, "v2-sent", 1) == [["15.000000:1"], ["21.000000:2"]]
    (counted,) = store.get_inference_statistics("v2-sent")["model_stats"]
    assert counted["inference_count"] == counted["execution_count"] == 2
    assert counted["inference_stats"]["compute_infer"]["ns"] > 0
    assert counted in store.get_inference_statistics()["model_stats"]


@pytest.mark.parametrize("folder", ["1/", "1/model.onnx/"])
def test_a_load_can_bring_external_data(store, client, folder):
    model, data = external_adder(4)
    files = {f"file:{folder}{name}": each for name, each in (data | {"model.onnx": model}).items()}
    store.load_model("v2-external", config="{}", files=files)
    reply = client.post("/v1/models/v2-external/run", json={"inputs": {"x": [1]}}).json()
    assert [output["data"] for output in reply["outputs"].values()] == [[5]]


def test_the_async_client(served):
    async def use():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
            assert await client.is_server_ready()
            await client.load_model("pets")
            assert len(await client.get_model_repository_index()) > 5
            with pytest.raises(Refused, match="no model"):
                await client.get_model_metadata("absent")
            return await asyncio.gather(
                *(client.infer("pets", tensors(i % 2 == 0, x=X + i)) for i in range(20))
            )

    for i, result in enumerate(asyncio.run(use())):
        np.testing.assert_array_equal(result.as_numpy("y"), (X + i) * 10)
