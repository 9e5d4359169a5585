"""What to run and on what, from the command line's arguments and the files that they name."""

import io
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opmill.client import Client, Result
from opmill.client.calls import Steps
from opmill.codec import Tensor, decode_data, decode_value, elements, read_json
from opmill.schemas.requests import PipelineRun
from opmill.validation import validate
from opmill_ops.dtypes import DTYPES, DType
from opmill_ops.errors import Invalid, OpmillError, Unreadable, quote, suggest
from opmill_ops.tensors import HostArray

Ports = Mapping[str, Mapping[str, Any]]

_NUMPY_STARTS = (b"\x93NUMPY", b"PK")
_SCALAR = re.compile(r"-?\d[\d.eE+-]*|true|false|null")


@dataclass
class Task:
    model: str | Steps
    ports: Ports = field(default_factory=dict)
    """The inputs that a stored model declares."""
    inputs: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, client: Client, **options: Any) -> Result:
        given = {name: value for name, value in options.items() if value is not None}
        return client.run(self.model, self.inputs, **self.options | given)


def read_task(client: Client, model: str, version: int | None, sources: Iterable[str]) -> Task:
    """Of two values for one input, the later wins only over a pipeline file's own."""
    if model.lower().endswith(".onnx") and Path(model).is_file():
        raise Invalid(f"{model} is a file. Store it with `opmill push`, and run it by its name.")
    if model.lower().endswith(".json"):
        task = _read_pipeline(Path(model))
        task.options["version"] = version
    else:
        described = client.describe(model, version)
        ports = {port["name"]: port for port in described["inputs"]}
        task = Task(model, ports, options={"version": described["version"]})
    given: dict[str, Any] = {}
    for source in sources:
        try:
            for name, value in _read_source(source, task).items():
                if name in given:
                    raise Invalid(f"Input {quote(name)} is given twice.")
                given[name] = _decode(name, value, task.ports)
        except OpmillError as error:
            raise _blame(source, error) from None
    task.inputs |= given
    return task


def make_up_inputs(ports: Ports, dimensions: Sequence[str]) -> dict[str, HostArray]:
    """`dimensions` are `NAME=LENGTH`."""
    from opmill_ops.graph import Graph, Port
    from opmill_ops.samples import made_up_inputs

    shapes = {name: port["shape"] for name, port in ports.items()}
    known = sorted({n for shape in shapes.values() for n in shape or () if isinstance(n, str)})
    sizes = {}
    for name, _, length in (dimension.rpartition("=") for dimension in dimensions):
        if name not in known or not length.isdecimal():
            hint = suggest(name, known) if name not in known else ""
            raise Invalid(
                f"--dim takes NAME=LENGTH, and the model's names are {known}.{hint}",
            )
        sizes[name] = int(length)
    declared = tuple(
        Port(name, DTYPES.get(p["dtype"]), p["shape"], p["kind"], p["optional"])
        for name, p in ports.items()
    )
    try:
        return made_up_inputs(Graph(declared, (), ()), sizes)
    except Invalid as error:
        raise Invalid(f"Give the inputs, since they can't be made up. {error.detail}") from None


def _read_pipeline(path: Path) -> Task:
    """The body of a `POST /v1/run`, or only its list of steps."""
    try:
        document = read_json(path.read_bytes())
        spec = validate(PipelineRun, {"steps": document} if type(document) is list else document)
        inputs = {name: _decode(name, tensor, {}) for name, tensor in spec.inputs.items()}
    except OpmillError as error:
        raise _blame(str(path), error) from None
    options = spec.model_dump(exclude={"inputs", "encoding"}, exclude_unset=True)
    return Task(options.pop("steps"), {}, inputs, options)


def _read_source(source: str, task: Task) -> Mapping[str, Any]:
    """The values in one argument, by name. A whole request's options go into `task`."""
    name, has_name, rest = source.partition("=")
    if has_name and not _is_json(source) and not _is_file(source):
        if isinstance(value := _load(rest), np.lib.npyio.NpzFile):
            raise Invalid("An .npz file names its own arrays. Leave out NAME=.")
        return {name: value}
    value = _load(source)
    if isinstance(value, np.lib.npyio.NpzFile):
        arrays = _read_numpy(dict, value)
        # What `np.savez(file, x)` calls an array without a name.
        return {_only_name(source, task): arrays["arr_0"]} if [*arrays] == ["arr_0"] else arrays
    if not isinstance(value, dict) or _is_tensor(value, task.ports):
        return {_only_name(source, task): value}
    if isinstance(value.get("inputs"), dict) and not _is_tensor(value["inputs"], task.ports):
        task.options |= {k: v for k, v in value.items() if k not in ("inputs", "encoding")}
        return dict(value["inputs"])
    return value


def _load(source: str) -> Any:
    if source == "-":
        content = sys.stdin.buffer.read()
    elif _is_json(source) and not _is_file(source):
        content = source.encode(errors="replace")
    else:
        content = Path(source).expanduser().read_bytes()
    if content.startswith(_NUMPY_STARTS):
        return _read_numpy(np.load, io.BytesIO(content))
    return read_json(content)


def _read_numpy(read: Any, file: Any) -> Any:
    try:
        return read(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Unreadable(f"NumPy can't read it as arrays of numbers: {error}") from None


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:  # too long for a name
        return False


def _is_json(text: str) -> bool:
    """Whether an argument is a value, and not the name of a file that is missing."""
    text = text.strip()
    return text.startswith(("[", "{")) or _SCALAR.fullmatch(text) is not None


def _is_tensor(document: Mapping[str, Any], ports: Ports) -> bool:
    has_elements = "data" in document or "base64" in document
    is_only_tensor = document.keys() <= Tensor.model_fields.keys()
    return has_elements and is_only_tensor and not document.keys() <= ports.keys()


def _only_name(source: str, task: Task) -> str:
    """The input that a file stands for: the one named like it, or else the only one."""
    names, stem = list(task.ports or task.inputs), Path(source).stem
    if stem in names or not names:
        return stem if _is_file(source) else "x"
    if len(names) > 1:
        raise Invalid(f"Say which input it is, as in {names[0]}=FILE. The inputs are {names}.")
    return names[0]


def _decode(name: str, value: Any, ports: Ports) -> Any:
    port = ports.get(name, {})
    dtype = DTYPES.get(port.get("dtype", ""))
    try:
        if isinstance(value, np.ndarray):
            return _convert(value, dtype)
        tensor = None if value is None else validate(Tensor, value)
        return decode_value(tensor, dtype, sequence=port.get("kind") == "sequence")
    except OpmillError as error:
        error.detail = f"Input {quote(name)}: {error.detail}"
        raise


def _convert(array: HostArray, dtype: DType | None) -> HostArray:
    """NumPy saves float64 and int64 unless told. Values convert as they would from JSON."""
    if array.dtype.kind not in "biuf":
        raise Invalid(f"Save it as real numbers, such as float32, and not as {array.dtype}.")
    if dtype is None or array.dtype == dtype:
        return array
    if dtype in elements.FLOAT_DTYPES:
        return elements.narrow_floats(array.astype(np.float64), dtype)
    numbers = array.astype(np.uint8) if array.dtype.kind == "b" else array
    return decode_data(numbers.ravel().tolist(), dtype, list(array.shape))


def _blame(source: str, error: OpmillError) -> OpmillError:
    where = quote(source) if len(source) > 200 else source
    detail = error.detail.replace("The body is not valid JSON", "Not .npy, .npz or valid JSON")
    error.detail = f"{where}: {detail}"
    return error
