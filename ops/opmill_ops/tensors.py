"""Tensors as they enter and leave the engine."""

from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from numpy.typing import NDArray

ArrayT = TypeVar("ArrayT")


@dataclass(frozen=True)
class Quantized(Generic[ArrayT]):
    """Integers that stand for `(values - zero_point) * scale`.

    `scale` is float32 and `zero_point` has the dtype of `values` (int8 or uint8). Both have
    rank 0, or one entry for each index along `axis`, which is never negative.
    """

    values: ArrayT
    scale: ArrayT
    zero_point: ArrayT
    axis: int | None = None


HostArray: TypeAlias = NDArray[Any]
HostTensor: TypeAlias = HostArray | Quantized[HostArray]
# A list is an ONNX sequence, and None is an empty optional.
HostValue: TypeAlias = HostTensor | list[HostArray] | None
