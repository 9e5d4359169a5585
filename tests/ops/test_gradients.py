import io
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import parser

from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Invalid, LimitExceeded
from opmill_ops.gradients import GRADIENT_PREFIX, with_gradients
from opmill_ops.runner import Job, Runner
from tests.support import DEVICE, LIMITS, model_graph, pipeline_graph, run_batch, run_graph

X = np.float32([-1, 0.5, 2])


def gradients(graph, inputs, wrt=("x",), of="output"):
    """The same from a first run, from a compiled plan and from a batch."""
    graph = with_gradients(graph, of, wrt)
    outputs = run_graph(graph, inputs)
    # A GPU would spend seconds on each new fused kernel.
    batched = run_batch(graph, [inputs] * 2, "cpu")[1].outputs
    for again in run_graph(graph, inputs, compiled=True, device="cpu"), batched:
        for name, value in outputs.items():
            np.testing.assert_allclose(again[name].astype(float), value.astype(float), 1e-4, 1e-6)
    return [outputs[GRADIENT_PREFIX + name] for name in wrt]


def gradient(steps, x=X):
    return gradients(pipeline_graph(["x"], steps), {"x": x})[0]


def parsed(text):
    return model_graph(parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'))


def test_gradients_follow_the_outputs():
    graph = with_gradients(pipeline_graph(["x"], ["square"], ["output", "x"]), "output", ["x", "x"])
    outputs = run_graph(graph, {"x": X}, compiled=True)
    assert list(outputs) == ["output", "x", GRADIENT_PREFIX + "x"]
    np.testing.assert_array_equal(list(outputs.values()), [X * X, X, 2 * X])


def test_inputs_constants_and_intermediate_values():
    steps = [
        {"op": "mul", "inputs": ["x", "w"], "outputs": ["hidden"]},
        {"op": "mul", "inputs": ["hidden", "x"], "outputs": ["loss"]},
        "exp",
    ]
    graph = pipeline_graph(["x", "unused"], steps, constants={"w": np.float32([3])})
    wrt = ["x", "w", "hidden", "loss", "unused", "output"]
    found = gradients(graph, {"x": X, "unused": X}, wrt, of="loss")
    expected = [6 * X, [5.25], X, [1] * 3, [0] * 3, [0] * 3]
    assert [array.tolist() for array in found] == [list(values) for values in expected]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_gradient_has_its_values_dtype(dtype):
    x = X.astype(DTYPES[dtype])
    actual = gradient(["relu", "square"], x)
    np.testing.assert_array_equal(actual, np.array([0, 1, 4], x.dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [(name, 0, 1) for name in ("relu", "elu", "celu", "gelu", "silu", "mish", "hard_swish")]
    + [(name, 0, 0) for name in ("sigmoid", "tanh", "erf", "softsign", "hard_sigmoid")]
    + [("softplus", 0, 1), ("log_sigmoid", 1, 0), ("leaky_relu", 0.01, 1), ("selu", 0, 1.050701)],
)
def test_activations_far_from_zero(name, low, high):
    far = np.float32([100, 1e30, np.inf])
    actual = gradient([name], np.concatenate([-far, far]))
    np.testing.assert_allclose(
        actual, [low] * 3 + [high] * 3, 1e-6, 1e-4 * (name == "softsign") + 1e-30
    )


def test_an_infinite_gradient_stays_out_of_the_branch_not_taken():
    assert gradient(["relu", "sqrt"], np.float32([-1, 4])).tolist() == [0, 0.25]
    clip = {"op": "clip", "attrs": {"min": 0}}
    assert gradient([clip, "sqrt"], np.float32([-1, 4])).tolist() == [0, 0.25]
    graph = with_gradients(pipeline_graph(["x"], ["relu", "sqrt"]), "output", ["x"])
    for result in run_batch(graph, [{"x": np.float32([-1, 4])}] * 2):
        assert result.outputs[GRADIENT_PREFIX + "x"].tolist() == [0, 0.25]
    assert gradient(["l2_norm"], np.float32([0, 0])).tolist() == [0, 0]


def test_masks_and_positions_only_choose():
    mask = [{"op": "greater", "inputs": ["x", 0]}, {"op": "where", "inputs": ["_", "x", 0]}]
    assert gradient(mask).tolist() == [0, 1, 1]
    assert gradient(["argmax", {"op": "gather", "inputs": ["x", "_"]}]).tolist() == [0, 0, 1]


def test_a_cast_to_integers_passes_no_gradient():
    there_and_back = [{"op": "cast", "attrs": {"to": to}} for to in ("int32", "float32")]
    assert gradient([*there_and_back, {"op": "add", "inputs": ["_", "x"]}]).tolist() == [1, 1, 1]
    with pytest.raises(Invalid, match="cast has no gradient"):
        gradient(there_and_back)


def test_an_op_without_a_gradient_matters_only_on_the_path():
    steps = ["exp", {"op": "hardmax", "outputs": ["hard"]}, {"op": "mul", "inputs": ["_", "x"]}]
    graph = pipeline_graph(["x"], steps)
    np.testing.assert_array_equal(gradients(graph, {"x": X}, ["hard"]), [X])
    with pytest.raises(Invalid, match="hardmax has no gradient") as refusal:
        gradients(graph, {"x": X})
    assert refusal.value.fields == {"step": 1, "op": "hardmax"}


def test_quantization_is_not_skipped_in_silence():
    graph = parsed("""f(float[3] x) => (float[3] output) <float s = {0.5}> {
        [rounding] q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)  output = Add(x, y) }""")
    with pytest.raises(Invalid, match="quantize_linear has no gradient"):
        gradients(graph, {"x": X})


@pytest.mark.parametrize(
    ("of", "wrt", "message"),
    [
        ("outptu", ["x"], "Did you mean 'output'"),
        ("output", ["nothing"], "no value 'nothing'"),
        ("output", [], "at least one"),
        ("output", ["count"], "'count' is int32"),
        ("count", ["x"], "'count' is int32"),
    ],
)
def test_bad_names_are_refused(of, wrt, message):
    graph = pipeline_graph(["x", "count"], [{"op": "exp", "inputs": ["x"]}])
    with pytest.raises(Invalid, match=message):
        gradients(graph, {"x": X, "count": np.int32([1])}, wrt, of)


def test_guards_still_fail_one_request_alone():
    graph = pipeline_graph(["x", "i"], [{"op": "gather", "inputs": ["x", "i"]}])
    requests = [{"x": X, "i": np.array([index])} for index in (1, 3)]
    good, bad = run_batch(with_gradients(graph, "output", ["x"]), requests)
    assert good.outputs[GRADIENT_PREFIX + "x"].tolist() == [0, 1, 0]
    assert (bad.code, bad.fields["step"]) == ("index_out_of_range", 0)


def test_values_kept_for_the_way_back_count_as_memory():
    graph, inputs = pipeline_graph(["x"], ["tanh"] * 50), {"x": np.ones(1000, np.float32)}
    runner = Runner(replace(LIMITS, max_run_bytes=100_000))
    runner.run(Job(graph, inputs, DEVICE))
    with pytest.raises(LimitExceeded):
        runner.run(Job(with_gradients(graph, "output", ["x"]), inputs, DEVICE))


def test_through_a_branch_and_a_loop():
    graph = parsed("""f(float[3] x, bool flag, int64 turns) => (float[3] output) {
        start = If(flag) <then_branch = a() => (float[3] y) { y = Neg(x) },
                          else_branch = b() => (float[3] z) { z = Hardmax(x) }>
        output = Loop(turns, "", start) <
          body = c(int64 i, bool go, float[3] v) => (bool on, float[3] w) {
            on = Identity(go)  w = Mul(v, x) }> }""")
    inputs = {"x": X, "flag": np.array(True), "turns": np.array(2)}
    np.testing.assert_allclose(gradients(graph, inputs), [-3 * X**2])
    with pytest.raises(Invalid, match="hardmax has no gradient"):
        gradients(graph, inputs | {"flag": np.array(False)})


def test_through_a_stored_model():
    model = parsed("f(float[3] x) => (float[3] y) { y = Sin(x) }")
    steps = [{"op": "model", "attrs": {"name": "sine"}}, "square"]
    graph = pipeline_graph(["x"], steps, models=lambda name, version: model)
    np.testing.assert_allclose(gradients(graph, {"x": X}), [np.sin(2 * X)], 1e-5)


def exported(module, *inputs, **options):
    import torch

    file = io.BytesIO()
    torch.onnx.export(
        module, inputs, file, input_names=["x"], output_names=["output"], dynamo=False
    )
    return model_graph(onnx.load_from_string(file.getvalue()))


def assert_agrees_with_pytorch(module, shape):
    import torch

    x = torch.randn(shape, requires_grad=True)
    module.eval()(x).sum().backward()
    (actual,) = gradients(exported(module, x), {"x": x.detach().numpy()})
    assert np.linalg.norm(actual - x.grad.numpy()) < 1e-4 * x.grad.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["resnet", "bert"])
def test_saliency_agrees_with_pytorch(kind):
    import torch
    import transformers

    class FirstScore(torch.nn.Module):
        def __init__(self, model, argument):
            super().__init__()
            self.model, self.argument = model, argument

        def forward(self, x):
            return self.model(**{self.argument: x}).logits[:, 0]

    torch.manual_seed(0)
    if kind == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[16, 32, 64], depths=[2] * 3
        )
        model = FirstScore(transformers.ResNetForImageClassification(config), "pixel_values")
        assert_agrees_with_pytorch(model, (1, 3, 64, 64))
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 10}
        config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        model = FirstScore(transformers.BertForSequenceClassification(config), "inputs_embeds")
        assert_agrees_with_pytorch(model, (1, 5, 32))
