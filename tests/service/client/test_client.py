"""Both clients against a real server."""

import asyncio
import inspect
import subprocess
import sys

import numpy as np
import onnx
import pytest

from opmill import client as opmill
from opmill_ops.dtypes import DTYPES
from tests.service.wire import model, model_file

X = np.array([[1, -2], [3, 4]], np.float32)


@pytest.fixture
def api(any_client, server):
    return any_client(server.url)


def test_importing_it_loads_neither_mlx_nor_the_server():
    code = "import sys, opmill.client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"mlx", "onnx", "fastapi", "starlette", "uvicorn", "opmill.engine", "opmill.settings"}
    assert "opmill.client" in loaded
    assert not loaded & heavy


def test_the_two_have_the_same_methods():
    def methods(kind):
        names = {name for name in vars(kind) if name[0] != "_"} - {"close", "aclose"}
        return {name: inspect.signature(getattr(kind, name)) for name in names}

    assert methods(opmill.Client) == methods(opmill.AsyncClient)


@pytest.mark.parametrize("encoding", ["base64", "json"])
def test_arrays_come_back_as_they_went(any_client, server, encoding):
    api = any_client(server.url, encoding=encoding)
    arrays = [np.ones((2, 1), dtype) for dtype in DTYPES.values()]
    arrays += [X.T, X[:0], X[::-1, 0], np.float16(2), np.array([np.nan, -np.inf]), X.astype(">f4")]
    arrays += [np.array([2**64 - 1], np.uint64), np.arange(70_000, dtype=np.float32)]
    results = api.batch([{"steps": ["identity"], "inputs": {"x": x}} for x in arrays])
    for x, result in zip(arrays, results, strict=True):
        found = result["output"]
        assert (found.dtype.name, found.shape) == (x.dtype.name, x.shape)
        assert found.tobytes() == x.astype(found.dtype).tobytes()
        assert found.flags.writeable


def test_lists_steps_and_options(api):
    steps = [{"op": "clip", "attrs": {"min": np.float32(0), "max": np.inf}, "outputs": ["c"]}]
    steps.append({"op": "cast", "attrs": {"to": np.float16}})
    result = api.run(
        steps,
        {"x": [-1, 2, float("nan")]},
        outputs=["c", "output"],
        device="cpu",
        timeout_ms=60_000,
        profile=True,
    )
    np.testing.assert_array_equal(result["c"], np.float32([0, 2, np.nan]), strict=True)
    assert (result["output"].dtype, result.device, len(result)) == (np.float16, "cpu", 2)
    assert [step["op"] for step in result.profile["steps"]] == ["clip", "cast"]
    assert result.timing["total_ms"] > 0
    result = api.run(["relu"], {"x": X}, gradients={"of": "output", "wrt": ["x"]})
    assert result.gradients["x"].tolist() == [[1, 0], [1, 1]]


def test_quantized_tensors_and_sequences(api, tmp_path):
    quantized = api.run(["quantize"], {"x": X})["output"]
    assert isinstance(quantized, opmill.Quantized)
    np.testing.assert_allclose(api.run(["dequantize"], {"q": quantized})["output"], X, atol=0.02)
    same = model_file("(seq(float[]) s) => (seq(float[]) t) { t = Identity(s) }")
    (tmp_path / "m.onnx").write_bytes(same)
    api.push("py-sequence", tmp_path / "m.onnx")
    assert api.run("py-sequence", {"s": []})["t"] == []
    sequence = api.run("py-sequence", {"s": [X, X[0]]})["t"]
    assert [item.tolist() for item in sequence] == [X.tolist(), X[0].tolist()]


def test_a_failed_run_of_a_batch_is_its_error(api):
    good, bad = api.batch([{"steps": [op], "inputs": {"x": X}} for op in ("neg", "ngative")])
    np.testing.assert_array_equal(good["output"], -X)
    assert isinstance(bad, opmill.OpmillError)
    assert (bad.code, bad.fields["step"]) == ("unknown_op", 0)


def test_a_stream_gives_each_step_and_then_its_error(api):
    x = np.arange(100_000, dtype=np.float32)
    steps = [{"op": "neg", "outputs": ["a\u2028b"]}, "abs", {"op": "gather", "inputs": ["_", "i"]}]
    steps[0]["inputs"] = ["x"]
    lines = api.stream(steps, {"x": x, "i": np.array([10**6])})
    first, second = next(lines), next(lines)
    np.testing.assert_array_equal(first["a\u2028b"], -x)
    assert (second.step, second.op) == (1, "abs")
    with pytest.raises(opmill.Invalid):
        next(lines)
    with pytest.raises(opmill.OpmillError, match="ngative"):
        next(api.stream(["ngative"], {"x": x}))


def test_the_life_of_a_saved_pipeline(api):
    steps = [{"op": "mul", "inputs": ["x", "k"]}]
    declared = {"x": {"dtype": np.int32, "shape": ["n"]}}
    for k in (2, 3):
        saved = api.save_pipeline("py-times", steps, declared, constants={"k": np.int32(k)})
    assert saved["versions"] == [1, 2]
    assert api.describe("py-times", 1)["version"] == 1
    result = api.run("py-times", {"x": [1, 2]}, version=1)
    np.testing.assert_array_equal(result["output"], np.int32([2, 4]), strict=True)
    assert (result.model, result.version) == ("py-times", 1)
    api.save_pipeline("py-outer", [{"op": "model", "attrs": {"name": "py-times"}}], declared)
    with pytest.raises(opmill.Conflict) as caught:
        api.delete("py-times")
    assert caught.value.fields["needed_by"] == ["py-outer"]
    api.delete("py-outer")
    api.delete("py-times", 2)
    assert [each["versions"] for each in api.models() if each["name"] == "py-times"] == [[1]]
    api.delete("py-times")
    with pytest.raises(opmill.NotFound):
        api.run("py-times", {"x": [1]})


@pytest.mark.parametrize("location", ["model", "w.data", 'sub dir/é "1".bin'])
def test_an_upload_finds_its_external_data_and_reports_progress(api, tmp_path, location):
    weights = np.arange(600_000, dtype=np.float32)
    proto = model("(float[1] x) => (float[n] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    (tmp_path / location).parent.mkdir(exist_ok=True)
    onnx.save(proto, file := tmp_path / "m.onnx", save_as_external_data=True, location=location)
    assert api.check(file) == {"supported": True, "problems": []}
    seen = []
    api.push("py-external", str(file), progress=lambda *counts: seen.append(counts))
    assert seen == sorted(seen)
    assert seen[0][0] < weights.nbytes < seen[-1][0] == seen[-1][1]
    np.testing.assert_array_equal(api.run("py-external", {"x": [1]})["y"], weights + 1)
    (tmp_path / location).unlink()
    with pytest.raises(opmill.Invalid, match="keeps weights in"):
        api.push("py-external", file)


def test_errors_have_types(api, tmp_path):
    (file := tmp_path / "m.onnx").write_bytes(model_file("(float x) => (float y) { y = Odd(x) }"))
    assert not api.check(file)["supported"]
    with pytest.raises(opmill.Unsupported) as caught:
        api.push("py-odd", file)
    assert caught.value.fields["problems"][0]["op"] == "Odd"
    assert caught.value.fields["status"] == 422
    assert caught.value.fields["request_id"]
    file.write_text("text")
    with pytest.raises(opmill.Unreadable):
        api.push("py-odd", file)
    with pytest.raises(opmill.LimitExceeded):
        api.run(["relu"], {"x": np.ones([1] * 30)})
    with pytest.raises(opmill.DeadlineExceeded):
        api.run(["relu"], {"x": X}, timeout_ms=0.001)
    for wrong in ({"x": np.array(["a"])}, X):
        with pytest.raises(opmill.Invalid):
            api.run(["relu"], wrong)
    for name in ("..", "a/run", "a?version=1"):
        with pytest.raises(opmill.Invalid, match="can't name a model"):
            api.delete(name)


def test_the_ops_and_the_device(api):
    assert api.op("leaky_relu") in api.ops()
    assert api.device()["device"] in ("cpu", "gpu")


def test_many_tasks_share_one_client(server):
    async def run_all():
        async with opmill.AsyncClient(server.url) as api:
            return await asyncio.gather(*(api.run(["neg"], {"x": X + i}) for i in range(40)))

    for i, result in enumerate(asyncio.run(run_all())):
        np.testing.assert_array_equal(result["output"], -(X + i))
