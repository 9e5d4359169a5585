"""Read a model's tensors, from the file itself or from external data beside it."""

import math
import stat
from pathlib import Path, PurePosixPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from opmill_ops.dtypes import DTYPES, ORDINARY, DType
from opmill_ops.errors import Invalid, Unreadable, quote
from opmill_ops.limits import Limits
from opmill_ops.onnx.hollow import HollowFile
from opmill_ops.tensors import HostArray
from opmill_ops.values import extent

# Tied weights may name one range twice. Far more than that is a way to exhaust memory.
MAX_REREADS = 4


def read_dtype(code: int) -> DType:
    if code in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(code)
        if dtype.name in DTYPES:
            return DTYPES[dtype.name]
    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else f"type {code}"
    raise Invalid(f"opmill has no {name} tensors.", "unknown_dtype")


def external_locations(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


class TensorReader:
    def __init__(self, folder: Path, limits: Limits, file: HollowFile | None = None) -> None:
        self._file = file
        self._folder = folder
        self._limits = limits
        self._bytes_read: dict[Path, int] = {}
        self._densified = 0

    def read(self, tensor: TensorProto) -> HostArray:
        dtype = read_dtype(tensor.data_type)
        self._check_shape(tensor.name, list(tensor.dims))
        try:
            if (content := self._bytes_apart(tensor)) is not None:
                if dtype.name in ORDINARY:
                    return np.frombuffer(content, dtype).reshape(tuple(tensor.dims))
                tensor = TensorProto(
                    data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(content)
                )
            return np.asarray(numpy_helper.to_array(tensor), dtype)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
            raise _damaged(tensor.name, "its data doesn't match its shape") from None

    def read_sparse(self, sparse: SparseTensorProto) -> HostArray:
        name, shape = sparse.values.name, list(sparse.dims)
        self._check_shape(name, shape)
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        self._densified += math.prod(shape) * values.itemsize
        self._limits.check("max_run_bytes", self._densified, "Its sparse tensors fill {} bytes")
        dense = np.zeros(shape, values.dtype)
        try:
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError):
            raise _damaged(name, "its indices don't match its shape") from None
        return dense

    def _check_shape(self, name: str, shape: list[int]) -> None:
        self._limits.check("max_rank", len(shape), "A tensor has {} axes")
        if not all(0 <= size < 2**31 for size in shape) or extent(shape) >= 2**40:
            raise _damaged(name, f"its shape is {shape}")

    def _bytes_apart(self, tensor: TensorProto) -> bytes | memoryview | None:
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._read_external(tensor)
        return self._file.raw_data(tensor) if self._file else None

    def _read_external(self, tensor: TensorProto) -> bytes:
        entries = external_locations(tensor)
        path = self._resolve(entries.get("location", ""))
        size = path.stat().st_size
        offset = int(entries.get("offset") or 0)
        length = int(entries.get("length") or size - offset)
        if offset < 0 or length < 0 or offset + length > size:
            raise _damaged(tensor.name, f"it lies past the end of {quote(path.name)}")
        self._bytes_read[path] = self._bytes_read.get(path, 0) + length
        if self._bytes_read[path] > MAX_REREADS * size:
            raise _damaged(tensor.name, f"too many tensors overlap in {quote(path.name)}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def _resolve(self, location: str) -> Path:
        """A plain file within the folder, reached through no link."""
        if not isinstance(location, str):
            location = ""
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or not relative.parts:
            raise Invalid(
                f"External data at {quote(location)} is outside the upload.", "bad_external_data"
            )
        path = self._folder
        try:
            modes = [(path := path / part).lstat().st_mode for part in relative.parts[:64]]
        except (OSError, ValueError):
            raise Invalid(
                f"The model keeps weights in {quote(location)}. Upload it too, as a part with "
                "that name beside the part `model`.",
                "missing_external_data",
            ) from None
        if not (all(map(stat.S_ISDIR, modes[:-1])) and stat.S_ISREG(modes[-1])):
            raise Invalid(
                f"External data at {quote(location)} is a link, or not a file.", "bad_external_data"
            )
        return path


def _damaged(name: object, reason: str) -> Unreadable:
    return Unreadable(f"Tensor {quote(str(name))} is damaged: {reason}.", "unreadable_model")
