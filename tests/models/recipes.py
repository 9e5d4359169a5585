"""How each real model is downloaded or made. A recipe fills a folder around `model.onnx`.

Libraries are imported inside the recipes, so that a full cache needs none of them.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download(repository, file, target):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), target)


def published(repository, file, folder):
    download(repository, file, folder / "model.onnx")
    download(repository, "tokenizer.json", folder / "tokenizer.json")


def packaged(package, file, folder):
    shutil.copyfile(distribution(package).locate_file(file), folder / "model.onnx")


def piper(folder):
    download("rhasspy/piper-voices", PIPER_VOICE, folder / "model.onnx")
    download("rhasspy/piper-voices", f"{PIPER_VOICE}.json", folder / "voice.json")


def fused_minilm(folder, *, float16=False):
    from onnxruntime.transformers.optimizer import optimize_model

    published(MINILM, "onnx/model.onnx", folder)
    file = str(folder / "model.onnx")
    model = optimize_model(file, model_type="bert", num_heads=12, hidden_size=384)
    if float16:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(file)


def four_bit_minilm(folder):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    published(MINILM, "onnx/model.onnx", folder)
    file = str(folder / "model.onnx")
    quantizer = MatMulNBitsQuantizer(onnx.load(file), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(file)


def export(module, input_name, input_shape, output_name, folder):
    """Export with PyTorch's defaults, which put the weights in `model.onnx.data`."""
    import torch

    torch.onnx.export(
        module.eval(),
        (torch.zeros(2, *input_shape),),
        folder / "model.onnx",
        input_names=[input_name],
        output_names=[output_name],
        dynamic_shapes=({0: "batch_size"},),
        verbose=False,
    )


def resnet50(folder):
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, "pixel_values", (3, 224, 224), "logits", folder)


def whisper_encoder(folder):
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(encoder, "input_features", (80, 3000), "last_hidden_state", folder)


def smollm2(folder):
    from huggingface_hub import snapshot_download

    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "built")
        options = [
            "-i",
            source,
            "-o",
            built,
            "-c",
            Path(scratch, "cache"),
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
        for file in ("model.onnx", "model.onnx.data", "tokenizer.json"):
            shutil.move(built / file, folder)
