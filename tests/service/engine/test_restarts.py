import asyncio
import itertools
import os
import signal

import numpy as np
import pytest

from opmill.engine.blame import Blame
from opmill.engine.facade import Engine
from opmill.engine.messages import RunRequest
from opmill_ops.errors import DeadlineExceeded, Invalid
from tests.service.engine.faulty import CRASH, HANG, POISON, TAR_PIT, WEDGE_DEVICE
from tests.service.engine.support import ONE, adder, answer, endless_loop, pipeline, until, upload

pytestmark = pytest.mark.anyio


async def kill(engine):
    before = await until(engine, lambda _: engine.ready)
    os.kill(before.pid, signal.SIGKILL)
    await until(engine, lambda _: not engine.ready)
    await until(engine, lambda now: now.restarts > before.restarts, seconds=60)


async def among_innocents(engine, culprit):
    """Run `culprit` amid requests that could share its batch, and return its error."""
    await engine.run(pipeline([0], "neg"))
    runs = [engine.run(pipeline([n], "neg")) for n in range(8)]
    results = await asyncio.gather(*runs[:4], culprit, *runs[4:], return_exceptions=True)
    error = results.pop(4)
    assert [result.outputs["output"].item() for result in results] == [-n for n in range(8)]
    return error


async def test_twenty_kills_under_load_fail_no_request(engine):
    await upload(engine, "plus", adder(1))
    numbers, killing = itertools.count(), True

    async def client(size):
        while killing:
            x = np.full(size, next(numbers), np.float32)
            result = await engine.run(RunRequest({"x": x}, model="plus"))
            np.testing.assert_array_equal(result.outputs["y"], x + 1)

    clients = asyncio.gather(*map(client, [4] * 12 + [50_000] * 4))
    for _ in range(20):
        await asyncio.sleep(0.02)
        await kill(engine)
    killing = False
    await clients


async def test_a_stream_and_an_upload_carry_on_after_a_kill(engine):
    stream = engine.stream(pipeline([0], *[{"op": "add", "inputs": ["_", 1]}] * 6))
    seen = [await anext(stream)]
    killed = asyncio.create_task(kill(engine))
    await until(engine, lambda _: not engine.ready)
    await asyncio.gather(killed, upload(engine, "plus", adder(1)))
    seen += [step async for step in stream]
    assert [(step.step, *step.outputs.values()) for step in seen] == [(n, n + 1) for n in range(6)]
    assert await answer(engine, "plus") == 2


@pytest.mark.parametrize("seed", [CRASH, WEDGE_DEVICE])
async def test_a_request_that_kills_it_again_fails_alone(engine, seed):
    before = await engine.statistics()
    error = await among_innocents(engine, engine.run(pipeline([1], "neg", seed=seed)))
    assert (type(error), error.code) == (Invalid, "engine_crashed")
    assert (await until(engine, lambda _: engine.ready)).restarts <= before.restarts + 2


async def test_an_upload_that_kills_it_is_refused(engine):
    error = await among_innocents(engine, upload(engine, "bad", POISON))
    assert error.code == "engine_crashed"
    assert await engine.list_models() == []


async def test_the_run_time_limit_restarts_it_only_if_it_must(supervise):
    with supervise(max_run_seconds=0.5, device="cpu", warm_up=False) as running:
        async with Engine(*running) as engine:
            await upload(engine, "endless", endless_loop())
            for restarts, request in enumerate(
                [RunRequest({"x": ONE}, model="endless"), pipeline([1], "abs", seed=HANG)]
            ):
                error = await among_innocents(engine, engine.run(request))
                assert (type(error), error.fields["limit"]) == (DeadlineExceeded, "max_run_seconds")
                await until(engine, lambda now, expected=restarts: now.restarts == expected)


async def test_a_load_that_never_ends_is_stopped_and_others_are_answered_meanwhile(supervise):
    with supervise(max_load_seconds=1, device="cpu", warm_up=False) as running:
        async with Engine(*running) as engine:
            error = await among_innocents(engine, upload(engine, "stuck", TAR_PIT))
            assert (type(error), error.fields["limit"]) == (DeadlineExceeded, "max_load_seconds")
            assert await engine.list_models() == []


def test_only_repeated_deaths_alone_convict():
    blame = Blame()
    for _ in range(10):
        blame.record_death([1, 2], "Segmentation fault", killed=False)
    for _ in range(10):
        blame.record_death([3], "Killed", killed=True)
        blame.record_death([], "Killed", killed=True)
    assert not blame.verdicts
    blame.record_death([1], "Segmentation fault", killed=False)
    for _ in range(4):
        blame.record_death([3], "Killed", killed=True)
    assert [bool(blame.verdict(call)) for call in (1, 2, 3)] == [True, False, True]
