"""Write a small ONNX model as Python expressions, and hold its passes against the plain graph."""

import itertools

import numpy as np
from onnx import helper

from opmill_ops.model import prepare
from opmill_ops.options import ModelOptions
from tests.support import DEVICE, RUNNERS, make_model, model_graph, run_batch, run_graph

_serial = itertools.count()


def noise(*shape, dtype="float32"):
    return np.random.default_rng([*shape, len(shape)]).standard_normal(shape).astype(dtype)


class Term:
    __array_ufunc__ = None

    def __init__(self, sketch, name):
        self.sketch, self.name = sketch, name

    def __getattr__(self, op):
        """`x.Relu()` is the ONNX op, with `x` as its first input."""
        return lambda *inputs, **attrs: self.sketch.node(op, self, *inputs, **attrs)

    def __add__(self, other):
        return self.Add(other)

    def __sub__(self, other):
        return self.Sub(other)

    def __mul__(self, other):
        return self.Mul(other)

    def __truediv__(self, other):
        return self.Div(other)

    def __matmul__(self, other):
        return self.MatMul(other)


class Sketch:
    """Python floats become float32 constants, and Python ints and lists int64 ones."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.inputs, self.constants = opset, [], {}, {}
        self._rng = np.random.default_rng(0)
        self._declared = {}

    def input(self, array, name=None, shape=None):
        name = name or f"x{len(self.inputs)}"
        self.inputs[name], self._declared[name] = np.asarray(array), shape
        return Term(self, name)

    def random(self, *shape, dtype="float32"):
        return self.input(self._rng.standard_normal(shape).astype(dtype))

    def weight(self, *shape):
        return self.constant((self._rng.standard_normal(shape) / 4).astype(np.float32))

    def constant(self, value):
        name = f"c{next(_serial)}"
        self.constants[name] = np.float32(value) if type(value) is float else np.asarray(value)
        return Term(self, name)

    def node(self, op, *inputs, results=1, **attrs):
        names = [
            "" if each is None else (each if isinstance(each, Term) else self.constant(each)).name
            for each in inputs
        ]
        outputs = [f"v{next(_serial)}" for _ in range(results)]
        self.nodes.append(helper.make_node(op, names, outputs, **attrs))
        terms = [Term(self, name) for name in outputs]
        return terms[0] if results == 1 else terms

    def branch(self, build):
        """A subgraph without inputs, whose result `build` computes."""
        outer, self.nodes = self.nodes, []
        result = helper.make_empty_tensor_value_info(build().Identity().name)
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "branch", [], [result])

    def onnx(self, *outputs):
        names = [output.name for output in outputs]
        model = make_model(self.nodes, self.inputs, names, self.constants, self.opset)
        for port in model.graph.input:
            dtype = port.type.tensor_type.elem_type
            port.CopyFrom(
                helper.make_tensor_value_info(port.name, dtype, self._declared[port.name])
            )
        return model

    def prepared(self, *outputs, **options):
        graph = model_graph(self.onnx(*outputs), optimized=False)
        return prepare(graph, ModelOptions(**options), RUNNERS[False], DEVICE)

    def check(self, *outputs, tolerance=1e-5):
        """The model's description, once it has answered like the plain graph, in a batch too."""
        plain, model = model_graph(self.onnx(*outputs), optimized=False), self.prepared(*outputs)
        other = {name: x * 2 if x.dtype.kind == "f" else x for name, x in self.inputs.items()}
        requests = [self.inputs, {name: np.asarray(x) for name, x in other.items()}]
        batch = [result.outputs for result in run_batch(model.graph, requests)]
        runs = [
            (self.inputs, run_graph(model.graph, self.inputs)),
            *zip(requests, batch, strict=True),
        ]
        for inputs, actual in runs:
            assert_same(actual, run_graph(plain, inputs), tolerance)
        return model.describe()


def assert_same(actual, wanted, tolerance=1e-5):
    assert list(actual) == list(wanted)
    for name, array in wanted.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        found, array = actual[name].astype(np.float64), array.astype(np.float64)
        peak = np.abs(array[np.isfinite(array)]).max(initial=0)
        np.testing.assert_allclose(found, array, rtol=0, atol=tolerance * peak)
