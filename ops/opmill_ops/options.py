"""Choices made when a model is uploaded."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Precision: TypeAlias = Literal["float16", "bfloat16", "int8", "int4"]


class ModelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    precision: Precision | None = Field(
        default=None,
        description="Compute in a half type, or keep weights in 8 or 4 bits. "
        "The description reports the deviation from the file's own precision.",
    )
    pad: str | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="A named input dimension to pad into buckets, so that requests of mixed "
        "lengths share batches and plans.",
    )
