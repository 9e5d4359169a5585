"""The `pad` option: round a dimension up to a bucket, so that mixed lengths share plans."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opmill_ops.graph import Port
from opmill_ops.samples import Arrays, is_mask
from opmill_ops.tensors import HostValue

Tensors = Mapping[str, HostValue]
Trim = Callable[[Tensors], Tensors]
Axes = dict[str, tuple[int, ...]]


def untrimmed(outputs: Tensors) -> Tensors:
    return outputs


@dataclass(frozen=True)
class Padding:
    dimension: str
    ports: tuple[Port, ...]
    # For each bucket, how many bytes of padded inputs surely fit the memory of one run.
    buckets: Mapping[int, int]
    trimmed_axes: Axes
    deviation: float

    def describe(self) -> dict[str, Any]:
        return {
            "dimension": self.dimension,
            "buckets": list(self.buckets),
            "trimmed_axes": {name: list(axes) for name, axes in self.trimmed_axes.items()},
            "deviation": self.deviation,
        }

    def pad(self, inputs: Tensors) -> tuple[Tensors, Trim]:
        """A request unlike those that were checked runs as it is."""
        length = self._length(inputs)
        bucket = next((bucket for bucket in self.buckets if bucket >= length), length)
        if length in (0, bucket):
            return inputs, untrimmed
        padded = with_zeros(self.ports, self.dimension, inputs, bucket)
        if bytes_of(self.ports, padded) > self.buckets[bucket]:
            return inputs, untrimmed
        return padded, lambda outputs: cut_back(outputs, self.trimmed_axes, length)

    def _length(self, inputs: Tensors) -> int:
        """The dimension's size, or 0 if the request is not to be padded."""
        lengths: set[int] = set()
        for port in self.ports:
            array = inputs.get(port.name)
            if not isinstance(array, np.ndarray) or port.mismatch(array.dtype, array.shape):
                return 0
            axes = axes_of(port, self.dimension)
            # Where a token has nothing to see, attention averages over the padding too.
            if not array.size or (is_mask(port) and not (array.take(0, axes[-1]) == 1).all()):
                return 0
            lengths.update(array.shape[axis] for axis in axes)
        return lengths.pop() if len(lengths) == 1 else 0


def axes_of(port: Port, dimension: str) -> list[int]:
    return [axis for axis, size in enumerate(port.shape or ()) if size == dimension]


def with_zeros(
    ports: tuple[Port, ...], dimension: str, inputs: Mapping[str, Any], bucket: int
) -> Arrays:
    padded = dict(inputs)
    for port in ports:
        array, axes = inputs[port.name], axes_of(port, dimension)
        shape = [bucket if axis in axes else size for axis, size in enumerate(array.shape)]
        padded[port.name] = np.zeros(shape, array.dtype)
        padded[port.name][tuple(map(slice, array.shape))] = array
    return padded


def cut_back(outputs: Mapping[str, Any], trimmed_axes: Axes, length: int) -> dict[str, Any]:
    trimmed = dict(outputs)
    for name in trimmed_axes.keys() & outputs.keys():
        axes = range(outputs[name].ndim)
        kept = tuple(slice(length if axis in trimmed_axes[name] else None) for axis in axes)
        trimmed[name] = np.ascontiguousarray(outputs[name][kept])
    return trimmed


def bytes_of(ports: tuple[Port, ...], inputs: Arrays) -> int:
    return sum(inputs[port.name].nbytes for port in ports)
