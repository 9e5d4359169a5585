"""Messages as bytes. All that is waiting goes as one frame, with large arrays in shared memory.

A frame is a header, 64-bit numbers (an offset and size for each block lent, then the offset of
each block given back), and a pickled list of messages. Both ends are this server's own processes.
"""

import io
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opmill.engine.shared_memory import Borrower, Lender
from opmill_ops.dtypes import DTYPES
from opmill_ops.tensors import HostArray

Message: TypeAlias = tuple[int, Any]
"""A call's id, and a request or its reply."""

SHARE_FROM_BYTES = 32 << 10
_HEADER = struct.Struct("=QII")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_OUT_OF_BAND = bytearray(1)


def widen(connection: socket.socket) -> None:
    """macOS gives a Unix socket 8 KB, at which a sender would stall on every batch."""
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, buffer, 1 << 20)


class _Packer:
    """Pickles arrays; apart from Codec so that no reference cycle keeps an arena mapped."""

    def __init__(self, lender: Lender | None) -> None:
        self.lender = lender
        self.blocks: list[int] = []

    def __call__(self, array: HostArray) -> tuple[Any, ...]:
        data: object
        dtype = _DTYPE_NAMES.get(array.dtype, array.dtype)
        large = array.nbytes >= SHARE_FROM_BYTES
        if large and self.lender and (offset := self.lender.lend(array)) is not None:
            self.blocks += (offset, array.nbytes)
            data = pickle.PickleBuffer(_OUT_OF_BAND)  # the reader puts the block in its place
        else:
            data = array.tobytes()
        return np.ndarray, (array.shape, dtype, data)


class Codec:
    """One end of a connection. `arenas` are the files that it writes to and reads from."""

    def __init__(self, arenas: Sequence[int] = ()) -> None:
        self._lender = Lender(arenas[0]) if arenas else None
        self._borrower = Borrower(arenas[1]) if arenas else None
        self._packer = _Packer(self._lender)
        self._dispatch_table = {np.ndarray: self._packer}
        self.partial = bytearray()

    def encode(self, messages: list[Message]) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=lambda _: False)
        pickler.dispatch_table = self._dispatch_table
        pickler.dump(messages)
        lent, self._packer.blocks = self._packer.blocks, []
        numbers = lent + self._borrower.done() if self._borrower else lent
        head = _HEADER.pack(file.tell(), len(numbers), len(lent))
        if numbers:
            head += struct.pack(f"={len(numbers)}Q", *numbers)
        return head + file.getbuffer()

    def decode(self, data: bytes | memoryview) -> list[Message]:
        """The messages that `data` completes."""
        messages: list[Message] = []
        pending = self.partial
        pending += data
        while len(pending) >= _HEADER.size:
            size, count, lent = _HEADER.unpack_from(pending)
            start = _HEADER.size + 8 * count
            if len(pending) < start + size:
                break
            blocks = self._settle(count, lent) if count else ()
            messages += pickle.loads(memoryview(pending)[start : start + size], buffers=blocks)
            del pending[: start + size]
        return messages

    def _settle(self, count: int, lent: int) -> list[HostArray]:
        assert self._lender and self._borrower
        numbers = struct.unpack_from(f"={count}Q", self.partial, _HEADER.size)
        for offset in numbers[lent:]:
            self._lender.take_back(offset)
        return [self._borrower.borrow(*numbers[i : i + 2]) for i in range(0, lent, 2)]
