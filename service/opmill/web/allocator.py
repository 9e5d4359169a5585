"""Keep freed memory for the next request, but not for long."""

import asyncio
import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_EVERY_SECONDS = 10


async def recycle_memory() -> None:
    """Runs until cancelled.

    glibc hands large blocks back to the kernel as soon as they are freed, and faulting them in
    again for each body costs ten times as much as decoding base64. Yet it never hands back the
    small blocks that a huge body arrived in.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    while True:
        await asyncio.sleep(_TRIM_EVERY_SECONDS)
        await asyncio.to_thread(libc.malloc_trim, ctypes.c_size_t(0))
