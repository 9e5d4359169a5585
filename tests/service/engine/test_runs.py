import asyncio
from contextlib import aclosing, asynccontextmanager

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from opmill.engine.messages import Gradients, RunRequest
from opmill.engine.wire import CONTROL, WORK, Signal
from opmill.faults import EngineFault, Overloaded
from opmill_ops.errors import DeadlineExceeded, Invalid, NotFound
from tests.service.engine.faulty import HELD, RAISE
from tests.service.engine.support import (
    ONE,
    adder,
    answer,
    call,
    endless_loop,
    onnx_model,
    pipeline,
    save,
    steps,
    until,
    upload,
)

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def busy(engine):
    """Occupy the engine, so that what is sent meanwhile has to queue."""
    task = asyncio.create_task(engine.run(pipeline([1], "abs", seed=HELD)))
    await until(engine, lambda now: now.queue_depth)
    yield
    await asyncio.sleep(0.01)
    (engine.runtime_dir / "go").touch()
    await task


async def test_a_pipeline_runs_and_is_compiled_once(engine):
    for _ in range(3):
        before = await engine.statistics()
        result = await engine.run(pipeline([[1, -2]], "relu", {"op": "mul", "inputs": ["_", 3]}))
        assert result.outputs["output"].tolist() == [[3, 0]]
    after = await engine.statistics()
    assert (after.plan_hits, after.plan_misses) == (before.plan_hits + 1, before.plan_misses)


async def test_pipelines_that_differ_slightly_are_not_confused(engine):
    for factor in (0.0, -0.0, float("inf"), float("-inf"), float("nan")):
        result = await engine.run(pipeline([1], {"op": "mul", "inputs": ["x", factor]}))
        assert repr(result.outputs["output"].item()) == repr(factor)


async def test_waiting_requests_share_batches_but_not_data(engine):
    results = await asyncio.gather(*(engine.run(pipeline([[n]], "sum")) for n in range(100)))
    assert [result.outputs["output"].item() for result in results] == list(range(100))
    assert 1 < max(result.batch_size for result in results) <= 32


async def test_large_tensors_stay_their_owners(engine):
    async def client(number):
        results = [await engine.run(pipeline(np.full(150_528, number), "neg")) for _ in range(4)]
        assert all((result.outputs["output"] == -number).all() for result in results)

    await asyncio.gather(*map(client, range(24)))


async def test_a_fault_in_a_batch_fails_that_request_alone(engine):
    def gather(index, seed=None):
        inputs = {"x": np.arange(4, dtype=np.float32), "i": np.array([index])}
        return RunRequest(inputs, steps({"op": "gather", "inputs": ["x", "i"]}), seed=seed)

    await engine.run(gather(0))
    requests = [gather(1), gather(4), gather(2, RAISE), gather(3)]
    results = await asyncio.gather(*map(engine.run, requests), return_exceptions=True)
    assert [type(result) for result in results[1:3]] == [Invalid, EngineFault]
    assert [result.outputs["output"].item() for result in results[::3]] == [1, 3]
    assert (await engine.statistics()).restarts == 0


async def test_a_batch_is_one_evaluation(engine):
    await upload(engine, "plus", adder(10))
    requests = [pipeline([-n] * n, "abs") for n in range(1, 50)]
    requests += [RunRequest({"x": ONE}, model="plus"), pipeline([1], "relo")]
    requests += [RunRequest({"x": ONE}, model="absent")]
    before = await engine.statistics()
    *results, model, misspelt, absent = await engine.batch(requests)
    assert [r.outputs["output"].tolist() for r in results] == [[n] * n for n in range(1, 50)]
    assert (model.outputs["y"].item(), model.version) == (11, 1)
    assert "relu" in misspelt.detail
    assert isinstance(absent, NotFound)
    assert (await engine.statistics()).batches == before.batches + 1


async def test_profile_and_gradients(engine):
    square = {"op": "mul", "inputs": ["x", "x"]}
    profiled = await engine.run(pipeline([3], square, "neg", profile=True))
    assert profiled.outputs["output"].tolist() == [-9]
    assert [row["op"] for row in profiled.profile["steps"]] == ["mul", "neg"]
    derived = await engine.run(pipeline([3], square, gradients=Gradients("output", ("x",))))
    assert (list(derived.outputs), derived.gradients["x"].tolist()) == (["output"], [6])


async def test_a_models_gradient_need_not_be_of_an_output_that_is_asked_for(engine):
    await save(engine, "two", {"op": "neg", "outputs": ["a"]}, {"op": "mul", "inputs": ["a", 3]})
    wanted = Gradients("output", ("x", "x"))
    result = await engine.run(RunRequest({"x": ONE}, model="two", outputs=["a"], gradients=wanted))
    assert (result.outputs, result.gradients) == ({"a": -1}, {"x": -3})


async def test_inner_values_of_a_model_mean_what_they_do_in_its_file(engine):
    """The passes fold `minus_w` into a constant, and `w` is then gone."""
    nodes = [make_node("Neg", ["w"], ["minus_w"]), make_node("Mul", ["x", "minus_w"], ["y"])]
    await upload(engine, "m", onnx_model(nodes, [from_array(5 * ONE, "w")]).SerializeToString())
    request = RunRequest({"x": 2 * ONE}, model="m", outputs=["w"], gradients=Gradients("y", ("w",)))
    result = await engine.run(request)
    assert (result.outputs, result.gradients, result.version) == ({"w": 5}, {"w": -2}, 1)


async def test_a_stream_waits_for_its_client_and_lets_others_run(engine):
    await upload(engine, "plus", adder(1))
    request = pipeline([0], *[call("plus")] * 5)
    async with aclosing(engine.stream(request)) as stream:
        first = await anext(stream)
        assert await answer(engine, "plus") == 2
        assert (await engine.statistics()).queue_depth == 1
        rest = [step async for step in stream]
    seen = [(step.step, *step.outputs.values()) for step in (first, *rest)]
    assert seen == [(n, n + 1) for n in range(5)]


async def test_a_stream_stops_when_its_client_leaves_or_a_step_fails(engine):
    async with aclosing(engine.stream(pipeline([1], *["neg"] * 1000))) as stream:
        await anext(stream)
    await until(engine, lambda now: now.queue_depth == 0)
    stream = engine.stream(pipeline([1], "neg", {"op": "softmax", "attrs": {"axis": 3}}))
    assert (await anext(stream)).op == "neg"
    with pytest.raises(Invalid) as raised:
        await anext(stream)
    assert raised.value.fields["step"] == 1


async def test_abandoned_requests_are_never_run(engine):
    before = await engine.statistics()
    async with busy(engine):
        waiting = asyncio.gather(*(engine.run(pipeline([1], "neg")) for _ in range(10)))
        await asyncio.sleep(0.01)
        waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)
    await engine.run(pipeline([1], "neg"))
    assert (await engine.statistics()).runs == before.runs + 2


async def test_a_timeout_or_a_client_leaving_stops_a_loop_without_a_restart(engine):
    await upload(engine, "endless", endless_loop())
    with pytest.raises(DeadlineExceeded) as raised:
        await engine.run(RunRequest({"x": ONE}, model="endless", timeout_ms=50))
    assert raised.value.fields["limit"] == "timeout_ms"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(answer(engine, "endless"), 0.1)
    result = await engine.run(pipeline([1], "neg", timeout_ms=20_000))
    assert result.outputs["output"] == -1
    assert (await engine.statistics()).restarts == 0


async def test_a_cancellation_that_overtakes_its_order_still_stops_the_loop(engine):
    await upload(engine, "endless", endless_loop())
    link = engine._link
    order, _ = engine._order(RunRequest({"x": ONE}, model="endless"), "run")
    link._connections[CONTROL].send(call_id := link.new_id(), Signal.CANCEL)
    await engine.statistics()
    with pytest.raises(DeadlineExceeded):
        await asyncio.wait_for(link.call(WORK, order, call_id=call_id), 10)


async def test_a_busy_model_does_not_starve_another(engine):
    for name in ("busy", "quiet"):
        await upload(engine, name, adder(1))
    finished = []

    async def client(name):
        await answer(engine, name)
        finished.append(name)

    async with busy(engine):
        clients = asyncio.gather(*map(client, ["busy"] * 300 + ["quiet"]))
    await clients
    assert finished.index("quiet") <= 32


@pytest.mark.parametrize(("limit", "value"), [("max_queue_length", 3), ("max_queue_bytes", 25_000)])
async def test_a_full_queue_refuses_and_recovers(front_end, limit, value):
    request = pipeline(np.ones(2000), "neg")
    async with front_end(**{limit: value}) as engine:
        for _ in range(2):
            runs = [engine.run(request) for _ in range(5)]
            results = await asyncio.gather(*runs, return_exceptions=True)
            assert [isinstance(result, Overloaded) for result in results] == [0, 0, 0, 1, 1]
            assert results[-1].fields["limit"] == limit


async def test_limits_on_streams(front_end):
    request = pipeline([1], "neg", "neg", "neg", device="cpu")
    async with front_end(max_streams=1, max_run_seconds=1) as engine:
        stalled = engine.stream(request)
        await anext(stalled)
        with pytest.raises(Overloaded, match="max_streams"):
            await anext(engine.stream(request))
        await until(engine, lambda now: now.queue_depth == 0)
        with pytest.raises(DeadlineExceeded, match="max_run_seconds"):
            _ = [step async for step in stalled]
        assert len([step async for step in engine.stream(request)]) == 3
