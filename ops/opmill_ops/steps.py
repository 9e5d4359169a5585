"""A pipeline's step, as clients write it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

# The previous step's first result, or at first the only input.
PREVIOUS = "_"
# The last step's result, unless the step names it.
OUTPUT = "output"

Name = Annotated[str, Field(min_length=1, max_length=1024)]
Source = Name | StrictBool | StrictInt | float | None


class Step(BaseModel):
    """One op applied to named values. A bare string is a step with only an `op`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    op: Name
    inputs: Annotated[list[Source], Field(fail_fast=True)] | None = Field(
        default=None,
        description="Names or numbers; null leaves an optional input out. "
        '`_` is the previous result, and `["_"]` is the default.',
    )
    attrs: dict[str, Any] = Field(default_factory=dict)
    outputs: Annotated[list[Name], Field(fail_fast=True)] | None = Field(
        default=None, description="Names for the results."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"op": value} if isinstance(value, str) else value
