"""BatchNorm folding and the channels-last layout."""

import numpy as np
import pytest

from opmill_ops.kernels import convolving
from tests.ops.passes.blocks import gelu
from tests.ops.passes.sketch import Sketch, assert_same
from tests.support import run_graph, run_onnxruntime


def batch_norm(x, channels=4, **attrs):
    s = x.sketch
    vectors = [s.weight(channels) for _ in range(3)]
    return x.BatchNormalization(*vectors, np.linspace(0.5, 2, channels, dtype="f"), **attrs)


def conv(x, size=3, rank=2, **attrs):
    return x.Conv(x.sketch.weight(4, 4, *[size] * rank), pads=[size // 2] * 2 * rank, **attrs)


@pytest.mark.parametrize("opset", [7, 17])
@pytest.mark.parametrize(
    "layer",
    [
        lambda s: conv(s.random(2, 4, 5, 5)),
        lambda s: s.random(2, 4, 5).Conv(s.weight(4, 2, 3), s.weight(4), group=2),
        lambda s: s.random(2, 3, 5).ConvTranspose(s.weight(3, 4, 2), s.weight(4), strides=[2]),
        lambda s: s.random(2, 4).Gemm(s.weight(4, 4), s.weight(4), alpha=2.0),
        lambda s: s.random(2, 4).Gemm(s.weight(4, 4), s.weight(4), transB=1),
    ],
)
def test_batch_norm_is_folded(layer, opset):
    s = Sketch(opset)
    assert s.check(batch_norm(layer(s), epsilon=0.1))["fused"]["batch_norm"] == 1


@pytest.mark.parametrize(
    "outputs",
    [
        lambda s: [y := conv(s.random(2, 4, 5, 5)), batch_norm(y)],
        lambda s: [batch_norm(conv(s.random(2, 4, 5, 5)), training_mode=1)],
        lambda s: [batch_norm(s.random(2, 4, 5).ConvTranspose(s.weight(4, 2, 2), group=2))],
        lambda s: [batch_norm(s.random(2, 4).Gemm(s.weight(4, 4), s.weight(4), beta=2.0))],
        lambda s: [batch_norm(s.random(4, 4).Gemm(s.weight(4, 4), s.weight(4, 1)))],
        lambda s: [batch_norm(s.random(2, 4, 5).Conv(s.random(4, 4, 3)))],
    ],
)
def test_batch_norm_stays_where_folding_would_be_wrong(outputs):
    s = Sketch()
    assert "batch_norm" not in s.check(*outputs(s))["fused"]


# Each axis has four entries, so that a wrong one would raise no error.
@pytest.mark.parametrize(
    "between",
    [
        lambda x: gelu(x).Clip(0.1, 2.0) * x.Sigmoid(),
        lambda x: x * x.sketch.weight(4) + x.sketch.weight(4, 1, 1) - x.sketch.weight(4, 1, 4, 1),
        lambda x: x.PRelu(x.sketch.weight(4, 1, 1)),
        lambda x: x.MaxPool(kernel_shape=[2, 1]).AveragePool(kernel_shape=[1, 3]),
        lambda x: x * x.GlobalAveragePool() + x.ReduceMean(axes=[1, -1]),
        lambda x: x.Concat(x.Relu(), x.sketch.weight(4, 4, 4, 4), axis=-2),
        lambda x: x.Split(axis=2, results=2)[1].Slice([1], [3], [-1]),
        lambda x: x.Pad([0, 0, 1, 2, 0, 0, 3, 0], mode="edge"),
        lambda x: x.Resize(None, np.array([1, 1, 2, 1.5], "f"), mode="linear"),
        lambda x: batch_norm(x.Relu()).InstanceNormalization(*np.eye(2, 4, dtype="f") + 1),
        lambda x: (conv(conv(x, 1).Relu(), 1) + x).Relu(),
        lambda x: conv(x, 1, strides=[2, 1]),
    ],
)
def test_a_network_changes_layout_only_at_its_ends(between):
    s = Sketch()
    assert s.check(conv(between(conv(s.random(4, 4, 4, 4)))))["ops"]["transpose"] == 2


@pytest.mark.parametrize(
    "after",
    [
        lambda x: x + x.sketch.random(4, 4),
        lambda x: x + x.sketch.weight(4, 1, 4, 1, 4),
        lambda x: x + conv(x.sketch.random(4, 4, 4), rank=1),
        lambda x: x.Concat(x.sketch.random(4, 4, 4, 4), axis=1),
        lambda x: x.ReduceMean(axes=[2], keepdims=0),
        lambda x: x.Slice([1, 2], [3, 4]),
        lambda x: x.Softmax(axis=1).Flatten(),
        lambda x: x.Shape(),
        lambda x: x.MaxPool(kernel_shape=[2, 2], results=2)[1],
        lambda x: x.Conv(x.sketch.weight(4, 4, 1, 1), pads=[1, 0, 0, 0]),
        lambda x: x.Conv(x.sketch.weight(4, 1, 1, 1), group=4),
    ],
)
def test_other_readers_get_onnxs_layout(after):
    s = Sketch()
    y = conv(s.random(4, 4, 4, 4))
    s.check(after(y), y)


def test_tensorflows_transposes_cancel():
    s = Sketch()
    y = conv(s.random(1, 5, 6, 4).Transpose(perm=[0, 3, 1, 2])).Transpose(perm=[0, 2, 3, 1])
    assert s.check(y.Relu())["ops"] == {"conv_channels_last": 1, "relu": 1}


@pytest.mark.parametrize("as_one_gemm", [False, True])
@pytest.mark.parametrize("attrs", [{}, {"strides": [2, 1]}, {"dilations": [1, 2]}])
def test_a_bottleneck_takes_in_its_relus(attrs, as_one_gemm, monkeypatch):
    s = Sketch()
    x = s.random(2, 32, 5, 6).Conv(s.weight(32, 32, 1, 1), s.weight(32)).Relu()
    y = x.Conv(s.weight(40, 32, 3, 3), s.weight(40), pads=[1, 0, 2, 1], **attrs).Relu()
    (expected,) = run_onnxruntime(s.onnx(y), s.inputs)
    monkeypatch.setattr(convolving, "on_cuda", lambda: as_one_gemm)
    assert s.check(y)["ops"] == {"transpose": 2, "fused_linear": 1, "fused_conv": 1}
    assert_same(run_graph(s.prepared(y).graph, s.inputs), {y.name: expected})


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x: [y := conv(x, 1).Relu(), conv(y).Relu()],
        lambda x: [y := conv(conv(x, 1).Relu()), y.Relu()],
        lambda x: [conv(conv(x, 1).Sigmoid()).Relu()],
        lambda x: [conv((conv(x, 1) + conv(x)).Relu()).Relu()],
    ],
)
def test_what_is_nearly_a_bottleneck_stays_right(outputs):
    s = Sketch()
    assert "bottleneck" not in s.check(*outputs(s.random(2, 4, 5, 5)))["fused"]
