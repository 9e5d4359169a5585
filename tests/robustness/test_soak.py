"""Mixed traffic from several clients at once, with every answer checked and memory watched."""

import itertools
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from tests.ops.passes.blocks import encoder, tokens
from tests.ops.passes.sketch import Sketch
from tests.robustness import scale
from tests.robustness.answers import Refusal
from tests.robustness.corpus import convolutional
from tests.robustness.draw import Draw
from tests.robustness.service import Service, capped_service, encode
from tests.service.engine.support import endless_loop
from tests.support import make_model, run_onnxruntime

pytestmark = scale.unhurried

CLIENTS = 6
# Each client rests between its actions, so that the long run leaves the machine usable.
MEAN_REST_SECONDS = 0.1 if scale.IS_LONG else 0.02
FLOAT32 = np.dtype("float32")
STEPS = {"neg": np.negative, "abs": np.abs, "tanh": np.tanh, "floor": np.floor, "sin": np.sin}


def build_models():
    text, image = Sketch(), Sketch()
    return {
        "text": text.onnx(encoder(text, *tokens(text))),
        "image": image.onnx(convolutional(image)),
    }


MODELS = build_models()


def assert_close(answer, expected):
    assert not isinstance(answer, Refusal), answer
    (actual,) = answer.values()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def text_inputs(draw, shape):
    ids = np.random.default_rng(draw.getrandbits(32)).integers(100, size=shape)
    mask = np.arange(shape[1]) < draw.randint(1, shape[1])
    return {"ids": ids, "attention_mask": np.broadcast_to(mask, shape).astype(np.int64)}


def run_text_model(service, draw):
    inputs = text_inputs(draw, (draw.randint(1, 4), draw.one(16, draw.randint(1, 200))))
    assert_close(service.run({"model": "text"}, inputs), *run_onnxruntime(MODELS["text"], inputs))


def run_image_model(service, draw):
    shape = (draw.randint(1, 3), 4, draw.randint(2, 40), draw.randint(2, 40))
    inputs = {"x0": draw.tensor(shape, FLOAT32)}
    assert_close(service.run({"model": "image"}, inputs), *run_onnxruntime(MODELS["image"], inputs))


def run_a_batch_with_a_bad_index(service, draw):
    good, bad = text_inputs(draw, (1, 16)), text_inputs(draw, (1, 16))
    bad["ids"][0, draw.randrange(16)] = draw.one(100, -101, 2**30)
    first, refusal, last = service.batch({"model": "text"}, [good, bad, good])
    assert refusal.code == "index_out_of_range"
    (expected,) = run_onnxruntime(MODELS["text"], good)
    assert_close(first, expected)
    assert_close(last, expected)


def chain(draw):
    """A program, its inputs, of 1 to 300,000 elements, and each step's result."""
    # A later `floor` would magnify rounding.
    steps = [
        draw.choice([*STEPS]),
        *draw.choices(["neg", "abs", "tanh", "sin"], k=draw.randrange(5)),
    ]
    x = draw.tensor([int(300_000 ** draw.random())], FLOAT32)
    results = [*itertools.accumulate(steps, lambda y, name: STEPS[name](y), initial=x)]
    return {"steps": steps}, {"x": x}, results[1:]


def run_pipeline(service, draw):
    program, inputs, results = chain(draw)
    assert_close(service.run(program, inputs), results[-1])


def stream_pipeline(service, draw):
    program, inputs, results = chain(draw)
    for actual, expected in zip(service.stream(program, inputs).values(), results, strict=True):
        assert_close({"step": actual}, expected)


def upload_replace_and_delete(service, draw):
    x = draw.tensor([draw.randint(1, 500_000)], FLOAT32)
    old, new = (draw.tensor(x.shape, FLOAT32) for _ in range(2))

    def adder(weights):
        node = helper.make_node("Add", ["x", "w"], ["y"])
        return make_model([node], {"x": x}, ["y"], {"w": weights}).SerializeToString()

    inputs = {"x": x[:1]}
    with service.uploaded(adder(old)) as model:
        assert_close(service.run(model, inputs), x[:1] + old)
        service.send("PUT", f"/v1/models/{model['model']}", adder(new))
        assert_close(service.run(model, inputs), x[:1] + new)
    assert service.run(model, inputs).status == 404


def replace_a_model_in_use(service, draw):
    path = "/v1/models/image"
    (reply,) = service.send("PUT", path, MODELS["image"].SerializeToString())
    service.send("DELETE", f"{path}?version={reply['version'] - 1}")


def run_out_of_time(service, draw):
    refusal = service.run({"model": "endless", "timeout_ms": draw.randint(1, 10)}, ENDLESS_INPUTS)
    assert refusal.status == 504


def leave_early(service, draw):
    """In the middle of a body, of an upload, of a run or of a stream."""
    program, inputs, _ = chain(draw)
    pipeline = json.dumps(program | {"inputs": {"x": encode(inputs["x"])}}).encode()
    endless = json.dumps({"inputs": {n: encode(v) for n, v in ENDLESS_INPUTS.items()}}).encode()
    call, body, unsent = draw.one(
        (b"POST /v1/run", pipeline, 10),
        (b"PUT /v1/models/abandoned", MODELS["text"].SerializeToString(), 1000),
        (b"POST /v1/models/endless/run", endless, 0),
        (b"POST /v1/stream", pipeline, 0),
    )
    head = b"%b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (call, len(body))
    with socket.create_connection(("127.0.0.1", service.server.port)) as connection:
        connection.sendall(head + body[: len(body) - unsent])
        time.sleep(draw.random() / 100)


def send_bad_input(service, draw):
    too_large = {"steps": [{"op": "zeros", "attrs": {"shape": [2**20, 2**20]}}]}
    method, path, body, status = draw.one(
        ("POST", "/v1/run", draw.randbytes(draw.randrange(1, 5000)) + b"{", 400),
        ("POST", "/v1/run", {"inputs": {"x": [[1, 2], [3]]}, "steps": ["relu"]}, 422),
        ("POST", "/v1/stream", {"inputs": {"x": [1]}, "steps": [f"op{draw.random()}"]}, 422),
        ("POST", "/v1/run", too_large, 413),
        ("POST", f"/v1/models/none{draw.getrandbits(32)}/run", {}, 404),
        ("POST", "/v1/models/text/run", {"inputs": {"ids": [[1]]}}, 422),
        ("PUT", "/v1/models/text", MODELS["text"].SerializeToString()[:5000], 400),
    )
    assert service.send(method, path, body)[0]["status"] == status


ENDLESS_INPUTS = {"x": np.zeros(1, FLOAT32)}
ACTIONS = {
    run_text_model: 8,
    run_image_model: 4,
    run_a_batch_with_a_bad_index: 2,
    run_pipeline: 8,
    stream_pipeline: 3,
    upload_replace_and_delete: 1,
    replace_a_model_in_use: 0.3,
    run_out_of_time: 0.5,
    leave_early: 2,
    send_bad_input: 4,
}


def be_a_client(server, seed, end):
    service, draw, done, longest = Service(server), Draw(seed), Counter(), 0
    # Each action comes once at least, however slow the machine.
    first = [*ACTIONS][seed::CLIENTS]
    while first or time.monotonic() < end:
        action = first.pop() if first else draw.choices([*ACTIONS], [*ACTIONS.values()])[0]
        began = time.monotonic()
        action(service, draw)
        longest = max(longest, time.monotonic() - began)
        done[action.__name__] += 1
        time.sleep(draw.expovariate(1 / MEAN_REST_SECONDS))
    print(f"\nClient {seed}'s longest action took {longest:.1f} s")
    return done, service.statuses


@pytest.fixture
def soaked(tmp_path):
    with capped_service(tmp_path, max_run_bytes="256MiB", warm_up=scale.IS_LONG) as service:
        files = {name: model.SerializeToString() for name, model in MODELS.items()}
        for name, content in (files | {"endless": endless_loop()}).items():
            assert "code" not in service.send("PUT", f"/v1/models/{name}", content)[0]
        yield service


def test_mixed_traffic_is_answered_rightly_in_level_memory(soaked):
    end, samples = time.monotonic() + scale.SOAK_SECONDS, []
    processes = soaked.processes()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(be_a_client, soaked.server, seed, end) for seed in range(CLIENTS)]
        while not all(client.done() for client in clients):
            samples.append([(p.memory_info().rss >> 20, p.num_fds()) for p in processes])
            time.sleep(scale.SOAK_SECONDS / 200)
        for counters in zip(*(client.result() for client in clients), strict=True):
            print(f"\n{sum(counters, Counter())}")
    for name, series in zip(("front end", "engine"), zip(*samples, strict=True), strict=True):
        fifths = np.array_split(np.array(series), 5)
        megabytes, files = np.array([np.median(fifth, 0) for fifth in fifths]).T
        print(f"{name}, by fifths of the run: {megabytes} MiB, {files} open files")
        # Caches are still filling in a short run.
        assert megabytes[-1] <= megabytes[2] * 1.05 + (10 if scale.IS_LONG else 100)
        assert files[-1] <= files[2] + 2 * CLIENTS
    stored = {model["name"] for model in soaked.send("GET", "/v1/models")[0]["models"]}
    assert stored == {*MODELS, "endless"}
