"""Real models by name, made on first use, with realistic inputs and ONNX Runtime's answers.

`python -m tests.models.zoo [NAME ...]` fills the cache ahead of time. With `HF_HUB_OFFLINE=1`,
a test of a model that is not in the cache is skipped.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import SkipTest

import numpy as np

from opmill_ops.tensors import HostArray
from tests.models import cache, recipes, samples

Arrays = dict[str, HostArray]
Size = tuple[int, ...]


@dataclass(frozen=True)
class ZooModel:
    name: str
    recipe: Callable[[Path], None]
    sample: Callable[..., Arrays]
    # Arguments for `sample`, cheapest first.
    sizes: tuple[Size, ...]
    # Small models run in CI.
    small: bool = False

    @property
    def path(self) -> Path:
        """The ONNX file, downloaded or made if need be."""
        if os.environ.get("HF_HUB_OFFLINE") == "1" and not (cache.ROOT / self.name).exists():
            raise SkipTest(f"{self.name} is not in {cache.ROOT}, and HF_HUB_OFFLINE is set.")
        return cache.cached_folder(self.name, self.recipe) / "model.onnx"

    @property
    def external_data(self) -> list[Path]:
        return sorted(self.path.parent.glob("*.data"))

    def inputs(self, size: Size, seed: int = 0) -> Arrays:
        return self.sample(self.path.parent, np.random.default_rng([seed, *size]), *size)


def onnx_runtime(path: Path) -> Callable[[Arrays], Arrays]:
    """Load a model into ONNX Runtime on the CPU, as a function from inputs to outputs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _minilm(name: str, recipe: Callable[[Path], None]) -> ZooModel:
    return ZooModel(name, recipe, samples.sentence_inputs, ((1, 9), (3, 24), (2, 128)), small=True)


def _silero(name: str, file: str, sample: Callable[..., Arrays], *sizes: Size) -> ZooModel:
    recipe = partial(recipes.packaged, "silero-vad", f"silero_vad/data/{file}.onnx")
    return ZooModel(name, recipe, sample, sizes, small=True)


def _kokoro(name: str, file: str) -> ZooModel:
    recipe = partial(recipes.published, recipes.KOKORO, file)
    return ZooModel(name, recipe, samples.kokoro_inputs, ((10,), (34,)))


_MODELS = (
    _minilm("minilm", partial(recipes.published, recipes.MINILM, "onnx/model.onnx")),
    _minilm("minilm-int8", partial(recipes.published, recipes.MINILM, "onnx/model_quantized.onnx")),
    _minilm("minilm-fused", recipes.fused_minilm),
    _minilm("minilm-fp16", partial(recipes.fused_minilm, float16=True)),
    _minilm("minilm-4bit", recipes.four_bit_minilm),
    ZooModel("resnet50", recipes.resnet50, samples.image_inputs, ((1,), (3,)), small=True),
    ZooModel("whisper-encoder", recipes.whisper_encoder, samples.whisper_inputs, ((1, 4), (2, 30))),
    ZooModel("smollm2-int4", recipes.smollm2, samples.prompt_inputs, ((1, 1), (1, 12), (2, 40))),
    _silero("silero", "silero_vad", samples.silero_inputs, (1, 16_000), (3, 8_000), (4, 16_000)),
    _silero("silero-op15", "silero_vad_16k_op15", samples.silero_inputs, (1, 16_000), (4, 16_000)),
    _silero(
        "silero-sequence", "silero_vad_16k_sequence", samples.silero_sequence_inputs, (1,), (100,)
    ),
    ZooModel(
        "magika",
        partial(recipes.packaged, "magika", "magika/models/standard_v3_3/model.onnx"),
        samples.file_inputs,
        ((1,), (4,)),
        small=True,
    ),
    ZooModel("piper", recipes.piper, samples.piper_inputs, ((10,), (34,), (90,))),
    _kokoro("kokoro", "onnx/model.onnx"),
    _kokoro("kokoro-int8", "onnx/model_quantized.onnx"),
)
ZOO = {model.name: model for model in _MODELS}

if __name__ == "__main__":
    for name in sys.argv[1:] or ZOO:
        print(ZOO[name].path)
