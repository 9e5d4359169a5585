"""Memory that two processes share. It has no name, so it is gone when both are."""

import bisect
import mmap
import os
import sys
import tempfile
import weakref
from collections import deque

import numpy as np

from opmill_ops.tensors import HostArray

# Pages are backed only once they are written, and the lowest free ones are always taken first.
ARENA_BYTES = 256 << 20


def anonymous_file(size: int) -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("opmill")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class Lender:
    """The end of an arena that writes. A block is the reader's until the reader gives it back."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._lent: list[tuple[int, int]] = []

    def lend(self, array: HostArray) -> int | None:
        """Copy `array` into a free block and return its offset, or None if there is no room."""
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        offset = 0
        for start, end in self._lent:
            if start - offset >= size:
                break
            offset = end
        if offset + size > len(self._memory):
            return None
        bisect.insort(self._lent, (offset, offset + size))
        np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
        return offset

    def take_back(self, offset: int) -> None:
        del self._lent[bisect.bisect_left(self._lent, (offset,))]


class Borrower:
    """The end that reads, in place. A block is done with when no array looks at it any more."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._done: deque[int] = deque()

    def borrow(self, offset: int, size: int) -> HostArray:
        block = np.ndarray(size, np.uint8, self._memory, offset)
        weakref.finalize(block, self._done.append, offset)
        return block

    def done(self) -> list[int]:
        return [self._done.popleft() for _ in range(len(self._done))]
