"""Small valid ONNX models with inputs, for the mutations to start from."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
from onnx import ModelProto, helper

from opmill_ops.conformance import host_value
from opmill_ops.registry import OPS
from tests.conformance.cases import passing_cases
from tests.ops.examples import example
from tests.ops.kernels.random_layers import MAKERS
from tests.ops.passes.blocks import encoder, gelu, layer_norm, linear, tokens
from tests.ops.passes.sketch import Sketch
from tests.support import make_model

MAX_BYTES = 30_000
MICROSOFT = "com.microsoft"


@dataclass
class Sample:
    name: str
    model: ModelProto
    inputs: dict


def random_sample(draw):
    """A copy, which the caller may change."""
    source = draw.choices([_node_test, _layer, _microsoft_op, _network], [5, 1, 1, 2])[0]
    sample = source(draw)
    model = ModelProto.FromString(sample.model.SerializeToString())
    return Sample(sample.name, model, dict(sample.inputs))


@cache
def _node_tests():
    """In groups, so that an op with hundreds of tests comes no more often than one with few."""
    groups = defaultdict(list)
    for case in passing_cases():
        graph = case.model.graph
        values = [host_value(value) for value in case.data_sets[0][0]]
        if case.model.ByteSize() + sum(getattr(v, "nbytes", 0) for v in values) < MAX_BYTES:
            inputs = dict(zip([port.name for port in graph.input], values, strict=False))
            groups[graph.node[-1].op_type].append(Sample(case.name, case.model, inputs))
    return list(groups.values())


def _node_test(draw):
    return draw.choice(draw.choice(_node_tests()))


def _layer(draw):
    name = draw.choice([*MAKERS])
    layer = MAKERS[name](draw.getrandbits(32))
    return Sample(name, layer.model(), layer.inputs())


def _microsoft_op(draw):
    op, name = draw.choice(
        [(op, name) for op in OPS.values() for name in op.onnx if name.startswith(MICROSOFT)]
    )
    inputs, step = example(op, seed=draw.getrandbits(32))
    sources, attrs = [source or "" for source in step["inputs"]], dict(step["attrs"])
    for position, formal in enumerate(op.onnx_inputs or ()):
        if formal in attrs:
            sources.insert(position, formal)
            inputs[formal] = np.asarray(attrs.pop(formal), np.int32)
    domain, _, op_type = name.rpartition(".")
    node = helper.make_node(op_type, sources, ["y"], domain=domain, **attrs)
    return Sample(name, make_model([node], inputs, ["y"], opset=21), inputs)


def _network(draw):
    sketch, build = Sketch(), draw.choice(NETWORKS)
    model = sketch.onnx(build(sketch))
    return Sample(build.__name__, model, sketch.inputs)


def transformer(s):
    return encoder(s, *tokens(s, length=4), width=16, positions=8).Gather(0, axis=1)


def perceptron(s):
    x = s.random(4, 4, 4)
    hidden = gelu(linear(layer_norm(x) * s.weight(4) + s.weight(4), 4, 4)) + x
    normed = hidden / (hidden.Pow(2.0).ReduceMean(axes=[-1]) + 1e-5).Sqrt() * s.weight(4)
    gate = normed @ s.weight(4, 4)
    return linear(gate * gate.Sigmoid() * (normed @ s.weight(4, 4)), 4, 4).Slice([0], [2], [1])


def attention(s):
    q, k, v = (s.random(4, 4, 4, 4) for _ in range(3))
    turned = s.node("Concat", q.Slice([2], [4], [-1]).Neg(), q.Slice([0], [2], [-1]), axis=-1)
    q = q * s.random(1, 1, 4, 4) + turned * s.random(1, 1, 4, 4)
    scores = q @ k.Transpose(perm=[0, 1, 3, 2]) * 0.5 + s.random(4, 1, 1, 4)
    return (scores.Softmax(axis=-1) @ v).Transpose(perm=[0, 2, 1, 3]).Reshape([4, 4, 16])


def convolutional(s):
    def block(x, size):
        y = x.Conv(s.weight(4, 4, size, size), pads=[size // 2] * 4, strides=[1, 1], group=1)
        return y.BatchNormalization(*(s.weight(4) for _ in range(3)), np.float32([1, 2, 3, 4]))

    x = block(s.random(2, 4, 4, 4), 3).Relu().MaxPool(kernel_shape=[1, 1])
    x = (block(block(x, 1).Clip(0.0, 6.0), 3) + x).Relu() * s.weight(4, 1, 1)
    x = x.Concat(x, axis=2).Resize(None, np.float32([1, 1, 1, 2])).Pad([0, 0, 1, 0, 0, 0, 0, 1])
    x = x.ConvTranspose(s.weight(4, 4, 2, 2)).AveragePool(kernel_shape=[2, 2])
    return x.GlobalAveragePool().Flatten(axis=1).Gemm(s.weight(4, 4), s.weight(4), transB=1)


def shape_arithmetic(s):
    x = s.random(4, 4, 4)
    shape = x.Shape().Gather(0).Unsqueeze([0]).Concat([-1], axis=0)
    y = x.Transpose(perm=[1, 0, 2]).Transpose(perm=[0, 2, 1]).Cast(to=1).Reshape(shape)
    shifted = (y - y.ReduceMax(axes=[1])).Exp()
    return (shifted / shifted.ReduceSum([1])).Einsum(s.weight(16, 4), equation="ij,jk->ik")


NETWORKS = (transformer, perceptron, attention, convolutional, shape_arithmetic)
