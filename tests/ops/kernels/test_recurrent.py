"""Recurrent layers, beyond what random nodes show."""

import time
from dataclasses import replace

import numpy as np
import pytest

from opmill_ops.errors import DeadlineExceeded, Invalid
from opmill_ops.runner import Job
from tests.ops.kernels.layer import Draw, Layer
from tests.ops.kernels.random_layers import MAKERS
from tests.support import DEVICE, RUNNERS, model_graph, run_model, run_onnxruntime, run_op


def simple(steps, **attrs):
    d = Draw(0)
    tensors = [d.normal(steps, 2, 3), d.normal(2, 4, 3), d.normal(2, 4, 4) / 8]
    return Layer("RNN", tensors, {"direction": "bidirectional", "hidden_size": 4} | attrs, 14, 2)


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
def test_batch_first_is_the_same(name):
    for layer in map(MAKERS[name], range(5)):
        swapped = [
            t.swapaxes(0, 1) if i in (0, 5, 6) and t is not None else t
            for i, t in enumerate(layer.tensors)
        ]
        other = replace(layer, tensors=swapped, attrs=layer.attrs | {"layout": 1}, opset=14)
        y, *states = run_model(layer.model(), layer.inputs())
        expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
        for got, want in zip(run_model(other.model(), other.inputs()), expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "name", ["Relu", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "Elu", "Softplus"]
)
def test_activations(name):
    layer = simple(
        4, activations=[name] * 2, activation_alpha=[0.5, 0.25], activation_beta=[2.0, 1.5]
    )
    model, inputs = layer.model(), layer.inputs()
    np.testing.assert_allclose(
        run_model(model, inputs)[0], run_onnxruntime(model, inputs)[0], atol=1e-5
    )


@pytest.mark.parametrize("steps", [64, 65, 1000])
def test_long_sequences_in_a_plan(steps):
    model, inputs = simple(steps).model(), simple(steps).inputs()
    actual = run_model(model, inputs, compiled=True)
    np.testing.assert_allclose(actual[0], run_onnxruntime(model, inputs)[0], atol=1e-5)


def test_a_long_sequence_keeps_its_deadline():
    layer = simple(2_000_000)
    with pytest.raises(DeadlineExceeded):
        job = Job(
            model_graph(layer.model()), layer.inputs(), DEVICE, deadline=time.monotonic() + 0.3
        )
        RUNNERS[False].run(job)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range_is_refused(length):
    with pytest.raises(Invalid, match="between 0 and 3"):
        run_op("rnn", *simple(3).tensors, None, np.int32([1, length]), direction="bidirectional")


def test_a_wrong_shape_is_named():
    with pytest.raises(Invalid, match=r"w needs shape \[1, 4, 3\]"):
        run_op("rnn", *simple(3).tensors)
