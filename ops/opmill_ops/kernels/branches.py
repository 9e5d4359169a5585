"""Choose between values without spoiling the gradient.

MLX masks a gradient by multiplying it by 0, which turns an infinite one into NaN. These functions
mask it by selection. That rule would split a fused kernel, so it applies only to `differentiating`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.modes import Using

Operand: TypeAlias = mx.array | float

_differentiating = ContextVar("differentiating", default=False)


@contextmanager
def differentiating() -> Iterator[None]:
    """Hold this around `mx.vjp`."""
    token = _differentiating.set(True)
    try:
        yield
    finally:
        _differentiating.reset(token)


def is_differentiating() -> bool:
    return _differentiating.get()


def select(condition: mx.array, a: Operand, b: Operand) -> mx.array:
    chosen = mx.where(condition, a, b)
    if not is_differentiating():
        return chosen
    operands = (mx.stop_gradient(condition), *(_typed(side, chosen.dtype) for side in (a, b)))
    result: mx.array = _select(*(mx.broadcast_to(operand, chosen.shape) for operand in operands))
    return result


def larger(a: Operand, b: Operand) -> mx.array:
    """The maximum. At a tie, `a` gets the gradient."""
    return _second_if(mx.less(a, b), a, b) if is_differentiating() else mx.maximum(a, b)


def smaller(a: Operand, b: Operand) -> mx.array:
    """The minimum. At a tie, `a` gets the gradient."""
    return _second_if(mx.greater(a, b), a, b) if is_differentiating() else mx.minimum(a, b)


def clamp(x: mx.array, low: Operand, high: Operand) -> mx.array:
    return smaller(larger(x, low), high)


def stream_for(x: mx.array) -> AbstractContextManager[object]:
    """For work outside a kernel, where nothing else takes float64 off the GPU."""
    return Using(mx.cpu) if x.dtype == mx.float64 else nullcontext()


def _second_if(wins: mx.array, a: Operand, b: Operand) -> mx.array:
    return select(mx.logical_or(wins, mx.not_equal(b, b)), b, a)


def _typed(operand: Operand, dtype: mx.Dtype) -> mx.array:
    return operand if isinstance(operand, mx.array) else mx.array(operand, dtype)


_select: Any = mx.custom_function(lambda condition, a, b: mx.where(condition, a, b))


def _select_vjp(primals: tuple[mx.array, ...], grad: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    condition = primals[0]
    return mx.zeros_like(condition), mx.where(condition, grad, 0), mx.where(condition, 0, grad)


_select.vjp(_select_vjp)
