"""Parse a file that claims to be an ONNX model."""

from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from opmill_ops.errors import Unreadable
from opmill_ops.onnx.hollow import HollowFile

# What people upload by mistake, by how it begins.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to fetch the model itself",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint: export the model to ONNX",
    b"\x1f\x8b": "gzipped: unpack it",
    b"\x89HDF": "an HDF5 file, such as a Keras model: export the model to ONNX",
    b"GGUF": "a GGUF file: export the model to ONNX",
    b"<": "a web page: download the model's raw file",
}


def read_model(path: Path) -> tuple[ModelProto, HollowFile]:
    """The model without its large tensors' bytes, and where to get those."""
    content = path.read_bytes()
    file = HollowFile(content)
    try:
        model = ModelProto.FromString(file.skeleton)  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    if model.graph.output and model.opset_import:
        return model, file
    raise Unreadable(f"The file is {_describe(content[:256], model)}.", "unreadable_model")


def _describe(start: bytes, model: ModelProto) -> str:
    if not start:
        return "empty"
    for prefix, description in _LOOKALIKES.items():
        if start.startswith(prefix):
            return description
    if start.isascii() and b"".join(start.split()).decode().isprintable():
        return "text, not an ONNX model, and a saved pipeline's JSON would start with `{`"
    if model.HasField("graph"):
        return "an ONNX model without outputs or an opset: it may be truncated"
    return "not an ONNX model, or is truncated"
