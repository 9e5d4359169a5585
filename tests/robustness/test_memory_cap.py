"""Each limit stops what would not fit, at once and by name, on a server with little to spare."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from tests.robustness import scale
from tests.robustness.endpoints import node
from tests.robustness.service import Service, capped_service
from tests.service.engine.support import adder, endless_loop
from tests.service.server import wait_until
from tests.service.wire import RELU, ok, refused
from tests.support import make_model

X = {"x": np.ones(1, np.float32)}
# 4 GiB when unpacked, which is more than the server may take.
BOMB = gzip.compress(b"{") + gzip.compress(b" " * 2**22) * 1024
GZIPPED = {"content": BOMB, "headers": {"Content-Encoding": "gzip"}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with capped_service(
        tmp_path_factory.mktemp("capped"),
        max_body_bytes="8MiB",
        max_model_bytes="4MiB",
        max_model_files=2,
        max_store_bytes="3MiB",
        max_nodes=5000,
        max_run_bytes="64MiB",
        max_run_seconds=1,
        max_plans=64,
        max_reply_bytes="16MiB",
        max_queue_length=4,
        max_queue_bytes="12MiB",
    ) as started:
        ok(started.server.client.put("/v1/models/endless", content=endless_loop()))
        ok(started.server.client.put("/v1/models/adder", content=adder(1)))
        yield started


def doubling_functions():
    """A small file of 2**30 nodes."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    bodies = [[node("Neg", "x")]]
    for level in range(29):
        call = {"op_type": f"f{level}", "domain": "local"}
        bodies.append([helper.make_node(inputs=[a], outputs=[b], **call) for a, b in ("xt", "ty")])
    functions = [
        helper.make_function("local", f"f{level}", ["x"], ["y"], body, opsets)
        for level, body in enumerate(bodies)
    ]
    top = helper.make_node("f29", ["x"], ["y"], domain="local")
    return make_model([top], X, ["y"], functions=functions).SerializeToString()


def steps(*items):
    return {"json": {"inputs": {"x": [1]}, "steps": items}}


def step(op, **attrs):
    return {"op": op, "attrs": attrs}


RUN, UPLOAD = ("POST", "/v1/run"), ("PUT", "/v1/models/large")
PAST = [
    ("max_body_bytes", RUN, GZIPPED),
    ("max_body_bytes", RUN, {"content": [b" " * 2**20] * 9}),
    ("max_json_depth", RUN, {"content": b'{"inputs":{"x":%b}}' % (b"[" * 10**5 + b"]" * 10**5)}),
    ("max_json_values", RUN, {"content": b'{"steps":[%b{}]}' % (b"{}," * 2_500_000)}),
    ("max_rank", RUN, steps(step("reshape", shape=[1] * 10**5))),
    ("max_steps", RUN, steps(*["neg"] * 10_001)),
    ("max_nodes", RUN, steps(*["neg"] * 5001)),
    ("max_nodes", UPLOAD, {"content": doubling_functions()}),
    ("max_nodes", ("POST", "/v1/check"), {"content": doubling_functions()}),
    ("max_batch_requests", ("POST", "/v1/batch"), {"json": {"requests": [RELU] * 1025}}),
    ("max_model_bytes", UPLOAD, GZIPPED | {"content": gzip.compress(bytes(2**22)) * 1024}),
    ("max_model_files", UPLOAD, {"files": dict.fromkeys(("model", "a.bin", "b.bin"), b"x")}),
    ("max_store_bytes", UPLOAD, {"content": adder(1, 900_000)}),
    ("max_run_bytes", RUN, steps(step("tile", repeats=[2**30]))),
    ("max_run_bytes", RUN, steps(step("expand", shape=[2**15, 2**15]), "sum")),
    ("max_run_bytes", ("POST", "/v1/stream"), steps(step("pad", pads=[2**29, 2**29]))),
    ("max_reply_bytes", RUN, steps(step("tile", repeats=[10**7]))),
    ("max_run_seconds", ("POST", "/v1/models/endless/run"), {"json": {"inputs": {"x": [1]}}}),
]


@pytest.mark.parametrize(("limit", "call", "body"), PAST, ids=[f"{p[0]} {p[1][1]}" for p in PAST])
def test_a_limit_is_named_and_the_next_request_works(service, limit, call, body):
    client = service.server.client
    problem = refused(client.request(*call, **body), 504 if "seconds" in limit else 413)
    assert problem["limit"] == limit
    assert limit in problem["detail"]
    ok(client.post("/v1/run", json=RELU))


def test_limits_hold_on_v2_too(service):
    client = service.server.client
    x = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    for response, status, limit in [
        (client.post("/v2/models/adder/infer", **GZIPPED), 413, "max_body_bytes"),
        (client.post("/v2/models/endless/infer", json=x), 504, "max_run_seconds"),
    ]:
        assert response.status_code == status
        assert limit in response.json()["error"]
    assert client.post("/v2/models/adder/infer", json=x).json()["outputs"][0]["data"] == [2]


@pytest.mark.parametrize(("limit", "size"), [("max_queue_length", 1), ("max_queue_bytes", 2**20)])
def test_a_full_queue_refuses_and_what_it_holds_is_answered(service, limit, size):
    def send(_):
        return Service(service.server).run({"model": "endless", "timeout_ms": 900}, inputs)

    inputs = {"x": np.ones(size, np.float32)}
    with ThreadPoolExecutor(8) as pool:
        refusals = list(pool.map(send, range(8)))
    assert {refusal.status for refusal in refusals} == {429, 504}
    assert all(limit in refusal.detail for refusal in refusals if refusal.status == 429)
    wait_until(lambda: service.server.client.post("/v1/run", json=RELU).is_success)


def test_requests_behind_an_endless_loop_are_answered(service):
    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(Service(service.server).run, {"model": "endless"}, X)
        while not loop.done():
            assert service.run({"model": "adder"}, X)["y"].tolist() == [2]
    assert loop.result().status == 504


def test_memory_levels_off_over_many_lengths_and_growing_inputs(service):
    def resident_after(lengths):
        for length in lengths:
            # The second run makes a plan.
            for _ in range(2):
                y = service.run({"model": "adder"}, {"x": np.ones(length, np.float32)})["y"]
                assert (y.size, y.min(), y.max()) == (length, 2, 2)
        resident = np.array([process.memory_info().rss for process in service.processes()])
        # Freed buffers are kept for reuse, up to a limit far above what this test frees.
        cached = service.metric("device_cache_bytes")
        megabytes = (resident - [0, cached]) / 2**20
        print(f"\nUp to length {length}: {megabytes.round()} MiB, and {cached / 2**20:.0f} cached")
        return megabytes

    stride = 1 if scale.IS_LONG else 15
    level = resident_after(range(1, 2000, stride))
    assert all(resident_after(range(2000, 5001, stride)) < level + 25)
    assert all(
        resident_after(range(10_000, 1_000_000, 20_000 if scale.IS_LONG else 60_000)) < level + 150
    )
