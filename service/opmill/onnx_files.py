"""The files that make up an ONNX model on the user's own disk."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opmill_ops.errors import Invalid, quote


def model_name(path: Path) -> str:
    """`resnet.onnx` is `resnet`, and so are `resnet/model.onnx` and `resnet/1/model.onnx`."""
    words = [path.stem, *reversed(path.absolute().parent.parts[1:])]
    name = next((w for w in words if w not in ("model", "onnx") and not w.isdigit()), "model")
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", name).lstrip(".+-") or "model"


def external_data(path: Path) -> dict[str, Path]:
    """The files that hold its weights, by the names that the model knows them by.

    A file that isn't ONNX has none: the upload says what is wrong with it.
    """
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return {}
    files = {location: path.parent / location for location in _locations(model)}
    # A download cache keeps a model and its data side by side in another folder, behind links.
    folders = (path.parent.resolve(), path.resolve().parent)
    for location, file in files.items():
        if not (file.is_file() and any(map(file.resolve().is_relative_to, folders))):
            raise Invalid(
                f"{quote(path.name)} keeps weights in {quote(location)}, which must be a file in"
                " the model's folder.",
                "missing_external_data",
            )
    return files


def _locations(message: Any) -> Iterator[str]:
    """Tensors may be anywhere: in initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
