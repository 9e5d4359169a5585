"""The protocol's messages. It lets clients send fields that a server doesn't know."""

from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from opmill.codec.decode import Data
from opmill.validation import Items

_MOST_TENSORS = 10_000
_NO_SHARED_MEMORY = "Not supported: send and receive tensors in the body."


class InputParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = Field(
        None, description="In place of `data`: how many of the bytes after the JSON are its own."
    )
    shared_memory_region: str | None = Field(None, description=_NO_SHARED_MEMORY)


class InferInput(BaseModel):
    name: str
    datatype: str
    shape: Items[NonNegativeInt]
    data: Data = None
    parameters: InputParameters | None = None


class OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: NonNegativeInt = Field(
        0, description="Send this many of the highest values, as `value:index[:label]`."
    )
    shared_memory_region: str | None = Field(None, description=_NO_SHARED_MEMORY)


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class InferParameters(BaseModel):
    binary_data_output: bool = False
    timeout: int = Field(0, ge=0, le=2**64 - 1, description="In microseconds; 0 is none.")
    device: Literal["auto", "gpu", "cpu"] | None = None
    seed: int | None = Field(None, ge=0, le=2**64 - 1)


class InferRequest(BaseModel):
    id: str | None = None
    inputs: Items[InferInput] = Field(max_length=_MOST_TENSORS)
    outputs: Items[RequestedOutput] | None = Field(None, max_length=_MOST_TENSORS)
    parameters: InferParameters | None = None

    @property
    def timeout_ms(self) -> float | None:
        return (self.parameters.timeout / 1000 or None) if self.parameters else None


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class InferOutput(TensorMetadata):
    data: Data = None
    parameters: dict[str, int] | None = None


class InferReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferOutput]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]
    default_model_filename: str
    version_policy: dict[str, Any]


class Duration(BaseModel):
    count: int
    ns: int


class ModelStatistics(BaseModel):
    name: str
    version: str
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]


class StatisticsReply(BaseModel):
    model_stats: list[ModelStatistics]


class IndexRequest(BaseModel):
    ready: bool = Field(False, description="Only the models that are ready.")


class IndexEntry(BaseModel):
    name: str
    version: str | None = None
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class LoadRequest(BaseModel):
    parameters: dict[str, Any] | None = Field(
        None,
        max_length=_MOST_TENSORS,
        description="`config` is a model configuration as a JSON string. "
        "`file:1/model.onnx` and so on are a model's files in base64.",
    )


class InferenceError(BaseModel):
    error: str
