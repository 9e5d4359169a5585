"""What clients get back. These describe replies in OpenAPI; the routes write plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from opmill.codec.decode import Base64, Data, Quantization
from opmill.validation import Schema


class OpenReply(BaseModel):
    model_config = ConfigDict(extra="allow")


class NodeProblem(OpenReply):
    node: str | None = None
    op: str | None = None
    reason: str


class Problem(OpenReply):
    """An RFC 9457 problem. It has those of the optional fields that locate the fault."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable, for programs to act on.")
    detail: str = Field(description="What to change.")
    request_id: str
    field: str | None = None
    input: str | None = None
    step: int | None = None
    node: str | None = None
    op: str | None = None
    limit: str | None = Field(None, description="The setting that the request is past.")
    problems: list[NodeProblem] | None = None


class Failure(Schema):
    error: Problem


class OutputTensor(Schema):
    """It has either `data` or `base64`."""

    dtype: str
    shape: list[int]
    data: Data = None
    base64: Base64 = None
    quantization: Quantization | None = None


Values = dict[str, OutputTensor | list[OutputTensor] | None]


class Timing(Schema):
    decode_ms: float
    queue_ms: float
    compile_ms: float
    execute_ms: float = Field(description="Until the device has finished.")
    encode_ms: float
    total_ms: float = Field(description="From the request's headers to the encoded reply.")


class RunReply(Schema):
    outputs: Values
    gradients: Values | None = None
    profile: dict[str, Any] | None = None
    model: str | None = None
    version: int | None = None
    device: Literal["gpu", "cpu"]
    batch_size: int = Field(description="How many runs were evaluated together, with this one.")
    timing: Timing


class BatchReply(Schema):
    results: list[RunReply | Failure]
    timing: Timing = Field(description="Queue, compile and execute are the longest of any run.")


class StepTiming(Schema):
    execute_ms: float
    encode_ms: float
    total_ms: float = Field(description="Since the request's headers.")


class StreamLine(Schema):
    step: int
    op: str
    outputs: Values
    device: str
    timing: StepTiming


class Port(OpenReply):
    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    kind: Literal["tensor", "sequence"]
    optional: bool


class ModelDescription(OpenReply):
    name: str
    version: int
    versions: list[int]
    kind: Literal["onnx", "pipeline"]
    needs: list[str] = Field(description="The stored models that a pipeline calls.")
    inputs: list[Port]
    outputs: list[Port]
    ops: dict[str, int] = Field(description="How many nodes each op has.")
    fused: dict[str, Any] = Field(description="What was rewritten into faster ops.")
    off_gpu: list[Any] = Field(description="The nodes that run on the CPU even with a GPU.")


class ModelSummary(OpenReply):
    """A model that has been loaded also has the fields of its description."""

    name: str
    versions: list[int]
    size_bytes: int
    state: Literal["loaded", "unloaded", "failed"]
    error: str | None = None


class ModelList(Schema):
    models: list[ModelSummary]


class CheckReply(Schema):
    supported: bool
    problems: list[NodeProblem]


class OpInput(Schema):
    name: str
    dtypes: list[str]
    optional: bool
    variadic: bool


class OpDescription(Schema):
    name: str
    doc: str
    family: str
    aliases: list[str]
    onnx: list[str]
    inputs: list[OpInput]
    attrs: dict[str, Any] = Field(description="A JSON Schema.")


class OpList(Schema):
    ops: list[OpDescription]


class DeviceReply(OpenReply):
    device: Literal["gpu", "cpu"] = Field(description="Where requests run unless they say.")
    limits: dict[str, float | None]


class Health(Schema):
    status: Literal["ok"]
