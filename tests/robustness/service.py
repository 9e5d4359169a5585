"""A server as the fuzzers see it: arrays in, arrays or a refusal out, and never a 5xx."""

import base64
import http.client
import itertools
import json
import resource
import time
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
import orjson
import psutil

from opmill_ops.dtypes import DTYPES
from opmill_ops.tensors import Quantized
from tests.robustness import v2
from tests.robustness.answers import Refusal
from tests.service.server import running_server

# Longer than any limit that these tests set, so a reply that takes this long is a hang.
PATIENCE_SECONDS = 60
KEEP_ALIVE_SECONDS = 2
SPARE_BYTES = 1 << 30

_serial = itertools.count()


class Service:
    def __init__(self, server):
        self.server = server
        self.statuses = Counter()
        self._last_used = self._restarts = 0
        # httpx would take more time than the server does.
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE_SECONDS)

    def exchange(self, method, path, content, headers=()):
        if time.monotonic() - self._last_used > KEEP_ALIVE_SECONDS:
            self._connection.close()
        self._connection.request(method, path, content, dict(headers))
        response = self._connection.getresponse()
        self._last_used = time.monotonic()
        self.statuses[response.status] += 1
        return response

    def send(self, method, path, body=None):
        """The lines of the reply, as JSON."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        return [*map(orjson.loads, self.exchange(method, path, content).read().splitlines())]

    def run(self, program, inputs):
        body = _request(program, inputs)
        path = f"/v1/models/{body.pop('model')}/run" if "model" in body else "/v1/run"
        return self._answer(self.send("POST", path, body)[0])

    def batch(self, program, requests):
        body = {"requests": [_request(program, inputs) for inputs in requests]}
        results = self.send("POST", "/v1/batch", body)[0]["results"]
        self.statuses["batched"] += sum(result.get("batch_size", 1) > 1 for result in results)
        return [self._answer(result) for result in results]

    def stream(self, program, inputs):
        answers = [*map(self._answer, self.send("POST", "/v1/stream", _request(program, inputs)))]
        if isinstance(answers[-1], Refusal):
            return answers[-1]
        return {name: value for answer in answers for name, value in answer.items()}

    def infer(self, program, inputs, *, binary):
        """Run a model through the Open Inference Protocol."""
        content, headers = v2.request(inputs, binary)
        response = self.exchange("POST", f"/v2/models/{program['model']}/infer", content, headers)
        if response.status == 200:
            return v2.outputs(response)
        detail = json.load(response)["error"]
        return self._answer({"status": response.status, "code": "v2", "detail": detail})

    def saved(self, steps, inputs, constants):
        declared = {name: {"dtype": array.dtype.name} for name, array in inputs.items()}
        constants = {name: encode(array) for name, array in constants.items()}
        return self.uploaded({"inputs": declared, "constants": constants, "steps": steps})

    @contextmanager
    def uploaded(self, content, **options):
        """The program that runs the model, or the upload's refusal."""
        name = f"fuzz-{next(_serial)}"
        (reply,) = self.send("PUT", f"/v1/models/{name}?{urlencode(options)}", content)
        if "code" in reply:
            yield self._answer(reply)
            return
        try:
            yield {"model": name}
        finally:
            assert not any("code" in r for r in self.send("DELETE", f"/v1/models/{name}"))

    def metric(self, name):
        lines = self.server.client.get("/metrics").text.splitlines()
        return float(next(line.split()[1] for line in lines if line.startswith(f"opmill_{name} ")))

    def processes(self):
        """The front end and the engine, which is its largest child."""
        front_end = psutil.Process(self.server.process.pid)
        return front_end, max(front_end.children(), key=lambda child: child.memory_info().rss)

    def _has_restarted(self):
        before, self._restarts = self._restarts, self.metric("engine_restarts_total")
        return self._restarts > before

    def _answer(self, reply):
        if "code" in (problem := reply.get("error", reply)):
            refusal = Refusal(problem["status"], problem["code"], problem["detail"])
            is_ours = refusal.status in (500, 503) or refusal.code == "engine_crashed"
            # A hang that only a restart ended.
            is_ours |= refusal.status == 504 and self._has_restarted()
            assert not is_ours, f"{refusal}\n{self.server.log.read_text()[-1500:]}"
            return refusal
        gradients = {f"gradient of {name}": v for name, v in reply.get("gradients", {}).items()}
        return {name: decode(value) for name, value in (reply["outputs"] | gradients).items()}


@contextmanager
def capped_service(folder, **settings):
    """A server on the CPU that can't take much more memory, and whose engine must not restart."""
    with running_server(folder, device="cpu", **settings) as server:
        service = Service(server)
        # MLX starts its threads on first use.
        service.run({"steps": ["relu"]}, {"x": np.ones(1, np.float32)})
        # CUDA maps far more than it uses.
        on_cpu = server.client.get("/v1/device").json()["backend"] == "cpu"
        for process in service.processes() if on_cpu and hasattr(resource, "prlimit") else ():
            cap = process.memory_info().vms + SPARE_BYTES
            process.rlimit(resource.RLIMIT_AS, (cap, cap))
        yield service
        assert service.metric("engine_restarts_total") == 0, server.log.read_text()[-3000:]


def _request(program, inputs):
    return program | {"inputs": {n: encode(v) for n, v in inputs.items()}, "encoding": "base64"}


def encode(value):
    if isinstance(value, Quantized):
        parameters = {"scale": value.scale.tolist(), "zero_point": value.zero_point.tolist()}
        return encode(value.values) | {"quantization": parameters | {"axis": value.axis}}
    if not isinstance(value, np.ndarray):
        return value and [encode(item) for item in value]
    content = base64.b64encode(value.tobytes()).decode()
    return {"dtype": value.dtype.name, "shape": value.shape, "base64": content}


def decode(value):
    if not isinstance(value, dict):
        return value and [decode(item) for item in value]
    content = base64.b64decode(value["base64"])
    array = np.frombuffer(content, DTYPES[value["dtype"]]).reshape(value["shape"])
    if parameters := value.get("quantization"):
        scale, zero_point = np.float32(parameters["scale"]), np.int32(parameters["zero_point"])
        return Quantized(array, np.asarray(scale), np.asarray(zero_point), parameters.get("axis"))
    return array
