"""Copy to and from an NVIDIA GPU through page-locked host memory.

MLX's own way is managed memory, which moves by page faults and then lingers in its buffer cache,
where it slows later kernels too. Here a kernel on the plan's stream does the copy, so every MLX
buffer stays on the GPU. Apple silicon shares its memory, and needs none of this.
"""

import ctypes
import weakref
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opmill_ops.backend import mx

MAX_BLOCK_BYTES = 1 << 28
_MAX_IDLE_BYTES = 1 << 29
_MIN_BLOCK_BYTES = 1 << 12
_PORTABLE_AND_MAPPED = 3
_THREADS_PER_GROUP, _MAX_THREADS = 256, 1 << 16

_COPY = """
__device__ void copy_bytes(const uint8_t* from, uint8_t* to, uint64_t size) {
  uint64_t first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  uint64_t words = ((uint64_t)from | (uint64_t)to) % 16 ? 0 : size / 16;
  for (uint64_t i = first; i < words; i += stride) ((uint4*)to)[i] = ((const uint4*)from)[i];
  for (uint64_t i = words * 16 + first; i < size; i += stride) to[i] = from[i];
}
"""
_KERNELS = {
    "upload": (["host", "size"], "copy_bytes((const uint8_t*)host[0], out, size[0]);"),
    "download": (["host", "size", "data"], "copy_bytes(data, (uint8_t*)host[0], size[0]);"),
}


@cache
def _kernel(name: str) -> Any:
    inputs, source = _KERNELS[name]
    return mx.fast.cuda_kernel(f"opmill_{name}", inputs, ["out"], source, _COPY)


@cache
def _driver() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("The CUDA driver has no context for device 0.")
    return driver, context


class Pool:
    """Page-locked blocks for one direction of one stream, which orders their reuse."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    def lease(self, nbytes: int) -> NDArray[np.uint8] | None:
        """Memory that comes back once the array and its views are gone; None if there is none."""
        size = max(_MIN_BLOCK_BYTES, 1 << (nbytes - 1).bit_length())
        idle = self._idle[size]
        address = idle.pop() if idle else self._allocate(size)
        if not address:
            return None
        block = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(block, idle.append, address)
        return np.frombuffer(block, np.uint8, nbytes)

    def _allocate(self, size: int) -> int | None:
        driver, context = _driver()
        driver.cuCtxSetCurrent(context)
        if sum(own * len(idle) for own, idle in self._idle.items()) > _MAX_IDLE_BYTES:
            mx.synchronize(mx.gpu)
            for idle in self._idle.values():
                while idle:
                    driver.cuMemFreeHost(ctypes.c_void_p(idle.pop()))
        address = ctypes.c_void_p()
        driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
        return address.value


def upload(memory: NDArray[np.uint8]) -> mx.array:
    """The leased bytes on the GPU, lazily. Keep the lease until that has been evaluated."""
    return _launch("upload", memory, [], memory.size)


def download(data: mx.array, memory: NDArray[np.uint8]) -> mx.array:
    """A token whose evaluation copies the array's bytes into the leased memory."""
    flat = mx.flatten(data, stream=mx.gpu).view(mx.uint8, stream=mx.gpu)
    return _launch("download", memory, [flat], 1)


def _launch(name: str, memory: NDArray[np.uint8], inputs: list[mx.array], size: int) -> mx.array:
    threads = min(_MAX_THREADS, max(_THREADS_PER_GROUP, memory.size // 16))
    result: mx.array = _kernel(name)(
        inputs=[mx.array(memory.ctypes.data, mx.uint64), mx.array(memory.size, mx.uint64), *inputs],
        output_shapes=[(size,)],
        output_dtypes=[mx.uint8],
        grid=(threads, 1, 1),
        threadgroup=(_THREADS_PER_GROUP, 1, 1),
        stream=mx.gpu,
    )[0]
    return result
