"""Activations, norms, softmax and linear layers, and what only looks like them."""

import math

import numpy as np
import pytest

from opmill_ops.errors import Invalid
from tests.ops.passes.blocks import gelu, layer_norm, linear
from tests.ops.passes.sketch import Sketch
from tests.support import run_graph

SLOPE = math.sqrt(2 / math.pi)
ONE_OF_RANK_4 = np.ones((1, 1, 1, 1), np.float32)


def keras_layer_norm(x):
    mean = x.ReduceMean(axes=[-1])
    variance = ((x - mean) * (x - mean)).ReduceMean(axes=[-1])
    gain = (variance + 1e-3).Sqrt().Reciprocal() * x.sketch.weight(5)
    return x * gain + (x.sketch.weight(5) - mean * gain)


def root_mean_square(x, axes=(-1,)):
    return (x.Pow(2.0).ReduceMean(axes=axes) + 1e-6).Sqrt()


def softmax(x, axis, sum_axis):
    weights = (x - x.ReduceMax(axes=[axis])).Exp()
    return weights / weights.ReduceSum([sum_axis])


def log_softmax(x):
    shifted = x - x.ReduceMax(axes=[1])
    return shifted - shifted.Exp().ReduceSum([1]).Log()


FUSED = [
    ("gelu", gelu),
    ("gelu", lambda x: x * 0.5 * ((x * math.sqrt(0.5)).Erf() + 1.0)),
    ("gelu", lambda x: x * (((x / math.sqrt(2)).Erf() + ONE_OF_RANK_4) * 0.5)),
    ("gelu", lambda x: x * 0.5 * (((x + x.Pow(3.0) * 0.044715) * SLOPE).Tanh() + 1.0)),
    ("gelu", lambda x: x * ((((x + x * (x * (x * 0.044715))) * SLOPE).Tanh() + 1.0) * 0.5)),
    ("gelu", lambda x: x * 0.5 * ((x * SLOPE * (x * 0.044715 * x + 1.0)).Tanh() + 1.0)),
    ("silu", lambda x: x.Sigmoid() * x),
    ("layer_norm", lambda x: layer_norm(x) * x.sketch.weight(5) + x.sketch.weight(5)),
    ("layer_norm", lambda x: layer_norm(x, [2], epsilon=0.5)),
    ("layer_norm", lambda x: layer_norm(x, [0]) * x.sketch.weight(5)),
    ("layer_norm", lambda x: layer_norm(x, [1]) * x.sketch.weight(5, 1) + x.sketch.weight(5)),
    ("layer_norm", lambda x: layer_norm(x, [-2, -1]) * x.sketch.weight(2, 1, 1, 5)),
    ("layer_norm", lambda x: (layer_norm(x) + x.sketch.weight(5)) * x.sketch.weight(5)),
    ("layer_norm", lambda x: layer_norm(x, epsilon=ONE_OF_RANK_4)),
    ("layer_norm", lambda x: x.LayerNormalization(x.sketch.weight(5))),
    ("layer_norm", keras_layer_norm),
    ("rms_norm", lambda x: x.sketch.weight(5) * (x * root_mean_square(x).Reciprocal()) + 1.0),
    ("rms_norm", lambda x: x * (x.sketch.constant(1.0) / root_mean_square(x, [1]))),
    ("softmax", lambda x: softmax(x, 1, 1)),
    ("log_softmax", log_softmax),
]
NEAR_MISSES = [
    lambda x: x * ((x / 1.414).Erf() + 1.0) * 0.5,
    lambda x: x * ((x / math.sqrt(2)).Erf() + 1.0) * 0.50001,
    lambda x: x * ((x.Neg() / math.sqrt(2)).Erf() + 1.0) * 0.5,
    lambda x: x * ((x.sketch.constant(math.sqrt(2)) / x).Erf() + 1.0) * 0.5,
    lambda x: x * 0.5 * (((x + x.Pow(3.0) * 0.0447) * SLOPE).Tanh() + 1.0),
    lambda x: x.Abs().Sigmoid() * x,
    lambda x: x / (x.Abs().Pow(2.0).ReduceMean(axes=[-1]) + 1e-6).Sqrt(),
    lambda x: x / (x.Pow(4.0).ReduceMean(axes=[-1]) + 1e-6).Sqrt(),
    lambda x: x / (x.Pow(2.0).ReduceMean(axes=[0], keepdims=0) + 1e-6).Sqrt(),
    lambda x: x / (x.Pow(2.0).ReduceMean(axes=[-1]) + np.arange(5, dtype=np.float32)).Sqrt(),
    lambda x: x / (x.Pow(2 * ONE_OF_RANK_4).ReduceMean(axes=[1]) + 1e-6).Sqrt(),
    lambda x: softmax(x, 1, 2),
]


@pytest.mark.parametrize(("fusion", "build"), FUSED)
def test_spelled_out_forms_are_fused(fusion, build):
    s = Sketch()
    assert s.check(build(s.random(5, 5, 5)))["fused"][fusion] == 1


@pytest.mark.parametrize("build", NEAR_MISSES)
def test_near_misses_are_left_alone(build):
    s = Sketch()
    assert s.check(build(s.random(5, 5, 5)))["fused"] == {}


def test_a_variance_over_another_axis_is_no_layer_norm():
    s = Sketch()
    assert "layer_norm" not in s.check(layer_norm(s.random(4, 4), [1], [0]))["fused"]


def test_float64_keeps_its_precision_and_its_constants():
    s = Sketch()
    x = s.random(3, 8, dtype="float64")
    root, one, half = (np.float64(v) for v in (np.float32(math.sqrt(2)), 1, 0.5))
    y = layer_norm(x * ((x / root).Erf() + one) * half, epsilon=np.float64(1e-5))
    described = s.check(y @ np.eye(8) / np.float64(3), tolerance=1e-12)
    assert described["fused"] == {"layer_norm": 1, "linear": 1}
    assert described["off_gpu"]


def test_inner_values_stay_right_as_outputs_and_in_subgraphs():
    s = Sketch()
    product = s.random(2, 3, 8) @ s.weight(8, 8)
    biased = product + s.weight(8)
    curve = (biased / math.sqrt(2)).Erf()
    normalized = layer_norm(biased * (curve + 1.0) * 0.5)
    branch = s.branch(lambda: normalized + product)
    inner = s.input(np.array(True)).If(then_branch=branch, else_branch=s.branch(lambda: curve))
    s.check(normalized * s.weight(8), curve, inner)


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (0, 4), (2, 0, 4)])
@pytest.mark.parametrize(
    "finish",
    [
        lambda y: gelu(y) + y.sketch.weight(6),
        lambda y: (y * 0.25).Relu(),
        lambda y: (y + y.sketch.random(1, 1, 1, 6)).Relu(),
        lambda y: y + y.sketch.random(1),
    ],
)
def test_a_linear_layer_takes_in_what_follows_it(shape, finish):
    s = Sketch()
    assert s.check(finish(linear(s.random(*shape), 4, 6)))["ops"] == {"fused_linear": 1}


def test_a_residual_may_be_the_input_or_the_product():
    s = Sketch()
    x = s.random(2, 4, 4)
    product = x @ s.weight(4, 4)
    s.check((linear(x, 4, 4) + x).Relu().Relu() + x, product + product)


@pytest.mark.parametrize(("bias", "moves"), [(0.5, 1), (1e7, None)])
def test_a_bias_moves_into_the_residuals_norm_unless_it_would_swamp_it(bias, moves):
    s = Sketch()
    x = layer_norm(s.random(2, 3, 4)) * s.weight(4) + s.weight(4)
    hidden = gelu(linear(x, 4, 8))
    y = hidden @ s.weight(8, 4) + np.full(4, bias, "f") + x
    assert s.check(y, hidden, x @ s.weight(4, 2))["fused"].get("residual") == moves


def test_a_bias_stays_where_the_norm_has_other_uses():
    s = Sketch()
    x = layer_norm(s.random(2, 3, 4)) * s.weight(4) + s.weight(4)
    y = linear(s.random(2, 3, 4), 4, 4) + x
    for other in (x, x.Neg(), linear(s.random(2, 3, 4), 4, 4) + x):
        assert "residual" not in s.check(y, other)["fused"]
    assert "residual" not in s.check(gelu(linear(x, 4, 4)) + x)["fused"]
    s.check(linear(x, 4, 4) + x)


def test_a_linear_layer_refuses_the_wrong_width():
    s = Sketch()
    graph = s.prepared(linear(s.random(2, 4), 4, 6)).graph
    with pytest.raises(Invalid, match="must end in 4"):
        run_graph(graph, {"x0": np.ones((4, 2), np.float32)})


@pytest.mark.parametrize("residual", [(3, 5, 4), (5, 4), (3, 1, 4), (2, 3, 5, 4)])
@pytest.mark.parametrize(("axis", "index"), [(1, 0), (0, 1), (-2, -1), (2, 2), (-1, 3)])
def test_one_row_is_computed_alone(residual, axis, index):
    s = Sketch()
    x = layer_norm(linear(s.random(3, 5, 4), 4, 4) + s.random(*residual))
    y = layer_norm(linear(gelu(linear(x, 4, 8)), 8, 4) + x) * s.weight(4)
    assert s.check(y.Gather(index, axis=axis))["fused"]["used_rows"] == 1


def test_all_rows_are_computed_where_others_need_them():
    s = Sketch()
    y = linear(s.random(3, 5, 4), 4, 4)
    assert "used_rows" not in s.check(y.Gather(0, axis=1), y)["fused"]
    assert "used_rows" not in s.check(y.Gather(0, axis=1), y.Gather(1, axis=1))["fused"]
    assert "used_rows" not in s.check(layer_norm(y, [1]).Gather(0, axis=1))["fused"]
    with pytest.raises(Invalid, match="out of range"):
        run_graph(s.prepared(y.Gather(5, axis=1)).graph, s.inputs)
