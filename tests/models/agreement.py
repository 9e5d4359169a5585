"""How close each real model must come to ONNX Runtime, and why.

An error is the largest difference over the largest expected value. The spreads are ONNX Runtime
against itself on an x86 CPU, with all graph optimizations and with none.
"""

import os

import numpy as np
import onnx
import pytest

from opmill_ops.model import prepare
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.options import ModelOptions
from tests.models.zoo import ZOO
from tests.support import LIMITS, RUNNERS

FLOAT_TOLERANCE = 1e-4
TOLERANCES = dict.fromkeys(ZOO, FLOAT_TOLERANCE) | {
    # ONNX Runtime keeps activations in float32 on a CPU. Rounding them to float16 moves the
    # output by up to 7e-3.
    "minilm-fp16": 2e-2,
    # One activation that rounds to the next code moves many in later layers. The spread is up to
    # 0.11, so each node is also held to the float tolerance.
    "minilm-int8": 0.15,
    # The vocoder magnifies rounding: the spread is up to 7e-4.
    "piper": 1e-3,
}
# These take the phase of bins that hold only rounding noise, and the waveform's spread is 0.3 to
# 1.2. They are compared node by node, and from the phase on.
CHAOTIC = ("kokoro", "kokoro-int8")
for _name in CHAOTIC:
    del TOLERANCES[_name]


def zoo_params(names):
    """The large models only run on request."""
    skip = pytest.mark.skipif(
        not os.environ.get("OPMILL_TEST_ALL_MODELS"), reason="Set OPMILL_TEST_ALL_MODELS=1."
    )
    # A first run downloads or exports the model too.
    large = [skip, pytest.mark.timeout(1800)]
    return [
        pytest.param(ZOO[name], id=name, marks=[] if ZOO[name].small else large) for name in names
    ]


def served_graph(path):
    return prepare(import_onnx(path, LIMITS), ModelOptions(), RUNNERS[False]).graph


def relative_error(actual, expected):
    """NaN, which is under no tolerance, unless both have the same infinities and no NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    differs = actual != expected
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.abs(actual[differs] - expected[differs]).max(initial=0) / (peak or 1)


def assert_agrees(actual, expected, tolerance, where=""):
    for name, value in actual.items():
        error = relative_error(value, expected[name])
        assert error <= tolerance, f"{name} is off by {error:.2g} {where}"


def check_speech(waveform, expected, name):
    """With 8 bits, one other code can round a phoneme's duration the other way."""
    assert np.isfinite(waveform).all()
    assert waveform.size == pytest.approx(expected.size, rel=0.1 * ("int8" in name))


def oracle(proto, *, exposing=(), optimized=True):
    """ONNX Runtime as a function from inputs to outputs, and to these inner values.

    At `accuracy_level` 4 it would round MatMulNBits' inputs to 8 bits. The level is a minimum,
    and opmill keeps float32, so the oracle is asked for that too.
    """
    import onnxruntime

    model = onnx.ModelProto()
    model.CopyFrom(proto)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    names = list(dict.fromkeys([*(output.name for output in model.graph.output), *exposing]))
    inner = names[len(model.graph.output) :]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    # Without VNNI, its faster 8-bit products saturate on x86.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
