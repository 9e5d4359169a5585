"""What PyTorch's two exporters write is recognized, and gives ONNX Runtime's answer."""

import warnings

import numpy as np
import pytest

from opmill_ops.model import prepare
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.options import ModelOptions
from tests.models.zoo import ZOO
from tests.support import LIMITS, RUNNERS, run_graph, run_onnxruntime

BERT = {"attention": 1, "layer_norm": 3, "projections": 1, "used_rows": 1}
LLAMA = {"attention": 1, "rms_norm": 3, "rotary": 2, "silu": 1, "projections": 1}


def export(family, attention, dynamo, inputs, path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
        attn_implementation=attention,
    )

    class FirstToken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, f"{family}Model")(config)

        def forward(self, input_ids, attention_mask):
            states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
            return states[:, 0] if family == "Bert" else states

    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "opset_version": 14}
    example = tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings(action="ignore"):
        module = FirstToken().eval()
        torch.onnx.export(module, example, path, input_names=[*inputs], dynamo=dynamo, **options)


def check(path, inputs, wanted):
    model = prepare(import_onnx(path, LIMITS), ModelOptions(), RUNNERS[False])
    assert model.describe()["fused"].items() >= wanted.items()
    actual = run_graph(model.graph, inputs).values()
    for found, reference in zip(actual, run_onnxruntime(path, inputs), strict=True):
        np.testing.assert_allclose(found, reference, rtol=0, atol=1e-4 * np.abs(reference).max())


@pytest.mark.parametrize(
    ("family", "attention", "dynamo", "wanted"),
    [
        ("Bert", "sdpa", True, BERT),
        ("Bert", "sdpa", False, BERT),
        ("Bert", "eager", False, BERT),
        ("Llama", "sdpa", False, LLAMA),
        ("Llama", "eager", True, LLAMA),
    ],
)
def test_pytorch(family, attention, dynamo, wanted, tmp_path):
    mask = np.array([[1] * 7, [1] * 4 + [0] * 3, [0] * 7])
    inputs = {"input_ids": np.arange(21).reshape(3, 7), "attention_mask": mask}
    export(family, attention, dynamo, inputs, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", inputs, wanted)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("minilm", {"attention": 6, "gelu": 6, "layer_norm": 13, "projections": 6}),
        ("magika", {"gelu": 2, "channels_last": 1}),
    ],
)
def test_published_models(name, wanted):
    check(ZOO[name].path, ZOO[name].inputs(ZOO[name].sizes[0]), wanted)
