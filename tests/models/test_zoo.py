"""Real models against ONNX Runtime. `OPMILL_TEST_ALL_MODELS=1` adds the large ones."""

import numpy as np
import onnx
import pytest

from opmill_ops.graph import Graph, Port
from opmill_ops.onnx.importer import import_onnx
from tests.models.agreement import (
    CHAOTIC,
    FLOAT_TOLERANCE,
    TOLERANCES,
    assert_agrees,
    check_speech,
    oracle,
    served_graph,
    zoo_params,
)
from tests.models.samples import tokenizer
from tests.models.zoo import onnx_runtime
from tests.support import LIMITS, model_graph, run_batch, run_graph


@pytest.mark.parametrize("model", zoo_params(TOLERANCES))
def test_agrees_uncompiled_compiled_and_batched(model):
    graph, reference = served_graph(model.path), oracle(onnx.load(model.path))
    tolerance = TOLERANCES[model.name]
    for size in model.sizes:
        inputs = model.inputs(size)
        expected = reference(inputs)
        for compiled in (False, True):
            outputs = run_graph(graph, inputs, compiled=compiled)
            assert outputs.keys() == expected.keys()
            assert_agrees(outputs, expected, tolerance, f"at {size}, {compiled=}")
    for size in model.sizes[:2]:
        requests = [model.inputs(size, seed) for seed in (1, 2)]
        for inputs, result in zip(requests, run_batch(graph, requests), strict=True):
            assert_agrees(result.outputs, reference(inputs), tolerance, f"at {size}, batched")


@pytest.mark.parametrize("model", zoo_params(["minilm-int8", *CHAOTIC]))
def test_each_node_agrees_on_onnx_runtimes_own_inputs(model):
    """No error can grow from node to node, so even these models meet the float tolerance."""
    graph, inputs = import_onnx(model.path, LIMITS), model.inputs(model.sizes[0])
    inner = [name for node in graph.nodes for name in node.outputs if name]
    values = inputs | oracle(onnx.load(model.path), exposing=inner, optimized=False)(inputs)
    for node in graph.nodes:
        given = {name: values[name] for name in node.reads if name not in graph.constants}
        results = tuple(Port(name) for name in node.outputs if name)
        alone = Graph(tuple(map(Port, given)), results, (node,), graph.constants).pruned()
        tensors = {n: v for n, v in run_graph(alone, given).items() if not isinstance(v, list)}
        assert_agrees(tensors, values, FLOAT_TOLERANCE, f"in {node.op.name}")


@pytest.mark.parametrize("model", zoo_params(CHAOTIC))
def test_kokoro_speaks_for_as_long(model):
    graph, reference = served_graph(model.path), onnx_runtime(model.path)
    for size in model.sizes:
        inputs = model.inputs(size)
        expected = reference(inputs)["waveform"]
        for compiled in (False, True):
            waveform = run_graph(graph, inputs, compiled=compiled)["waveform"]
            check_speech(waveform, expected, model.name)


@pytest.mark.parametrize("model", zoo_params(["kokoro"]))
def test_kokoro_agrees_once_both_have_the_same_spectrum(model):
    proto = onnx.load(model.path)
    (stft,) = (node for node in proto.graph.node if node.op_type == "STFT")
    source, spectrum = stft.input[0], stft.output[0]
    reference = oracle(proto, exposing=[source, spectrum])
    proto.graph.node.remove(stft)
    proto.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, None))
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(source))
    graph = model_graph(proto)
    for size in model.sizes:
        expected = reference(inputs := model.inputs(size))
        outputs = run_graph(graph, inputs | {spectrum: expected[spectrum]})
        # The source is the sine of a sum over every sample, and its spread is up to 1e-2.
        assert_agrees({source: outputs.pop(source)}, expected, 2e-2)
        assert_agrees(outputs, expected, FLOAT_TOLERANCE)


def generate(run, model, prompt):
    """Twenty greedy tokens, each step fed the cache of the one before."""
    tokens = tokenizer(model.path.parent).encode(prompt).ids
    inputs = model.inputs((1, 1)) | {"input_ids": np.array([tokens])}
    for _ in range(20):
        outputs = run(inputs | {"attention_mask": np.ones((1, len(tokens)), np.int64)})
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        inputs = {name.replace("present", "past_key_values"): v for name, v in outputs.items()}
        inputs["input_ids"] = np.array([tokens[-1:]])
    return tokens[-20:]


@pytest.mark.parametrize("model", zoo_params(["smollm2-int4"]))
def test_generates_the_same_tokens_through_its_cache(model):
    graph, reference = served_graph(model.path), oracle(onnx.load(model.path))
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    for prompt in ("Once upon a time, there was", question):
        tokens = generate(lambda inputs: run_graph(graph, inputs), model, prompt)
        assert tokens == generate(reference, model, prompt)
    assert tokenizer(model.path.parent).decode(tokens).startswith("The capital of France is Paris")
