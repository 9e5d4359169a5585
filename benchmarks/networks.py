"""The three headline networks, with random weights, as ordinary ONNX exports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.options import Options
from tests.models.cache import ROOT, cached_folder
from tests.models.zoo import Arrays

OUTPUT = "output"
LENGTH_NAME = "sequence_length"
TOKENS = 128
VOCABULARY = 30_522

# Changes to transformers' default configurations, which are BERT-base and ResNet-50.
_CONFIGS: dict[str, dict[str, Any]] = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert-base": {},
    "resnet50": {"num_labels": 1000},
}
_TINY_TEXT = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 96}
_TINY_IMAGE = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
NAMES = tuple(_CONFIGS)


@dataclass(frozen=True)
class Network:
    name: str
    exporter: str
    tiny: bool

    @property
    def reads_text(self) -> bool:
        return self.name != "resnet50"

    @property
    def config(self) -> dict[str, Any]:
        smaller = _TINY_TEXT if self.reads_text else _TINY_IMAGE
        return _CONFIGS[self.name] | (smaller if self.tiny else {})

    @property
    def folder(self) -> Path:
        """Where `export` leaves `model.onnx` and the same weights for PyTorch."""
        return ROOT / "random" / f"{self.name}-{self.exporter}{'-tiny' * self.tiny}"

    @property
    def path(self) -> Path:
        return self.folder / "model.onnx"

    def export(self) -> None:
        """Fill `folder` if need be. That imports PyTorch, so call it in a worker."""
        cached_folder(str(self.folder.relative_to(ROOT)), self._write)

    def _write(self, folder: Path) -> None:
        from benchmarks.peers.pytorch import export

        export(self, folder)

    def inputs(self, batch: int, length: int = TOKENS, seed: int = 0) -> Arrays:
        rng = np.random.default_rng([seed, batch, length])
        if self.reads_text:
            ids = rng.integers(VOCABULARY, size=(batch, length))
            return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        side = 32 if self.tiny else 224
        return {"pixel_values": rng.standard_normal((batch, 3, side, side), np.float32)}


def chosen_networks(options: Options) -> list[Network]:
    return [Network(name, options.exporter, options.tiny) for name in options.chosen_models(NAMES)]
