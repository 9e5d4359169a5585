"""Attention, its projections and rotary embeddings."""

import math

import numpy as np
import pytest

from opmill_ops.gradients import with_gradients
from opmill_ops.kernels import fused_attention, fused_linear
from tests.ops.passes.blocks import LOWEST, encoder, gelu, heads, layer_norm, linear, tokens
from tests.ops.passes.sketch import Sketch, assert_same
from tests.support import model_graph, run_graph

END = 2**63 - 1
USUAL = (2, 3, 3, 4)


def attention(query, key, value, mask=None, axis=-1, guarded=False, rank=4):
    scores = query @ key.Transpose(perm=[*range(rank - 2), rank - 1, rank - 2]) * 0.5
    weights = (scores if mask is None else mask + scores).Softmax(axis=axis)
    return (weights.IsNaN().Where(0.0, weights) if guarded else weights) @ value


@pytest.mark.parametrize(
    "mask", [None, (), (3,), (3, 1), (3, 3, 3), (2, 1, 1, 3), (1, 3, 3, 3), (5, 1, 1, 1, 3)]
)
def test_any_mask_that_broadcasts(mask):
    s = Sketch()
    y = attention(*(s.random(*USUAL) for _ in range(3)), None if mask is None else s.random(*mask))
    assert s.check(y)["ops"] == {"fused_attention": 1}


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((3, 4), (5, 4), (5, 2)),
        ((2, 3, 4), (2, 5, 4), (5,)),
        ((2, 4, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4)),
        ((1, 2, 3, 4), (2, 2, 5, 4), (1, 2, 5, 6)),
        ((2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 4)),
    ],
)
def test_other_ranks_and_broadcast_operands(query, key, value):
    s = Sketch()
    y = attention(s.random(*query), s.random(*key), s.random(*value), rank=len(key))
    assert s.check(y)["fused"] == {"attention": 1}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("axis", [0, 2, 3])
def test_softmax_keeps_its_axis_and_its_opsets_meaning(opset, axis):
    s = Sketch(opset)
    y = attention(*(s.random(*USUAL) for _ in range(3)), axis=axis)
    assert s.check(y)["fused"] == {"attention": 1}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("low", [LOWEST, -math.inf, -1e4])
def test_a_row_that_sees_no_key(low, guarded):
    s = Sketch()
    keeps = s.input(np.array([[1, 0, 1], [0, 0, 0]], bool).reshape(2, 1, 1, 3))
    y = attention(*(s.random(*USUAL) for _ in range(3)), keeps.Where(0.0, low), guarded=guarded)
    # Beside -10,000, float32 keeps scores to a thousandth.
    assert s.check(y, tolerance=2e-3 if low == -1e4 else 1e-5)["fused"] == {"attention": 1}


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize("mask", [(), (3,), (2, 1, 1, 3), (3, 3, 3)])
def test_the_ways_that_gpus_take(mask, has_kernel, monkeypatch):
    monkeypatch.setattr(fused_attention, "_has_fused_kernel", lambda query: has_kernel)
    for module in (fused_attention, fused_linear):
        monkeypatch.setattr(module, "on_gpu", lambda: True)
    s = Sketch()
    keeps = s.input(np.random.default_rng(1).random(mask) < 0.5)
    y = attention(*(s.random(*USUAL) for _ in range(3)), keeps.Where(0.0, -math.inf), guarded=True)
    s.check(y, y @ s.weight(4, 4) + s.random(*USUAL))


def test_weights_that_are_an_output_stay_right():
    s = Sketch()
    weights = (s.random(*USUAL) @ s.random(*USUAL).Transpose(perm=[0, 1, 3, 2]) / 3.0).Softmax()
    s.check(weights @ s.random(*USUAL), weights)


@pytest.mark.parametrize("factor", [0.0, -2.0, np.full((1,) * 5, 2, np.float32), np.ones(3, "f")])
def test_odd_scales(factor):
    s = Sketch()
    scores = s.random(*USUAL) @ s.random(*USUAL).Transpose(perm=[0, 1, 3, 2]) * factor
    s.check(scores.Softmax() @ s.random(*USUAL))


def test_pytorchs_computed_scale():
    s = Sketch()
    query, key = s.random(*USUAL), s.random(*USUAL).Transpose(perm=[0, 1, 3, 2])
    size = query.Shape().Slice([-1], [END]).Cast(to=1)
    root = (s.constant(np.ones(1, np.float32)) / size.Sqrt()).Cast(to=1).Sqrt()
    y = ((query * root) @ (key * root)).Softmax() @ s.random(*USUAL)
    assert s.check(y)["ops"] == {"fused_attention": 1}


@pytest.mark.parametrize("swaps", [True, False])
def test_pytorchs_transpose_through_a_stack_of_matrices(swaps):
    s = Sketch()
    key = s.random(2, 3, 5, 4)
    bounds = ((-END - 1, -2), (-2, -1), (-1, END))
    leading, rows, columns = (key.Shape().Slice([start], [end]) for start, end in bounds)
    stack = key.Reshape(s.constant([-1]).Concat(rows, columns, axis=0)).Transpose(perm=[0, 2, 1])
    last = (columns, rows) if swaps else (rows, columns)
    ops = s.check(stack.Reshape(leading.Concat(*last, axis=0)))["ops"]
    assert (ops == {"swap_axes": 1}) == swaps


def test_keras_einsums():
    s = Sketch()
    scores = s.random(2, 5, 3, 4).Einsum(s.random(2, 6, 3, 4) * 0.5, equation="aecd,abcd->acbe")
    y = scores.Softmax().Einsum(s.random(2, 5, 3, 7), equation="acbe,aecd->abcd")
    assert s.check(y)["fused"] == {"attention": 1}


def test_an_encoder_layer_is_a_few_nodes():
    s = Sketch()
    ops = s.check(encoder(s, *tokens(s)))["ops"]
    wanted = {"fused_linear": 4, "fused_heads": 3, "fused_attention": 1, "fused_layer_norm": 3}
    assert {name: count for name, count in ops.items() if "fused" in name} == wanted
    assert not {"matmul", "softmax", "mean", "erf", "split"} & ops.keys()


@pytest.mark.parametrize("shape", [[0, 0, 2, 4], [0, 0, 8, 1], [3, 2, 2, 4], [1, -1, 4, 4]])
@pytest.mark.parametrize("widths", [(8, 8, 8), (8, 16)])
def test_projections_merge_whatever_their_heads(shape, widths):
    s = Sketch()
    x = s.random(2, 3, 6)
    parts = [x @ s.weight(6, widths[0]), *(linear(x, 6, width) for width in widths[1:])]
    shapes = [shape if width == 8 else [0, 0, 4, 4] for width in widths]
    ys = [y.Reshape(to).Transpose(perm=[0, 2, 1, 3]) for y, to in zip(parts, shapes, strict=True)]
    described = s.check(*ys, parts[1])
    assert described["ops"]["fused_linear"] == 1
    assert described["weight_bytes"] == 7 * sum(widths) * 4


@pytest.mark.parametrize(
    ("end", "start", "table"),
    [(2, 2, (3, 4)), (2, 2, (3, 1)), (1, 1, (4,)), (-2, -2, (2, 1, 3, 4))],
)
def test_rotary(end, start, table):
    s = Sketch()
    x = s.random(*USUAL)
    turned = x.Slice([start], [END], [3]).Neg().Concat(x.Slice([0], [end], [3]), axis=-1)
    assert s.check(x * s.random(*table) + turned * s.random(*table))["ops"] == {"fused_rotary": 1}


def test_a_backward_slice_is_no_rotary():
    s = Sketch()
    x = s.random(2, 2)
    turned = x.Slice([1], [END], [1]).Neg().Concat(x.Slice([0], [-9], [1], [-1]), axis=-1)
    assert s.check(x * s.random(2) + turned * s.random(2))["fused"] == {}


def test_fused_ops_have_the_gradients_of_what_they_replace():
    s = Sketch()
    x = s.random(2, 5, 8)
    parts = [heads(linear(layer_norm(x), 8, 8), 2, 4) for _ in range(3)]
    mask = s.input(np.tri(5, k=-1, dtype=bool)).Where(0.0, LOWEST)
    context = attention(*parts, mask).Transpose(perm=[0, 2, 1, 3]).Reshape([0, 0, 8])
    y = (gelu(linear(context, 8, 8)) + x).Gather(2, axis=1)
    plain, fused = (
        run_graph(with_gradients(model_graph(s.onnx(y), optimized=on), y.name, [x.name]), s.inputs)
        for on in (False, True)
    )
    assert_same(fused, plain)
