"""Copy to and from an NVIDIA GPU through page-locked host memory.

MLX's own way is managed memory, which moves by page faults and then lingers in its buffer cache,
where it slows later kernels too. Here a kernel on the plan's stream does the copy, so every MLX
buffer stays on the GPU. Apple silicon shares its memory, and needs none of this.
"""

import ctypes
import struct
import weakref
from collections import defaultdict
from functools import cache
from string import Template

import numpy as np
from numpy.typing import NDArray

from opmill_ops.backend import mx

MAX_BLOCK_BYTES = 1 << 28
_MAX_IDLE_BYTES = 1 << 29
_MIN_BLOCK_BYTES = 1 << 12
_PORTABLE_AND_MAPPED = 3
_THREADS_PER_GROUP, _MAX_THREADS = 256, 1 << 16

# PTX, since the driver loads it at once, where CUDA C would take seconds at each start. Threads
# copy 16 bytes at a time if the array is aligned, and then what is left byte by byte.
_KERNEL = Template("""
.version 7.0
.target sm_70
.address_size 64
.visible .entry $name(.param .u64 array, $unused .param .u32 low, .param .u32 high,
                      .param .u32 bytes) {
  .reg .u32 thread, group, width, groups, lo, hi, w<4>;
  .reg .u64 device, host, size, whole, first, stride, at, leap, from, to;
  .reg .pred done;
  ld.param.u64 device, [array];
  ld.param.u32 lo, [low];
  ld.param.u32 hi, [high];
  mov.b64 host, {lo, hi};
  ld.param.u32 lo, [bytes];
  cvt.u64.u32 size, lo;
  mov.u32 thread, %tid.x;
  mov.u32 group, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 groups, %nctaid.x;
  mad.lo.u32 thread, group, width, thread;
  cvt.u64.u32 first, thread;
  mul.wide.u32 stride, groups, width;
  and.b64 at, device, 15;
  setp.ne.u64 done, at, 0;
  and.b64 whole, size, -16;
  @done mov.u64 whole, 0;
  shl.b64 at, first, 4;
  shl.b64 leap, stride, 4;
words:
  setp.ge.u64 done, at, whole;
  @done bra rest;
  add.u64 from, $source, at;
  add.u64 to, $target, at;
  ld.v4.u32 {w0, w1, w2, w3}, [from];
  st.v4.u32 [to], {w0, w1, w2, w3};
  add.u64 at, at, leap;
  bra words;
rest:
  add.u64 at, whole, first;
byte:
  setp.ge.u64 done, at, size;
  @done ret;
  add.u64 from, $source, at;
  add.u64 to, $target, at;
  ld.u8 w0, [from];
  st.u8 [to], w0;
  add.u64 at, at, stride;
  bra byte;
}
""")
_SOURCES = {
    name: _KERNEL.substitute(name=name, source=source, target=target, unused=unused).encode()
    for name, source, target, unused in (
        ("opmill_upload", "host", "device", ""),
        ("opmill_download", "device", "host", ".param .u64 token,"),
    )
}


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
        return np.frombuffer(memoryview(block), np.uint8, nbytes)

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


def upload(memory: NDArray[np.uint8], shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """The leased bytes on the GPU, lazily. Keep the lease until that has been evaluated."""
    return _launch("opmill_upload", memory, [], shape, dtype)


def download(data: mx.array, memory: NDArray[np.uint8]) -> mx.array:
    """A token whose evaluation copies the array's bytes into the leased memory."""
    return _launch("opmill_download", memory, [data], (1,), mx.uint8)


def _launch(
    name: str,
    memory: NDArray[np.uint8],
    inputs: list[mx.array],
    shape: tuple[int, ...],
    dtype: mx.Dtype,
) -> mx.array:
    threads = min(_MAX_THREADS, max(_THREADS_PER_GROUP, memory.size // 16))
    # MLX passes no scalar wider than 32 bits.
    low, high = struct.unpack("<ii", struct.pack("<Q", memory.ctypes.data))
    return mx.fast.precompiled_cuda_kernel(
        name=name,
        compiled_source=_SOURCES[name],
        inputs=inputs,
        output_shapes=[shape],
        output_dtypes=[dtype],
        scalars=[low, high, memory.size],
        grid=(threads, 1, 1),
        threadgroup=(_THREADS_PER_GROUP, 1, 1),
        ensure_row_contiguous=True,
        stream=mx.gpu,
    )[0]
