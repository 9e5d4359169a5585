"""Names from clients that become paths."""

import re
import unicodedata
from pathlib import PurePosixPath

from opmill_ops.errors import Invalid, quote

MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+-]{0,127}")


def check_model_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise Invalid(
            f"{quote(name)} can't name a model. Use up to 128 ASCII letters, digits and"
            " `_ . + -`, starting with a letter, a digit or `_`.",
            "invalid_name",
        )


def data_file_path(name: str) -> PurePosixPath:
    """Where the external-data file `name` lies inside its version's folder."""
    path = PurePosixPath(name)
    if (
        not name.isprintable()
        or path.is_absolute()
        or ".." in path.parts
        or not 1 <= len(path.parts) <= 8
        or len(name.encode()) > 255
    ):
        raise Invalid(
            f"{quote(name)} can't name an external-data file. Use the location that the model"
            " gives, which must be a relative path of at most 255 bytes with no `..`.",
            "invalid_name",
        )
    return path


def fold(name: str) -> str:
    """Equal for the names that a Mac's disk takes for the same."""
    return unicodedata.normalize("NFD", name).casefold()
