import numpy as np
import pytest

from opmill_ops.errors import Invalid
from tests.ops.kernels.single_node import (
    check_node,
    integers,
    node_model,
    normal,
    pick,
    run_node,
    scales,
    seeded,
    sizes,
)
from tests.support import model_graph, run_batch, run_graph


@seeded(8)
def test_skip_normalizations(rng):
    batch, length = sizes(rng, 2)
    x = normal(rng, batch, length, 12)
    skip = normal(rng, *pick(rng, x.shape, (1, length, 12), (length, 12)))
    scale, (shift, bias) = normal(rng, 12), (pick(rng, None, normal(rng, 12)) for _ in range(2))
    options = {"fed": (0, 1), "outputs": pick(rng, ["y"], ["y", "", "", "sum"])}
    options["epsilon"] = pick(rng, None, 0.1)
    check_node("com.microsoft.SkipLayerNormalization", [x, skip, scale, shift, bias], **options)
    check_node("com.microsoft.SkipSimplifiedLayerNormalization", [x, skip, scale, bias], **options)


@pytest.mark.parametrize("op_type", ["SimplifiedLayerNormalization", "LayerNormalization"])
@pytest.mark.parametrize("axis", [-1, 1])
def test_normalizations_that_onnx_runtime_writes_in_the_default_domain(op_type, axis):
    rng, shape = np.random.default_rng(0), (2, 3, 8)
    check_node(op_type, [normal(rng, *shape), normal(rng, *shape[axis:])], axis=axis, version=14)


def embedding_tensors(rng, batch, length):
    ids, segments, positions = (rng.integers(0, rows, (batch, length), "i") for rows in (9, 2, 6))
    tables = [normal(rng, rows, 8) for rows in (9, 6, 2)]
    mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int32)
    return [ids, segments, *tables, normal(rng, 8), normal(rng, 8), mask, positions]


@seeded(8)
def test_embed_layer_normalization(rng):
    tensors = embedding_tensors(rng, *sizes(rng, 2))
    for position in pick(rng, (8,), (1, 4, 8), (7,), ()):
        tensors[position] = None
    options = {"fed": (0, 1, 7, 8), "outputs": ("y", "lengths", "sum")}
    check_node("com.microsoft.EmbedLayerNormalization", tensors, **options)


@seeded(4)
def test_quantized_embed_layer_normalization(rng):
    tensors, dtype = embedding_tensors(rng, *sizes(rng, 2))[:8], pick(rng, np.uint8, np.int8)
    tensors[2:7] = [integers(rng, dtype, *table.shape) for table in tensors[2:7]]
    tensors += [*scales(rng, 5), *integers(rng, dtype, 5)]
    options = {"fed": (0, 1, 7), "outputs": ("y", "lengths")}
    check_node("com.microsoft.QEmbedLayerNormalization", tensors, **options)


def test_ids_that_broadcast_stay_with_their_request_in_a_batch():
    tensors = embedding_tensors(np.random.default_rng(0), 1, 2)[:7]
    tensors[1] = np.int32([0])
    model, inputs = node_model("com.microsoft.EmbedLayerNormalization", tensors, fed=(0, 1))
    graph, requests = model_graph(model), [inputs, inputs | {"x1": np.int32([1])}]
    for request, result in zip(requests, run_batch(graph, requests), strict=True):
        np.testing.assert_allclose(result.outputs["y"], run_graph(graph, request)["y"], atol=1e-5)


def test_tokens_outside_the_tables_are_refused():
    tensors = embedding_tensors(np.random.default_rng(0), 1, 7)
    with pytest.raises(Invalid, match="up to 6 tokens"):
        run_node("com.microsoft.EmbedLayerNormalization", tensors[:8])
    with pytest.raises(Invalid, match="out of range"):
        run_node("com.microsoft.EmbedLayerNormalization", [tensors[0] + 9, *tensors[1:]])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_activations(activation, parameters):
    rng = np.random.default_rng(0)
    tensors = [normal(rng, 2, 3, 5, 5), normal(rng, 4, 3, 3, 3), normal(rng, 4)]
    attrs = {"activation": activation, "activation_params": parameters or None}
    check_node("com.microsoft.FusedConv", [*tensors, normal(rng, 2, 4, 3, 3)], fed=(0, 3), **attrs)
    tensors = [normal(rng, 2, 3), normal(rng, 4, 3), normal(rng, 4)]
    attrs = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
    check_node("com.microsoft.FusedGemm", tensors, activation=activation, transB=1, **attrs)
