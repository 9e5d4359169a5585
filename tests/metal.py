"""Hold plans against what MLX's Metal backend refuses, on a machine without it."""

import io
import math
import re
from collections import Counter
from unittest.mock import patch

from opmill_ops import fusion, plan
from opmill_ops.backend import mx
from opmill_ops.registry import ALL_OPS
from opmill_ops.runner import Runner
from tests.support import LIMITS

DECOMPOSITIONS = {"Cholesky", "Eig", "Eigh", "Inverse", "LUF", "QRF", "SVD"}
MAX_INDEX_ARRAYS = 20
MAX_FFT = 2**24
# A kernel has 31 buffers, and strides, shape and rank take three.
MAX_ARRAYS = 28
# MLX can't export these. Metal takes the same dtypes for each as for its stand-in.
STAND_INS = {
    "bitwise_invert": mx.negative,
    "contiguous": lambda array, *_, **__: array,
    "logcumsumexp": mx.cumsum,
}


def refusal(name, inputs, outputs):
    """Why Metal refuses a primitive. Inputs and outputs are (name, shape, dtype)."""
    if any(dtype == mx.float64 for _, _, dtype in inputs + outputs):
        return "float64"
    if "Scatter" in name and outputs[0][2].size == 8:
        return "a scatter of 8-byte elements"
    if name in DECOMPOSITIONS:
        return "a decomposition"
    if name in ("Gather", "Scatter") and len(inputs) - 1 - (name == "Scatter") > MAX_INDEX_ARRAYS:
        return "too many index arrays"
    if name == "FFT" and math.prod(outputs[0][1][-1:]) > MAX_FFT:
        return "too long an FFT"
    return None


def widest_fused_kernel(function, arrays, compile_=mx.compile):
    """The most inputs and outputs that one has. MLX fuses alike on every device."""
    with fusion.fusing(True):
        outputs = compile_(lambda inputs: function(inputs))(arrays)
    mx.export_to_dot(graph := io.StringIO(), *outputs)
    fused = set(re.findall(r'(\d+) \[label ="Compiled', graph.getvalue()))
    edges = re.findall(r"(\S+) -> ([^\s;]+)", graph.getvalue())
    return max(Counter(end for edge in edges for end in edge if end in fused).values(), default=0)


class MetalCheck:
    """Runs "gpu" jobs on the CPU, and looks at each primitive of each plan that they compile.

    What opmill moves to the CPU stream runs between plans, so all that is in one is GPU work.
    """

    def __init__(self, monkeypatch):
        self.runner = Runner(LIMITS, compile_at_once=True)
        self.refusals = []
        self.primitives = 0
        self._is_for_gpu = True
        with fusion.fusing(False):
            pass
        monkeypatch.setattr(mx, "gpu", mx.cpu)
        # The CPU lacks some of the GPUs' kernels for halves, and Metal refuses none of those.
        for op in ALL_OPS.values():
            if op.widen == "cpu":
                monkeypatch.setattr(op, "widen", True)
        for name in ("eval", "async_eval"):
            monkeypatch.setattr(mx, name, self._unmixed(getattr(mx, name)))
        monkeypatch.setattr(mx, "compile", self._inspected)
        monkeypatch.setattr(plan, "fusing", self._fusing)

    def _fusing(self, enabled):
        """Only a GPU's plans are fused. The body of a loop that has left it has CPU plans."""
        self._is_for_gpu = enabled
        return fusion.fusing(False)

    def _unmixed(self, evaluate):
        def checked(*trees):
            arrays = [a for tree in trees for a in (tree if isinstance(tree, list) else [tree])]
            if len({array.dtype == mx.float64 for array in arrays if array is not None}) > 1:
                self.refusals.append("float64 evaluated together with GPU work")
            evaluate(*trees)

        return checked

    def _inspected(self, function):
        if not self._is_for_gpu:
            return function

        def call(arrays):
            results = function(arrays)
            before = self.primitives
            if results:
                # The spare input is for plans that have none.
                with patch.multiple(mx, **STAND_INS):
                    mx.export_function(
                        self._see, lambda _, *a: function(list(a)), mx.array(0), *arrays
                    )
            # A primitive adds at most three buffers.
            is_long = 3 * (self.primitives - before) > MAX_ARRAYS
            if is_long and widest_fused_kernel(function, arrays) > MAX_ARRAYS:
                self.refusals.append("too many buffers in a fused kernel")
            return results

        return call

    def _see(self, record):
        if record["type"] == "primitive":
            self.primitives += 1
            if reason := refusal(record["name"], record["inputs"], record["outputs"]):
                self.refusals.append(f"{record['name']}: {reason}")
