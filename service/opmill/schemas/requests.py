"""What clients send."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, SkipValidation

from opmill.codec import Encoding, Tensor
from opmill.validation import Items, Schema
from opmill_ops.steps import Step

_MOST_TENSORS = 10_000

Version = Annotated[int, Field(ge=0, le=2**63 - 1)]


class Gradients(Schema):
    """Adds `gradients` to the reply: those of the sum of `of`, for each input in `wrt`."""

    of: str
    wrt: Items[str] = Field(min_length=1)


class Run(Schema):
    inputs: dict[str, Tensor | None] = Field(
        default_factory=dict,
        max_length=_MOST_TENSORS,
        description="Tensors by name. A list of tensors is a sequence; null an empty optional.",
    )
    outputs: Items[str] | None = Field(
        None,
        min_length=1,
        description="The values to send back; by default the last step's, or all of a model's.",
    )
    encoding: Encoding | None = Field(
        None, description="Of the reply's tensors; by default base64 if an input came that way."
    )
    device: Literal["auto", "gpu", "cpu"] | None = None
    timeout_ms: float | None = Field(None, gt=0, allow_inf_nan=False)
    seed: int | None = Field(None, ge=0, le=2**64 - 1, description="Makes random ops repeatable.")
    profile: bool = Field(False, description="Time each step or node alone, unfused.")
    gradients: Gradients | None = None

    def reply_encoding(self) -> Encoding:
        return self.encoding or ("base64" if any(map(_is_base64, self.inputs.values())) else "json")


class ModelRun(Run):
    """A run of a stored model."""


class PipelineRun(Run):
    """Inputs, and the steps to take on them."""

    steps: Items[Step] = Field(min_length=1)


class NamedModelRun(Run):
    """A run of a stored model, in a batch."""

    model: str
    version: Version | None = None


class Batch(Schema):
    # Each is validated later, so that it fails alone.
    requests: Items[SkipValidation[PipelineRun | NamedModelRun]]


class DeclaredInput(Schema):
    dtype: str = "float32"
    shape: Items[NonNegativeInt | str | None] | None = Field(
        None, description="A name or null stands for any length. With no shape, any rank goes."
    )


class SavedPipeline(Schema):
    """A pipeline to store as a model."""

    inputs: dict[str, DeclaredInput] = Field(default_factory=dict, max_length=_MOST_TENSORS)
    constants: dict[str, Tensor] = Field(default_factory=dict, max_length=_MOST_TENSORS)
    steps: Items[Step] = Field(min_length=1)
    outputs: Items[str] | None = Field(None, min_length=1)


class VersionQuery(Schema):
    version: Version | None = Field(None, description="One version of the model.")


def _is_base64(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.base64 is not None:
        return tensor is not None
    first = tensor.data[0] if type(tensor.data) is list and tensor.data else None
    return isinstance(first, Mapping) and "base64" in first
