"""Hold an op that moves elements against ONNX Runtime, in each way that a node can run."""

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import OpmillError
from tests.support import make_model, model_graph, run_batch, run_graph, run_onnxruntime

# What ONNX Runtime has kernels for in all of these ops.
COMMON_DTYPES = [np.float32, np.float64, np.int32, np.int64]


def ints(*values):
    return np.array(values, np.int64)


def random_shape(rng, min_rank=1, max_rank=4, smallest=1):
    return rng.integers(smallest, 5, rng.integers(min_rank, max_rank + 1)).tolist()


def random_tensor(rng, shape, dtype=None):
    """Whole numbers, so that arithmetic is exact and there are ties."""
    return np.asarray(rng.integers(-9, 10, shape)).astype(dtype or rng.choice(COMMON_DTYPES))


def random_axis(rng, rank):
    return int(rng.integers(-rank, rank))


def random_axes(rng, rank):
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return axes - rank * rng.integers(0, 2, len(axes))


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check_model(model, inputs, other=None):
    """The model gives ONNX Runtime's answer alone, and in a batch with a different request."""
    expected = run_onnxruntime(model, inputs)
    graph = model_graph(model)
    assert_same(list(run_graph(graph, inputs).values()), expected)
    other = other or {name: np.array(np.flip(array)) for name, array in inputs.items()}
    requests = [inputs, other, inputs]
    answers = [expected, run_onnxruntime(model, other), expected]
    results = run_batch(graph, requests)
    for result, answer in zip(results, answers, strict=True):
        assert_same(list(result.outputs.values()), answer)
    return results[0].batch_size


def check_node(op_type, *tensors, fed=(0,), opset=23, outputs=1, other=None, **attrs):
    """The tensors at the positions in `fed` are inputs, and the others constants."""
    named = {f"x{i}": np.asarray(tensor) for i, tensor in enumerate(tensors) if tensor is not None}
    inputs = {f"x{i}": named[f"x{i}"] for i in fed}
    constants = {name: array for name, array in named.items() if name not in inputs}
    sources = ["" if tensor is None else f"x{i}" for i, tensor in enumerate(tensors)]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, sources, results, **attrs)
    second = other and {f"x{i}": np.asarray(other[i]) for i in fed}
    return check_model(make_model([node], inputs, results, constants, opset), inputs, second)


def random_subset(rng, count):
    """At least one of the first `count` positions."""
    return rng.permutation(count)[: rng.integers(1, count + 1)].tolist()


def refused(match):
    return pytest.raises(OpmillError, match=match)
