"""The two things in Triton's `config.pbtxt` that decide which files are a model."""

import re
from pathlib import Path
from typing import NamedTuple

from opmill.store.manifest import ONNX_FILE

_FILENAME = re.compile(r"""\bdefault_model_filename\s*:\s*["']([^"'/]+)["']""")
_SPECIFIC = re.compile(r"\bversion_policy\s*:?\s*\{\s*specific\s*:?\s*\{([^}]*)\}")


class TritonConfig(NamedTuple):
    filename: str = ONNX_FILE
    versions: frozenset[int] | None = None

    def model_file(self, folder: Path) -> str | None:
        """The ONNX file of this version's folder, if Triton would serve one from it."""
        if self.versions is not None and int(folder.name) not in self.versions:
            return None
        # A model with external data may be a folder that has the file's name.
        candidates = (self.filename, f"{self.filename}/{ONNX_FILE}")
        return next((name for name in candidates if (folder / name).is_file()), None)


def read_config(model_folder: Path) -> TritonConfig:
    try:
        text = re.sub(r"#.*", "", (model_folder / "config.pbtxt").read_text("utf-8", "replace"))
    except FileNotFoundError:
        return TritonConfig()
    filename, specific = _FILENAME.search(text), _SPECIFIC.search(text)
    return TritonConfig(
        filename[1] if filename else ONNX_FILE,
        frozenset(map(int, re.findall(r"\d+", specific[1]))) if specific else None,
    )
