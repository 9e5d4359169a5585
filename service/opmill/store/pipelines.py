"""Saved pipelines on disk: a JSON file, and the bytes of its constants in another."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opmill.engine.messages import Declared, SavedPipeline
from opmill.store.manifest import PIPELINE_FILE, Reference
from opmill.store.upload import Upload
from opmill_ops.dtypes import DTYPES
from opmill_ops.steps import Step
from opmill_ops.tensors import HostArray, HostTensor, Quantized

CONSTANTS_FILE = "constants.bin"
_ALIGNMENT = 64
_QUANTIZED_PARTS = ("values", "scale", "zero_point")


def called_models(steps: Sequence[Step]) -> tuple[Reference, ...]:
    """The stored models that `steps` call. Malformed calls are for the pipeline's check to name."""
    calls: dict[Reference, None] = {}
    for step in steps:
        if step.op == "model":
            name, version = step.attrs.get("name"), step.attrs.get("version")
            if isinstance(name, str) and isinstance(version, int | None):
                calls[Reference(name, version)] = None
    return tuple(calls)


def write_pipeline(upload: Upload, pipeline: SavedPipeline) -> None:
    def put(tensor: HostTensor) -> dict[str, Any]:
        if isinstance(tensor, Quantized):
            parts = {part: put(getattr(tensor, part)) for part in _QUANTIZED_PARTS}
            return {**parts, "axis": tensor.axis}
        upload.write(bytes(-upload.size % _ALIGNMENT))
        place = {"dtype": tensor.dtype.name, "shape": tensor.shape, "offset": upload.size}
        upload.write(tensor.tobytes())
        return place

    with upload.in_use:
        upload.begin(CONSTANTS_FILE)
        document = {
            "inputs": [
                port._asdict() | {"dtype": None if port.dtype is None else port.dtype.name}
                for port in pipeline.inputs
            ],
            "constants": {name: put(tensor) for name, tensor in pipeline.constants.items()},
            "steps": [step.model_dump(exclude_unset=True) for step in pipeline.steps],
            "outputs": pipeline.outputs,
        }
        upload.begin(PIPELINE_FILE)
        upload.write(json.dumps(document).encode())


def read_pipeline(folder: Path) -> SavedPipeline:
    document = json.loads((folder / PIPELINE_FILE).read_bytes())
    data = (folder / CONSTANTS_FILE).read_bytes()

    def array(place: dict[str, Any]) -> HostArray:
        count = math.prod(place["shape"])
        flat = np.frombuffer(data, DTYPES[place["dtype"]], count, place["offset"])
        return flat.reshape(place["shape"])

    def tensor(entry: dict[str, Any]) -> HostTensor:
        if "values" not in entry:
            return array(entry)
        return Quantized(
            **{part: array(entry[part]) for part in _QUANTIZED_PARTS}, axis=entry["axis"]
        )

    def port(entry: dict[str, Any]) -> Declared:
        shape = None if entry["shape"] is None else tuple(entry["shape"])
        return Declared(**entry)._replace(dtype=DTYPES.get(entry["dtype"]), shape=shape)

    return SavedPipeline(
        inputs=[port(entry) for entry in document["inputs"]],
        steps=[Step.model_validate(step) for step in document["steps"]],
        constants={name: tensor(entry) for name, entry in document["constants"].items()},
        outputs=document["outputs"],
    )
