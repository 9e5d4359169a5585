"""Health checks and another model are answered while a large model is uploaded and loaded."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.robustness import scale
from tests.robustness.endpoints import node
from tests.robustness.service import Service
from tests.service.engine.support import ONE, adder
from tests.service.server import running_server
from tests.support import make_model


def write_large_model(path):
    """306 MB: an embedding of 98 MB, and 22 matrices, half of which are transposed at load."""
    weights = {"embedding": np.ones((32_000, 768), np.float32)}
    nodes = [node("Gather", "embedding", "ids", output="y0")]
    for i in range(11):
        weights |= {f"{w}{i}": np.full((768, 3072), i + ord(w), np.float32) for w in "uv"}
        nodes.append(node("MatMul", f"y{i}", f"u{i}", output=f"h{i}"))
        nodes.append(node("Gemm", f"h{i}", f"v{i}", output=f"y{i + 1}", transB=1))
    path.write_bytes(
        make_model(nodes, {"ids": np.int64([0])}, ["y11"], weights).SerializeToString()
    )


@pytest.mark.skipif(not scale.IS_LONG, reason="it is a measurement, for the long run")
def test_others_are_answered_while_a_large_model_loads(tmp_path):
    def ask_for_health(service):
        assert service.send("GET", "/health/ready") == [{"status": "ok"}]

    def run_a_small_model(service):
        assert service.run({"model": "small"}, {"x": ONE})["y"].tolist() == [2]

    def milliseconds(call):
        service, times = Service(server), []
        while not upload.done():
            began = time.perf_counter()
            call(service)
            times.append(1000 * (time.perf_counter() - began))
            time.sleep(0.005)
        return times

    write_large_model(path := tmp_path / "large.onnx")
    calls = (ask_for_health, run_a_small_model)
    with running_server(tmp_path) as server, ThreadPoolExecutor(3) as pool:
        server.client.put("/v1/models/small", content=adder(1)).raise_for_status()
        run_a_small_model(Service(server))
        for _ in range(3):
            with path.open("rb") as file:
                upload = pool.submit(server.client.put, "/v1/models/large", content=file)
                for call, times in zip(calls, pool.map(milliseconds, calls), strict=True):
                    figures = f"median {np.median(times):.1f} ms, longest {max(times):.0f} ms"
                    print(f"\n{call.__name__}: {len(times)} calls, {figures}")
            upload.result().raise_for_status()
