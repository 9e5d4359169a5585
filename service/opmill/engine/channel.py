"""Messages as bytes. All that is waiting goes as one frame, with large arrays in shared memory.

A frame is a header, a pickled list of messages, and 64-bit numbers: an offset and size for each
block lent, then the offset of each block given back. Both ends are this server's own processes.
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


def widen(connection: socket.socket) -> None:
    """macOS gives a Unix socket 8 KB, at which a sender would stall on every batch."""
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, buffer, 1 << 20)


class _Packer:
    """Pickles arrays; apart from Codec so that no reference cycle keeps an arena mapped."""

    def __init__(self, lender: Lender | None) -> None:
        self.lender = lender
        self.blocks: list[int] = []

    def __call__(self, array: HostArray) -> tuple[Any, tuple[Any, ...]]:
        data: object
        if array.nbytes < SHARE_FROM_BYTES:
            data = array.tobytes()
        elif self.lender and (offset := self.lender.lend(array)) is not None:
            self.blocks += (offset, array.nbytes)
            data = pickle.PickleBuffer(bytearray())  # the reader puts the block in its place
        else:
            data = pickle.PickleBuffer(np.ascontiguousarray(array).view(np.uint8).data)
        return np.ndarray, (array.shape, _DTYPE_NAMES.get(array.dtype, array.dtype), data)


def _goes_in_the_frame(buffer: pickle.PickleBuffer) -> bool:
    return buffer.raw().nbytes > 0


class Codec:
    """One end of a connection. `arenas` are the files that it writes to and reads from."""

    def __init__(self, arenas: Sequence[int] = ()) -> None:
        self._lender = Lender(arenas[0]) if arenas else None
        self._borrower = Borrower(arenas[1]) if arenas else None
        self._packer = _Packer(self._lender)
        self.partial = bytearray()

    def encode(self, messages: list[Message]) -> bytes:
        file = io.BytesIO()
        file.seek(_HEADER.size)
        pickler = pickle.Pickler(file, 5, buffer_callback=_goes_in_the_frame)
        pickler.dispatch_table = {np.ndarray: self._packer}
        lent = self._packer.blocks = []
        try:
            pickler.dump(messages)
        except Exception:
            self._take_back(lent[::2])
            raise
        size = file.tell()
        if numbers := lent + self._borrower.done() if self._borrower else lent:
            file.write(struct.pack(f"={len(numbers)}Q", *numbers))
        file.seek(0)
        file.write(_HEADER.pack(size, len(numbers), len(lent)))
        return file.getvalue()

    def decode(self, data: bytes | memoryview) -> list[Message]:
        """The messages that `data` completes."""
        messages: list[Message] = []
        pending = self.partial
        pending += data
        while len(pending) >= _HEADER.size:
            size, count, lent = _HEADER.unpack_from(pending)
            if len(pending) < (end := size + 8 * count):
                break
            blocks: Sequence[HostArray] = ()
            if count and self._borrower:
                numbers = struct.unpack_from(f"={count}Q", pending, size)
                self._take_back(numbers[lent:])
                blocks = [self._borrower.borrow(*numbers[i : i + 2]) for i in range(0, lent, 2)]
            messages += pickle.loads(memoryview(pending)[_HEADER.size : size], buffers=blocks)
            del pending[:end]
        return messages

    def _take_back(self, offsets: Sequence[int]) -> None:
        if self._lender:
            for offset in offsets:
                self._lender.take_back(offset)
