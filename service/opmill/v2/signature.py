"""A model's inputs and outputs as Triton would present them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from opmill.engine.messages import Declared, ModelInfo
from opmill.faults import Conflict
from opmill.store.catalog import reading
from opmill.store.triton import TensorConfig, TritonConfig, is_file_in
from opmill_ops.dtypes import DTYPES, ORDINARY, DType
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.tensors import HostArray

DATATYPES: dict[DType | None, str] = {
    DTYPES[name]: name.replace("bfloat", "bf").replace("float", "fp").upper() for name in ORDINARY
}
ANY = -1
# What a model with a batch axis reports when no configuration bounds it.
_NO_BOUND = 2**31 - 1


@dataclass(frozen=True)
class Slot:
    """An input or output. Both of its shapes include the batch axis."""

    port: Declared
    config: TensorConfig | None
    shape: tuple[int, ...]
    """What clients see."""
    inner_shape: tuple[int, ...] | None
    """What the model has, if the configuration reshapes it."""
    folder: Path

    @property
    def datatype(self) -> str:
        return DATATYPES.get(self.port.dtype if self.port.kind == "tensor" else None, "INVALID")

    @cached_property
    def labels(self) -> list[str]:
        if not (name := self.config and self.config.label_filename):
            return []
        with reading(self.port.name):
            if not is_file_in(self.folder, name):
                raise Conflict(f"The label file {quote(name)} is not in the model's folder.")
            text = (self.folder / name).read_text("utf-8-sig", "replace")
        return text.split("\n")

    def to_model(self, array: HostArray) -> HostArray:
        if self.config and not _fits(array.shape, self.shape):
            raise Invalid(f"Its shape must be {list(self.shape)}, not {list(array.shape)}.")
        if self.inner_shape is None:
            return array
        return self._reshape(array, self.shape, self.inner_shape)

    def to_client(self, array: HostArray) -> HostArray:
        if self.inner_shape is None:
            return array
        return self._reshape(array, self.inner_shape, self.shape)

    def describe(self) -> dict[str, Any]:
        return {"name": self.port.name, "datatype": self.datatype, "shape": self.shape}

    def _reshape(self, array: HostArray, old: Sequence[int], new: Sequence[int]) -> HostArray:
        """The open lengths of `old` fill those of `new`, in order."""
        try:
            lengths = [n for n, declared in zip(array.shape, old, strict=True) if declared == ANY]
            return array.reshape([lengths.pop(0) if n == ANY else n for n in new])
        except (ValueError, IndexError):
            raise Conflict(
                f"The model's configuration reshapes {quote(self.port.name)} from {list(old)} to "
                f"{list(new)}, which doesn't fit its shape {list(array.shape)}."
            ) from None


class Signature:
    def __init__(self, model: ModelInfo, config: TritonConfig, folder: Path) -> None:
        """`folder` has the configuration's label files."""
        self.model, self._config = model, config
        inputs, outputs = _pair(model.inputs, config.input), _pair(model.outputs, config.output)
        self.is_batched = config.max_batch_size > 0 or _has_batch_axis(inputs, outputs)
        batch = (ANY,) * self.is_batched
        self.inputs = {port.name: _slot(port, entry, batch, folder) for port, entry in inputs}
        self.outputs = {port.name: _slot(port, entry, batch, folder) for port, entry in outputs}

    def check_batch(self, inputs: Mapping[str, HostArray]) -> None:
        if allowed := self._config.max_batch_size:
            for name, array in inputs.items():
                if array.ndim and len(array) > allowed:
                    raise Invalid(
                        f"Input {quote(name)} is a batch of {len(array):,}, and the model's "
                        f"max_batch_size is {allowed:,}."
                    )

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.model.name,
            "versions": [str(version) for version in self.model.versions],
            "platform": self._platform,
            "inputs": [slot.describe() for slot in self.inputs.values()],
            "outputs": [slot.describe() for slot in self.outputs.values()],
        }

    def configuration(self) -> dict[str, Any]:
        """What is followed of the configuration, completed from the model."""
        config = self._config
        return {
            "name": self.model.name,
            "platform": self._platform,
            "backend": "opmill",
            "max_batch_size": config.max_batch_size or _NO_BOUND * self.is_batched,
            "input": [
                self._entry(slot, "label_filename") | {"optional": slot.port.optional}
                for slot in self.inputs.values()
            ],
            "output": [self._entry(slot, "format") for slot in self.outputs.values()],
            "default_model_filename": config.model_names[0],
            "version_policy": config.version_policy.model_dump(exclude_none=True) or {"all": {}},
        }

    @property
    def _platform(self) -> str:
        # Clients know ONNX models by this name, whatever runs them.
        return "onnxruntime_onnx" if self.model.kind == "onnx" else "opmill_pipeline"

    def _entry(self, slot: Slot, without: str) -> dict[str, Any]:
        config = slot.config or TensorConfig(name=slot.port.name)
        return config.model_dump(exclude={without}, exclude_none=True) | {
            "data_type": f"TYPE_{slot.datatype}",
            "dims": slot.shape[self.is_batched :],
        }


def find_slot(slots: Mapping[str, Slot], name: str, role: str) -> Slot:
    if name not in slots:
        hint = suggest(name, slots) or f" It has {', '.join(map(quote, list(slots)[:20]))}."
        raise Invalid(f"The model has no {role} {quote(name)}.{hint}")
    return slots[name]


_Pairs = list[tuple[Declared, TensorConfig | None]]


def _pair(ports: Mapping[str, Declared], entries: Sequence[TensorConfig]) -> _Pairs:
    by_name = {entry.name: entry for entry in entries}
    return [(port, by_name.get(name)) for name, port in ports.items()]


def _has_batch_axis(inputs: _Pairs, outputs: _Pairs) -> bool:
    """As Triton decides it: every first axis is open, and the configuration leaves it out."""
    for port, entry in inputs + outputs:
        if not port.shape or isinstance(port.shape[0], int):
            return False
        if entry and len(entry.reshape.shape if entry.reshape else entry.dims) >= len(port.shape):
            return False
    return any(len(port.shape or ()) > 1 for port, _ in inputs)


def _slot(port: Declared, entry: TensorConfig | None, batch: tuple[int, ...], folder: Path) -> Slot:
    if entry and entry.dims:
        inner = (*batch, *entry.reshape.shape) if entry.reshape else None
        return Slot(port, entry, (*batch, *entry.dims), inner, folder)
    lengths = (None,) if port.shape is None else port.shape
    return Slot(port, entry, tuple(n if isinstance(n, int) else ANY for n in lengths), None, folder)


def _fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (ANY, length) for length, wanted in zip(shape, declared, strict=True)
    )
