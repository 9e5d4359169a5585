"""Hold one ONNX node against an oracle: uncompiled, compiled and in a batch."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.support import make_model, model_graph, run_batch, run_graph, run_onnxruntime


def seeded(count):
    """Run a test once for each of this many generators, given as `rng`."""
    return pytest.mark.parametrize(
        "rng", [np.random.default_rng(seed) for seed in range(count)], ids=range(count)
    )


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def sizes(rng, count, most=4):
    return rng.integers(1, most + 1, count).tolist()


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def integers(rng, dtype, *shape):
    """Anywhere in the dtype's range."""
    return rng.integers(0, 2**16, shape).astype(dtype)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)


def onnx_reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


def node_model(op_type, tensors, *, fed=(0,), outputs=("y",), version=23, **attrs):
    """The model and its inputs: the tensors at the `fed` positions. The others are constants."""
    domain, _, name = op_type.rpartition(".")
    names = ["" if tensor is None else f"x{i}" for i, tensor in enumerate(tensors)]
    given = {name: np.asarray(tensor) for name, tensor in zip(names, tensors, strict=True) if name}
    inputs = {names[i]: given.pop(names[i]) for i in fed if i < len(names) and names[i]}
    node = helper.make_node(name, names, outputs, domain=domain, **attrs)
    return make_model([node], inputs, [*filter(None, outputs)], given, version), inputs


def run_node(op_type, tensors, **options):
    model, inputs = node_model(op_type, tensors, **options)
    return list(run_graph(model_graph(model), inputs).values())


def check_node(
    op_type, tensors, *, oracle=run_onnxruntime, tolerance=2e-5, batches=True, **options
):
    """Floats may be off by `tolerance` of the largest, and integers by its whole part."""
    model, inputs = node_model(op_type, tensors, **options)
    graph, expected = model_graph(model), oracle(model, inputs)
    for compiled in (False, True):
        _assert_close(run_graph(graph, inputs, compiled=compiled).values(), expected, tolerance)
    other = {name: np.roll(tensor, 1) for name, tensor in inputs.items()}
    first, second = run_batch(graph, [inputs, other])
    _assert_close(first.outputs.values(), expected, tolerance)
    _assert_close(second.outputs.values(), run_graph(graph, other).values(), tolerance)
    assert first.batch_size == 2 or not batches


def _assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        wanted = theirs.astype(np.float64)
        peak = 1 if "int" in ours.dtype.name else np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(ours.astype(np.float64), wanted, rtol=0, atol=tolerance * peak)
