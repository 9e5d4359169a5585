"""A plan without its weights or data: enough for another process to compile its kernels.

MLX takes seconds to compile each fused CUDA kernel, and holds a lock meanwhile that every other
such kernel needs. It keeps them on disk, though, so another process can take the wait.
"""

import io
import pickle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opmill_ops.backend import mx
from opmill_ops.dtypes import DType
from opmill_ops.graph import Graph
from opmill_ops.interpreter import MAX_FOLDED_ELEMENTS, Scope
from opmill_ops.modes import wait_for
from opmill_ops.registry import ALL_OPS, Op
from opmill_ops.tape import recording_op
from opmill_ops.trace import Run
from opmill_ops.transfer import array_to_device, to_host
from opmill_ops.values import dtype_of, mx_dtype


class Outline(NamedTuple):
    """A plan's arguments, pickled. It can be sent without loading MLX."""

    graph: bytes
    start: int
    known: bytes
    inputs: bytes
    # Which inputs are the request's own, and so are checked on the host.
    hosted: list[str]
    batch_size: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, max_elements: int) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._max_elements = max_elements

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, mx.array):
            if value.size <= self._max_elements:
                return array_to_device, (to_host(value),)
            return _zeros, (value.shape, dtype_of(value))
        if isinstance(value, Op) and value.name in ALL_OPS:
            return _find_op, (value.name, value is not ALL_OPS[value.name])
        return NotImplemented


def _pickled(value: object, max_elements: int) -> bytes:
    """Larger arrays come out as zeros."""
    file = io.BytesIO()
    _Pickler(file, max_elements).dump(value)
    return file.getvalue()


def _zeros(shape: tuple[int, ...], dtype: DType) -> mx.array:
    zeros = mx.broadcast_to(mx.array(0, mx_dtype(dtype)), shape, stream=mx.cpu)
    wait_for([zeros])
    return zeros


def _find_op(name: str, recording: bool) -> Op:
    return recording_op(ALL_OPS[name]) if recording else ALL_OPS[name]


_graphs: WeakKeyDictionary[Graph, bytes] = WeakKeyDictionary()


def outline(graph: Graph, start: int, scope: Scope, known: set[str], run: Run) -> Outline:
    if graph not in _graphs:
        _graphs[graph] = _pickled(graph, MAX_FOLDED_ELEMENTS)
    inputs = {name: value for name, value in scope.items() if name not in known}
    return Outline(
        _graphs[graph],
        start,
        _pickled({name: scope[name] for name in known}, MAX_FOLDED_ELEMENTS),
        _pickled((inputs, run.key), -1),
        list(run.host_inputs) if graph is run.root else [],
        run.batch_size,
    )
