import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from opmill.engine.facade import Engine
from opmill.engine.messages import RunRequest
from opmill.faults import Conflict
from opmill_ops.errors import Invalid, NotFound, OpmillError, Unreadable, Unsupported
from opmill_ops.tensors import Quantized
from tests.service.engine.support import (
    ONE,
    adder,
    answer,
    call,
    external_adder,
    onnx_model,
    pipeline,
    save,
    until,
    upload,
)

pytestmark = pytest.mark.anyio

MEGA = 1 << 20


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


async def test_versions(engine):
    await upload(engine, "plus", adder(1))
    info = await upload(engine, "plus", *external_adder(2))
    assert (info.version, info.versions, info.kind) == (2, (1, 2), "onnx")
    assert info.inputs["x"][:3] == ("x", np.float32, ("n",))
    assert await engine.describe("plus") == info
    assert [await answer(engine, "plus", version) for version in (None, 1, 2)] == [3, 2, 3]
    await engine.delete("plus", 2)
    assert (await answer(engine, "plus"), (await engine.describe("plus")).versions) == (2, (1,))
    await engine.delete("plus", 1)
    assert await engine.list_models() == []
    with pytest.raises(NotFound):
        await answer(engine, "plus")
    await upload(engine, "plus", adder(7))
    assert await answer(engine, "plus", 1) == 8


async def test_a_refused_upload_or_a_check_stores_nothing(engine):
    await upload(engine, "plus", adder(1))
    unknown = onnx_model([helper.make_node("Frobnicate", ["x"], ["y"])]).SerializeToString()
    for content, error in ((b"plain text", Unreadable), (unknown, Unsupported)):
        with pytest.raises(error):
            await upload(engine, "plus", content)
    for content, ops in ((adder(1), []), (unknown, ["Frobnicate"])):
        async with engine.stage(None) as staged:
            staged.begin()
            staged.write(content)
            assert [problem["op"] for problem in await engine.check(staged)] == ops
    files = [path.name for path in engine.settings.models_dir.rglob("*") if path.is_file()]
    assert sorted(files) == ["lock", "model.onnx", "opmill.json"]
    assert await answer(engine, "plus") == 2


async def test_replacing_a_model_under_load_fails_no_request(engine):
    stored = (await upload(engine, "plus", adder(1))).version

    async def client():
        while stored < 6:
            at_least = stored
            result = await engine.run(RunRequest({"x": ONE}, model="plus"))
            assert result.outputs["y"] - 1 == result.version >= at_least

    clients = asyncio.gather(*(client() for _ in range(8)))
    for version in range(2, 7):
        stored = (await upload(engine, "plus", adder(version))).version
    await clients


async def test_a_run_of_the_newest_outlives_the_version_that_it_was_decoded_for(engine):
    await upload(engine, "plus", adder(1))
    newest, named = (
        RunRequest({"x": ONE}, model="plus", version=1, follows_newest=info.follows_newest)
        for info in [await engine.describe("plus"), await engine.describe("plus", 1)]
    )
    await upload(engine, "plus", adder(2))
    await engine.delete("plus", 1)
    in_batch, refusal = await engine.batch([newest, named])
    for result in (in_batch, await engine.run(newest)):
        assert (result.version, result.outputs["y"]) == (2, 3)
    assert isinstance(refusal, NotFound)


async def test_saved_pipelines_follow_the_newest_version_unless_pinned(engine):
    await upload(engine, "plus", adder(1))
    scale = {"op": "mul", "inputs": ["_", "scale"]}
    info = await save(engine, "newest", call("plus"), scale, scale=10 * ONE)
    assert (info.kind, info.needs) == ("pipeline", ("plus",))
    await save(engine, "pinned", call("plus", 1))
    await save(engine, "outer", call("newest"), call("pinned"))

    async def answers():
        ad_hoc = await engine.run(pipeline([1], call("plus")))
        saved = [await answer(engine, name) for name in ("newest", "pinned", "outer")]
        return [*saved, ad_hoc.outputs["output"]]

    assert await answers() == [20, 2, 21, 2]
    await upload(engine, "plus", adder(2))
    assert await answers() == [30, 2, 31, 3]


async def test_a_saved_pipeline_keeps_quantized_constants(engine):
    weight = Quantized(np.array([4], np.int8), np.array(0.5, np.float32), np.array(0, np.int8))
    add = {"op": "add", "inputs": ["x", "_"]}
    await save(engine, "packed", {"op": "dequantize", "inputs": ["w"]}, add, w=weight)
    assert await answer(engine, "packed") == 3


async def test_what_another_model_needs_cannot_be_deleted_or_made_a_cycle(engine):
    await upload(engine, "base", adder(1))
    await save(engine, "top", call("base"))
    with pytest.raises(Conflict) as raised:
        await engine.delete("base")
    assert raised.value.fields["needed_by"] == ["top"]
    for name in ("top", "base"):
        with pytest.raises(Invalid, match="cycle"):
            await save(engine, "base", call(name))
    with pytest.raises(NotFound, match="Did you mean 'base'"):
        await save(engine, "other", call("bass"))
    await save(engine, "base", call("base", 1), "neg")
    assert await answer(engine, "top") == -2
    with pytest.raises(Conflict):
        await engine.delete("base", 1)
    await engine.delete("top")
    await engine.delete("base")


@pytest.mark.parametrize("file", ["model.onnx", "weights/w.bin", "opmill.json"])
@pytest.mark.parametrize("harm", ["flip", "truncate"])
async def test_a_damaged_file_is_reported_and_other_models_serve(engine, file, harm):
    await upload(engine, "healthy", adder(1))
    path = (await upload(engine, "sick", *external_adder(1))).folder / "1" / file
    content = path.read_bytes()
    path.write_bytes(content[:-1] + (b"\x40" if harm == "flip" else b""))
    await engine.unload("sick")
    with pytest.raises(Conflict, match="damaged"):
        await engine.load("sick")
    with pytest.raises(Conflict, match="damaged"):
        await answer(engine, "sick")
    assert await answer(engine, "healthy") == 2
    assert [status.state for status in await engine.list_models()] == ["loaded", "failed"]
    await upload(engine, "sick", adder(5))
    assert await answer(engine, "sick") == 6


async def test_a_triton_repository_serves_without_being_changed(engine):
    root = engine.settings.models_dir
    files = {
        "plain/config.pbtxt": b'name: "plain"\n# default_model_filename: "other.onnx"\n',
        "plain/1/model.onnx": adder(1),
        "plain/10/model.onnx": adder(10),
        "plain/9/model.onnx": adder(9),
        "named/config.pbtxt": b'default_model_filename: "net.onnx"\n'
        b"version_policy: { specific: { versions: [1, 2] } }",
        "named/2/net.onnx": adder(2),
        "named/3/net.onnx": adder(3),
        "folder/1/model.onnx/model.onnx": external_adder(4)[0],
        "folder/1/model.onnx/weights/w.bin": external_adder(4)[1]["weights/w.bin"],
        "broken/1/model.onnx": b"plain text",
        "python/1/model.py": b"",
        "README.md": b"",
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    before = snapshot(root)
    assert [await answer(engine, name) for name in ("plain", "named", "folder")] == [11, 3, 5]
    for name in ("broken", "python", "README.md"):
        with pytest.raises(OpmillError):
            await answer(engine, name)
    with pytest.raises(NotFound):
        await engine.delete("python")
    listed = {status.name: status.state for status in await engine.list_models()}
    assert listed == {"broken": "failed", "folder": "loaded", "named": "loaded", "plain": "loaded"}
    assert snapshot(root) == before
    (root / "README.md").unlink()


async def test_the_first_store_format_still_opens(engine):
    fixture = Path(__file__).parent / "store_format_1"
    for model in ("plus", "scaled"):
        shutil.copytree(fixture / model, engine.settings.models_dir / model)
    assert [await answer(engine, "plus", version) for version in (1, 2)] == [2, 3]
    assert await answer(engine, "scaled") == 30


async def test_replicas_see_each_others_changes(engine):
    async with Engine(engine.settings) as other:
        for version in (1, 2, 3):
            writer, reader = (engine, other) if version % 2 else (other, engine)
            await upload(writer, "plus", adder(version))
            assert (await reader.describe("plus")).version == version
            assert await answer(reader, "plus") == 1 + version
        both = await asyncio.gather(*(upload(each, "plus", adder(0)) for each in (engine, other)))
        assert {info.version for info in both} == {4, 5}
        await engine.delete("plus")
        with pytest.raises(NotFound):
            await other.describe("plus")
        await upload(engine, "plus", adder(50))
        assert await answer(other, "plus", 1) == 51
        await engine.delete("plus")
        await until(other, lambda now: now.loaded_models == 0)


async def test_memory_is_given_back_and_models_return_on_demand(supervise):
    names = ("first", "second", "third")
    with supervise(max_loaded_bytes=10 * MEGA, device="cpu") as running:
        async with Engine(*running) as engine:
            for amount, name in enumerate(names):
                await upload(engine, name, adder(amount, MEGA))
            states = [status.state for status in await engine.list_models()]
            assert states == ["unloaded", "loaded", "loaded"]
            assert [await answer(engine, name) for name in names * 3] == [1, 2, 3] * 3
            for _ in range(3):
                together = await engine.run(pipeline([1], *map(call, names)))
                assert together.outputs["output"][0] == 4
                await engine.run(RunRequest({"x": ONE}, model="third", outputs=["y"]))
            assert (await engine.statistics()).device_active_bytes >= 8 * MEGA
            for name in names:
                await engine.delete(name)
            await until(engine, lambda now: now.device_active_bytes + now.device_cache_bytes < MEGA)


async def test_models_are_loaded_in_the_background_at_start(engine):
    await upload(engine, "plus", adder(1))
    async with Engine(engine.settings) as restarted:
        await until(restarted, lambda now: now.loaded_models == 1)
        assert (await restarted.list_models())[0].info.outputs.keys() == {"y"}
