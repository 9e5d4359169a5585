"""The headline networks in PyTorch, in true float32."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch
import transformers

from benchmarks.networks import LENGTH_NAME, OUTPUT, Network
from opmill_ops.tensors import HostArray
from tests.models.zoo import Arrays

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.getLogger("torch.onnx").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


class Wrapper(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class FirstToken(Wrapper):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids, attention_mask).last_hidden_state[:, 0]


class Logits(Wrapper):
    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.model(pixel_values).logits


def export(network: Network, folder: Path) -> None:
    torch.manual_seed(0)
    module: Wrapper
    if network.reads_text:
        bert = transformers.BertConfig(**network.config)
        module = FirstToken(transformers.BertModel(bert, add_pooling_layer=False))
    else:
        resnet = transformers.ResNetConfig(**network.config)
        module = Logits(transformers.ResNetForImageClassification(resnet))
    # Biases and norms start as zeros and ones, which an exporter would optimise away.
    for tensor in module.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
    module.model.save_pretrained(folder)

    example = network.inputs(2)
    axes = {0: "batch_size", 1: LENGTH_NAME} if network.reads_text else {0: "batch_size"}
    dynamic = {name: dict(axes) for name in example}
    how: dict[str, Any] = (
        {"dynamo": True, "dynamic_shapes": dynamic, "external_data": False}
        if network.exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": {**dynamic, OUTPUT: {0: "batch_size"}}}
    )
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, example.values())),
        str(folder / "model.onnx"),
        input_names=list(example),
        output_names=[OUTPUT],
        verbose=False,
        **how,
    )


def find_device(choice: str) -> torch.device:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if choice == "gpu" and gpu is None:
        raise RuntimeError("PyTorch finds no GPU.")
    return gpu if gpu is not None and choice != "cpu" else torch.device("cpu")


@cache
def load(network: Network, device: torch.device) -> Wrapper:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    module: Wrapper
    if network.reads_text:
        bert = transformers.BertModel.from_pretrained(network.folder, add_pooling_layer=False)
        module = FirstToken(bert)
    else:
        module = Logits(transformers.ResNetForImageClassification.from_pretrained(network.folder))
    return module.eval().requires_grad_(False).to(device)


def eager(network: Network, choice: str) -> Callable[[Arrays], HostArray]:
    device = find_device(choice)
    module = load(network, device)

    @torch.inference_mode()
    def run(inputs: Arrays) -> Any:
        tensors = {name: torch.from_numpy(value).to(device) for name, value in inputs.items()}
        return module(**tensors).cpu().numpy()

    return run


def cuda_graph(network: Network, choice: str, example: Arrays) -> Callable[[Arrays], HostArray]:
    """Capture the network at the shapes of `example`."""
    device = find_device(choice)
    if device.type != "cuda":
        raise SkipTest("CUDA graphs need an NVIDIA GPU.")
    module = load(network, device)
    # Ones, so that a replay that missed its inputs gives a wrong answer.
    slots = {
        name: torch.ones_like(torch.from_numpy(value), device=device)
        for name, value in example.items()
    }

    def forward() -> Any:
        if not network.reads_text:
            return module(**slots)
        # transformers inspects a 2-D mask on the host, which a capture forbids.
        return module(slots["input_ids"], slots["attention_mask"][:, None, None, :].bool())

    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            forward()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def run(inputs: Arrays) -> Any:
        for name, value in inputs.items():
            slots[name].copy_(torch.from_numpy(value))
        graph.replay()
        return output.cpu().numpy()

    return run
