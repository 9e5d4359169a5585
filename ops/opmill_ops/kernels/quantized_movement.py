"""Move a quantized tensor's codes, and its parameters along with them.

Each form gives exactly what dequantizing first would, or refuses.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.axes import cut, resolve_axes
from opmill_ops.kernels.gather import gather
from opmill_ops.kernels.shapes import (
    expand,
    flatten,
    reshape,
    squeeze,
    swap_axes,
    transpose,
    unsqueeze,
)
from opmill_ops.kernels.slicing import flip, slice_, slice_spans
from opmill_ops.op import quantized_form
from opmill_ops.tensors import Quantized

Codes: TypeAlias = Quantized[mx.array]
Kernel: TypeAlias = Callable[..., mx.array]
# Given the input, its axis, the moved codes and the op's other arguments: the result.
Rule: TypeAlias = Callable[..., Codes]


def _per_axis(*kernels: Kernel) -> Callable[[Rule], Rule]:
    """Register where these ops put per-axis parameters. Per-tensor ones stay as they are."""

    def form(kernel: Kernel, rule: Rule, x: Codes, /, *tensors: mx.array, **attrs: Any) -> Codes:
        values = kernel(x.values, *tensors, **attrs)
        if x.axis is None:
            return replace(x, values=values)
        return rule(x, x.axis, values, *tensors, **attrs)

    def register(rule: Rule) -> Rule:
        for kernel in kernels:
            quantized_form(kernel)(partial(form, kernel, rule))
        return rule

    return register


def _moved(x: Codes, values: mx.array, axis: int | None, move: Kernel) -> Codes:
    return Quantized(values, move(x.scale), move(x.zero_point), axis)


@_per_axis(reshape, flatten, squeeze, unsqueeze)
def _reshape(x: Codes, own: int, values: mx.array, /, **_: Any) -> Codes:
    """The new axis must hold the old one whole, and may take in parts of its neighbours."""
    if values.size == 0:
        return _without_elements(values)
    outer, inner = _around(x.values, own)
    for axis, length in enumerate(values.shape):
        new_outer, new_inner = _around(values, axis)
        if outer % new_outer == 0 and inner % new_inner == 0:
            grid = outer // new_outer, x.scale.size, inner // new_inner
            return _moved(x, values, axis, partial(_repeated, grid=grid, length=length))
    if x.scale.size == 1:
        return _moved(x, values, None, mx.squeeze)
    raise _no_single_axis(f"Shape {list(values.shape)} splits the quantization axis")


def _around(x: mx.array, axis: int) -> tuple[int, int]:
    return math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])


def _repeated(parameter: mx.array, grid: tuple[int, int, int], length: int) -> mx.array:
    return mx.broadcast_to(parameter[:, None], grid).reshape(length)


@_per_axis(transpose)
def _transpose(x: Codes, own: int, values: mx.array, /, *, perm: list[int] | None) -> Codes:
    order = range(values.ndim)[::-1] if perm is None else resolve_axes(perm, values.ndim)
    return replace(x, values=values, axis=order.index(own))


@_per_axis(swap_axes)
def _swap_axes(x: Codes, own: int, values: mx.array, /, *, axis1: int, axis2: int) -> Codes:
    first, second = axis1 % values.ndim, axis2 % values.ndim
    return replace(x, values=values, axis={first: second, second: first}.get(own, own))


@_per_axis(flip)
def _flip(x: Codes, own: int, values: mx.array, /, *, axes: list[int] | None) -> Codes:
    flipped = [0] if own in resolve_axes(axes, values.ndim) else []
    return _moved(x, values, own, partial(flip, axes=flipped))


@_per_axis(slice_)
def _slice(x: Codes, own: int, values: mx.array, /, **bounds: Any) -> Codes:
    span = slice_spans(x.values.shape, **bounds).get(own, range(x.scale.size))
    return _moved(x, values, own, partial(cut, spans={0: span}))


@_per_axis(expand)
def _expand(x: Codes, own: int, values: mx.array, /, **_: Any) -> Codes:
    axis = own + values.ndim - x.values.ndim
    return _moved(x, values, axis, partial(mx.broadcast_to, shape=[values.shape[axis]]))


@_per_axis(gather)
def _gather(x: Codes, own: int, values: mx.array, indices: mx.array, /, *, axis: int) -> Codes:
    axis %= x.values.ndim
    if axis != own:
        return replace(x, values=values, axis=own if own < axis else own + indices.ndim - 1)
    if indices.ndim == 0:
        return _moved(x, values, None, lambda parameter: gather(parameter, indices))
    if values.size == 0:
        return _without_elements(values)
    if indices.size in indices.shape:
        new = own + indices.shape.index(indices.size)
        return _moved(x, values, new, lambda parameter: gather(parameter, indices).reshape(-1))
    if x.scale.size == 1:
        return _moved(x, values, None, mx.squeeze)
    raise _no_single_axis(f"Indices of shape {list(indices.shape)} split the quantization axis")


def _without_elements(values: mx.array) -> Codes:
    """Any parameters are right for an empty tensor."""
    return Quantized(values, mx.array(1.0), mx.array(0, values.dtype))


def _no_single_axis(cause: str) -> Invalid:
    detail = f"{cause}, so no one axis could carry the scales. Dequantize first."
    return Invalid(detail, "invalid_quantization")
