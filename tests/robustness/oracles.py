"""ONNX Runtime and onnx.reference, in their own process: a bad model may crash or hang them."""

import multiprocessing
import os
import resource
import sys
import warnings

import numpy as np
import onnx
import onnx.reference

from tests.robustness.answers import difference

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SECONDS = 2
RANDOM_OPS = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")
MAX_DATA_BYTES = 2 << 30


class Oracles:
    def __init__(self):
        self._process = None

    def verdict(self, content, inputs, answer):
        """Each oracle has faults of its own, so an answer is wrong if both give the same other."""
        first = self.ask(onnxruntime, content, inputs)
        if first is None:
            return "answered"
        if not (problem := difference(answer, first)):
            return "as ONNX Runtime"
        if b"Window" in content and any(np.isnan(value).any() for value in first.values()):
            # ONNX's formula for a symmetric window of one point is 0/0. We give 1, as NumPy does.
            return "unsettled"
        second = self.ask(reference, content, inputs)
        if second is not None and not difference(answer, second):
            return "as onnx.reference only"
        assert second is None or difference(first, second), f"against both oracles: {problem}"
        return "unsettled"

    def ask(self, oracle, content, inputs):
        """The outputs by name, or None if the oracle has none."""
        if self._process is None:
            self._start()
        try:
            self._pipe.send((oracle, content, inputs))
            if self._pipe.poll(SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError):
            pass
        self.close()
        return None

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
        self._process = None

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "onnxruntime", "onnx.reference.ops"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()


def onnxruntime(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Its rewrites would be a second suspect.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def reference(model, inputs):
    outputs = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    return [np.asarray(value) if np.isscalar(value) else value for value in outputs]


def _serve(pipe):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    pipe.send("ready")
    while True:
        oracle, content, inputs = pipe.recv()
        try:
            model = onnx.ModelProto.FromString(content)
            names = [port.name for port in model.graph.output]
            pipe.send(dict(zip(names, oracle(model, inputs), strict=True)))
        except Exception:
            pipe.send(None)
