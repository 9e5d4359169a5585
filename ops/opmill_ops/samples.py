"""Made-up inputs, with which a model is warmed up and its options are checked."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opmill_ops.device import Device
from opmill_ops.dtypes import FLOATS
from opmill_ops.errors import Invalid, quote
from opmill_ops.graph import Graph, Port
from opmill_ops.runner import Job, Runner
from opmill_ops.tensors import HostArray
from opmill_ops.values import arrays_in, extent

Arrays = dict[str, HostArray]

MAX_ELEMENTS = 1 << 24
# For the open dimensions of a picture, and for any other but the batch.
SIDE, LENGTH = 224, 32
_LOOKUPS = ("gather", "packed_gather")


@dataclass(frozen=True)
class Trials:
    """Where runs on made-up inputs take place, and how long one may take."""

    runner: Runner
    device: Device
    seconds: float = 15

    def job(self, graph: Graph, inputs: Arrays) -> Job:
        return Job(graph, inputs, self.device, seed=0, deadline=time.monotonic() + self.seconds)

    def run(self, graph: Graph, inputs: Arrays) -> dict[str, Any]:
        try:
            return self.runner.run(self.job(graph, inputs)).outputs
        finally:
            self.runner.forget(graph)


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def made_up_inputs(graph: Graph, sizes: Mapping[str, int] = {}, batch: int = 1) -> Arrays:
    """The same on every call. `sizes` sets named dimensions."""
    rng, tables = np.random.default_rng(0), _table_sizes(graph)
    inputs: Arrays = {}
    for port in graph.inputs:
        if port.optional:
            continue
        if port.dtype is None or port.shape is None or port.kind != "tensor":
            raise Invalid(f"Input {quote(port.name)} is no tensor of a declared dtype and rank.")
        shape = [_size(port.shape, axis, sizes, batch) for axis in range(len(port.shape))]
        if extent(shape) + sum(array.size for array in inputs.values()) > MAX_ELEMENTS:
            raise Invalid(f"The inputs would have more than {MAX_ELEMENTS:,} elements.")
        if is_mask(port):
            values: Any = np.ones(shape)
        elif port.dtype.name in FLOATS:
            values = rng.standard_normal(shape, np.float32)
        elif "position" in port.name.lower() and shape:
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        elif port.name in tables or math.prod(shape) > batch:
            values = rng.integers(tables.get(port.name, 2), size=shape)
        else:
            values = np.ones(shape)
        inputs[port.name] = np.array(values, port.dtype, order="C")
    return inputs


def _size(
    shape: tuple[int | str | None, ...], axis: int, sizes: Mapping[str, int], batch: int
) -> int:
    declared = shape[axis]
    if isinstance(declared, int):
        return declared
    if declared and declared in sizes:
        return sizes[declared]
    name = (declared or "").lower()
    if "batch" in name or (axis == 0 and len(shape) > 1):
        return batch
    if name.startswith("past") and "+" not in name:
        return 0
    if len(shape) == 4 and "sequence" not in name:
        return 3 if "channel" in name else SIDE
    return LENGTH


def _table_sizes(graph: Graph) -> dict[object, int]:
    """For each input that indexes a constant table, the table's length."""
    return {
        node.inputs[-1]: max(1, len(table))
        for node in graph.nodes
        if node.op.name in _LOOKUPS and not node.attrs.get("axis")
        for table in arrays_in([graph.constants.get(str(node.inputs[0]))])
        if table.ndim
    }


def deviation(reference: HostArray, actual: HostArray) -> float:
    """The largest difference, as a share of the reference's largest finite magnitude."""
    if reference.shape != actual.shape:
        return math.inf
    wanted, found = reference.astype(np.float64), actual.astype(np.float64)
    differs = (wanted != found) & ~(np.isnan(wanted) & np.isnan(found))
    gaps = np.abs(wanted[differs] - found[differs])
    peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return float(gaps.max(initial=0) / (peak or 1)) if np.isfinite(gaps).all() else math.inf
