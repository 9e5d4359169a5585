"""A run's result, shown or saved."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import typer

from opmill.cli.text import say, shape_text
from opmill.client import Quantized, Result
from opmill.codec import encode_value
from opmill_ops.errors import Invalid, quote
from opmill_ops.tensors import HostArray


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".npy", ".npz", ".json"):
        raise Invalid(f"Can't tell how to write {path}. End its name in .npy, .npz or .json.")


def as_json(result: Result) -> bytes:
    """As the server would write it."""
    reply = {name: value for name, value in vars(result).items() if value is not None}
    for key in reply.keys() & {"outputs", "gradients"}:
        reply[key] = {name: encode_value(value, "json") for name, value in reply[key].items()}
    return orjson.dumps(reply)


def save(result: Result, path: Path) -> None:
    if (suffix := path.suffix.lower()) == ".json":
        path.write_bytes(as_json(result))
        return
    arrays = {name: _for_numpy(name, value) for name, value in _values(result).items()}
    if suffix == ".npz":
        # np.savez would take an output called `file` for its own argument.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
    else:
        raise Invalid(f"A .npy file holds one array. Use .npz, or --output for one of {[*arrays]}.")


def show(result: Result, *, with_values: bool) -> None:
    for name, value in _values(result).items():
        _show_value(name, value, with_values)
    timing = result.timing
    say(f"{timing['total_ms']:.2f} ms, {timing['execute_ms']:.2f} of it on the {result.device}")


def _values(result: Result) -> dict[str, Any]:
    return result.outputs | {f"gradient of {k}": v for k, v in (result.gradients or {}).items()}


def _show_value(name: str, value: Any, with_values: bool) -> None:
    if isinstance(value, Quantized):
        for part in ("values", "scale", "zero_point"):
            _show_value(f"{name}.{part}", getattr(value, part), with_values)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            _show_value(f"{name}[{index}]", item, with_values)
    elif isinstance(value, np.ndarray):
        say(f"{name}: {value.dtype} {shape_text(value.shape)}")
        if with_values:
            typer.echo(np.array2string(value, threshold=200, max_line_width=100))
    else:
        say(f"{name}: empty")


def _for_numpy(name: str, value: Any) -> HostArray:
    if not isinstance(value, np.ndarray):
        raise Invalid(f"Output {quote(name)} is not a plain tensor. Save it as .json.")
    # NumPy's files have no bfloat16 or narrow types, all of which float32 holds exactly.
    return value if value.dtype.isbuiltin == 1 else value.astype(np.float32)
