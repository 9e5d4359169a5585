"""What routes give to the engine and get back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from opmill_ops.dtypes import DType
from opmill_ops.tensors import HostTensor, HostValue

if TYPE_CHECKING:
    from opmill_ops.steps import Step

Device: TypeAlias = Literal["gpu", "cpu"]
ModelKind: TypeAlias = Literal["onnx", "pipeline"]
ModelState: TypeAlias = Literal["loaded", "unloaded", "failed"]


class Gradients(NamedTuple):
    of: str
    wrt: tuple[str, ...]


@dataclass(slots=True)
class RunRequest:
    """A run of the stored `model`, or else of `steps`."""

    inputs: Mapping[str, HostValue]
    steps: Sequence["Step"] = ()
    model: str | None = None
    version: int | None = None
    outputs: Sequence[str] | None = None
    gradients: Gradients | None = None
    device: Literal["auto", "gpu", "cpu"] | None = None
    seed: int | None = None
    timeout_ms: float | None = None
    profile: bool = False
    follows_newest: bool = False
    """The client named no version, so a newer one will do if `version` has been deleted."""


class RunResult(NamedTuple):
    """Its arrays are contiguous and may be read-only."""

    outputs: dict[str, HostValue]
    gradients: dict[str, HostValue] | None
    profile: dict[str, Any] | None
    device: Device
    version: int | None
    batch_size: int
    queue_ms: float
    compile_ms: float
    execute_ms: float


class StreamedStep(NamedTuple):
    step: int
    op: str
    outputs: dict[str, HostValue]
    device: str
    execute_ms: float


class Declared(NamedTuple):
    """An input or output of a model. None stands for what the model leaves open."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False


@dataclass(frozen=True)
class SavedPipeline:
    inputs: Sequence[Declared]
    steps: Sequence["Step"]
    constants: Mapping[str, HostTensor]
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class ModelInfo:
    """One version of a model. `details` is the JSON-able `opmill_ops.model.Model.describe()`."""

    name: str
    version: int
    versions: tuple[int, ...]
    kind: ModelKind
    folder: Path
    """The model's folder in the store, where Triton keeps `config.pbtxt` and label files."""
    needs: tuple[str, ...]
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]
    details: Mapping[str, Any]
    follows_newest: bool = field(default=False, compare=False)
    """It was asked for without a version."""


@dataclass(frozen=True)
class ModelStatus:
    """A model's newest version, as far as it is known without loading it."""

    name: str
    versions: tuple[int, ...]
    size_bytes: int
    state: ModelState
    error: str | None = None
    info: ModelInfo | None = None


class Statistics(NamedTuple):
    """Counts other than `restarts` start again with each engine process."""

    pid: int
    restarts: int
    queue_depth: int
    runs: int
    batches: int
    plan_hits: int
    plan_misses: int
    plans: int
    loaded_models: int
    loaded_bytes: int
    device_active_bytes: int
    device_cache_bytes: int
    device_peak_bytes: int
