"""Move one launch's inputs and outputs, by the fastest way that the device has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from opmill_ops import pinned
from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, ORDINARY
from opmill_ops.tensors import HostArray, HostValue
from opmill_ops.transfer import to_device, to_host
from opmill_ops.values import Value, arrays_in, dtype_of, map_arrays, mx_dtype

# A GPU can't so much as view float64.
_PINNABLE = {DTYPES[name] for name in ORDINARY if name != "float64"}
# One thread copies a tenth of what the bus can carry, and the GPU waits for it.
_COPY_THREADS, _THREADED_COPY_BYTES = 4, 4 << 20
_copiers = ThreadPoolExecutor(_COPY_THREADS)


class Staging:
    """Copies as MLX makes them, which is all that a CPU or shared memory needs."""

    def __init__(self, on_gpu: bool) -> None:
        self._device = mx.gpu if on_gpu else mx.cpu
        # What must be evaluated before anything is read.
        self.pending: list[mx.array] = []

    def send(self, value: HostValue) -> Value:
        return to_device(value)

    def send_stacked(self, rows: Sequence[HostArray]) -> Value:
        """Arrays of one shape as one tensor, along a new first axis."""
        return to_device(np.stack(rows))

    def fetch(self, value: Value) -> Callable[[], Any]:
        """A function that gives the host's value, once `pending` has been evaluated."""
        ready = map_arrays(self._contiguous, value)
        self.pending += arrays_in([ready])
        return lambda: to_host(ready)

    def _contiguous(self, array: mx.array) -> mx.array:
        return mx.contiguous(array, stream=mx.cpu if array.dtype == mx.float64 else self._device)


class PinnedStaging(Staging):
    """Copies through page-locked memory, for CUDA."""

    def __init__(self, uploads: pinned.Pool, downloads: pinned.Pool) -> None:
        super().__init__(on_gpu=True)
        self._uploads, self._downloads = uploads, downloads
        self._leases: list[HostArray] = []

    def send(self, value: HostValue) -> Value:
        if isinstance(value, np.ndarray) and (sent := self._send([value], value.shape)) is not None:
            return sent
        return super().send(value)

    def send_stacked(self, rows: Sequence[HostArray]) -> Value:
        sent = self._send(rows, (len(rows), *rows[0].shape))
        return super().send_stacked(rows) if sent is None else sent

    def fetch(self, value: Value) -> Callable[[], Any]:
        if isinstance(value, mx.array):
            dtype, shape = dtype_of(value), value.shape
            if (memory := _lease(self._downloads, dtype, value.nbytes)) is not None:
                self.pending.append(pinned.download(value, memory))
                return lambda: memory.view(dtype).reshape(shape)
        return super().fetch(value)

    def _send(self, rows: Sequence[HostArray], shape: tuple[int, ...]) -> mx.array | None:
        first = rows[0]
        if (memory := _lease(self._uploads, first.dtype, len(rows) * first.nbytes)) is None:
            return None
        self._leases.append(memory)
        target = memory.view(first.dtype).reshape(len(rows), *first.shape)
        _copy_rows(target, rows)
        return pinned.upload(memory, shape, mx_dtype(first.dtype))


def _copy_rows(target: HostArray, rows: Sequence[HostArray]) -> None:
    if target.nbytes < _THREADED_COPY_BYTES:
        for index, row in enumerate(rows):
            target[index] = row
        return
    parts = -(-_COPY_THREADS // len(rows))
    targets, sources = (
        [part for row in side for part in np.array_split(row, parts)] for side in (target, rows)
    )
    list(_copiers.map(np.copyto, targets, sources))


def _lease(pool: pinned.Pool, dtype: np.dtype[Any], nbytes: int) -> HostArray | None:
    # MLX keeps up to 8 bytes in memory that both sides reach without a fault.
    return (
        pool.lease(nbytes) if dtype in _PINNABLE and 8 < nbytes <= pinned.MAX_BLOCK_BYTES else None
    )


def staging_factory() -> Callable[[bool], Staging]:
    """For one thread: makes a launch's Staging, given whether it is for the GPU."""
    if not mx.cuda.is_available():
        return Staging
    pools = pinned.Pool(), pinned.Pool()
    return lambda on_gpu: PinnedStaging(*pools) if on_gpu else Staging(on_gpu)
