"""What opmill follows of Triton's `config.pbtxt`. The rest of it only tunes Triton."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from google.protobuf.text_format import ParseError, Tokenizer
from pydantic import AliasGenerator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt
from pydantic.alias_generators import to_camel

from opmill.store.manifest import ONNX_FILE, Damaged
from opmill.validation import validate
from opmill_ops.errors import Invalid, quote

CONFIG_FILE = "config.pbtxt"
_CLOSING = {"{": "}", "<": ">"}

T = TypeVar("T")
# Text format writes a list of one as the item alone.
Repeated = Annotated[
    list[T],
    Field(fail_fast=True),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]
Length = Annotated[int, Field(ge=-1, lt=2**63)]


class _Message(BaseModel):
    # Protobuf's JSON has both spellings of a field.
    model_config = ConfigDict(
        alias_generator=AliasGenerator(validation_alias=to_camel), validate_by_name=True
    )


class Reshape(_Message):
    shape: Repeated[Length] = []


class TensorConfig(_Message):
    """`dims` are what clients see, and `reshape` what the model has. Neither has the batch axis."""

    name: str
    dims: Repeated[Length] = []
    reshape: Reshape | None = None
    format: str = "FORMAT_NONE"
    label_filename: str = ""


class _Latest(_Message):
    num_versions: NonNegativeInt = 1


class _Specific(_Message):
    versions: Repeated[int] = []


class VersionPolicy(_Message):
    latest: _Latest | None = None
    specific: _Specific | None = None

    def allows(self, folder: Path) -> bool:
        version = int(folder.name)
        if self.specific:
            return version in self.specific.versions
        if self.latest:
            names = (other.name for other in folder.parent.iterdir())
            newer = sum(name.isdecimal() and int(name) > version for name in names)
            return newer < self.latest.num_versions
        return True


class TritonConfig(_Message):
    max_batch_size: Annotated[int, Field(ge=0, lt=2**31)] = 0
    input: Repeated[TensorConfig] = []
    output: Repeated[TensorConfig] = []
    default_model_filename: str = ""
    version_policy: VersionPolicy = VersionPolicy()

    @property
    def model_names(self) -> tuple[str, str]:
        """A model with external data may be a folder that has the file's name."""
        name = self.default_model_filename or ONNX_FILE
        return name, f"{name}/{ONNX_FILE}"

    def model_file(self, folder: Path) -> str | None:
        """The ONNX file of this version's folder, if Triton would serve one from it."""
        if not self.version_policy.allows(folder):
            return None
        return next((name for name in self.model_names if is_file_in(folder, name)), None)


def is_file_in(folder: Path, name: str) -> bool:
    path = Path(name)
    return not path.is_absolute() and ".." not in path.parts and (folder / path).is_file()


def read_config(model_folder: Path) -> TritonConfig:
    try:
        return _parse((model_folder / CONFIG_FILE).read_text("utf-8-sig", "replace"))
    except FileNotFoundError:
        return TritonConfig()
    except (ParseError, Invalid, RecursionError) as error:
        name = model_folder.name
        detail = f"The {CONFIG_FILE} of {quote(name)} can't be read: {str(error)[:300]}"
        raise Damaged(detail, model=name) from None


@lru_cache(256)
def _parse(text: str) -> TritonConfig:
    return validate(TritonConfig, _read_message(Tokenizer(text.split("\n")), ""))


def _read_message(tokens: Tokenizer, closing: str) -> dict[str, Any]:
    """Protobuf's own parser needs the whole schema, which only Triton's packages have."""
    fields: dict[str, list[Any]] = {}
    while not tokens.TryConsume(closing):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_read_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_read_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _read_value(tokens: Tokenizer) -> Any:
    token = tokens.token
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if not (token in _CLOSING or token[-1:].isalnum() or token.endswith(".")):
        raise tokens.ParseError("Expected a value.")  # type: ignore[arg-type]
    tokens.NextToken()
    return _read_message(tokens, _CLOSING[token]) if token in _CLOSING else token
