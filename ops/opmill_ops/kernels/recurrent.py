"""Recurrent layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, TypeAlias

from pydantic import Field

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid, quote
from opmill_ops.kernels.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    sigmoid,
    softplus,
    softsign,
    thresholded_relu,
)
from opmill_ops.kernels.recurrence import Direction, Recurrence, State
from opmill_ops.op import op
from opmill_ops.params import Float, Index, Positive
from opmill_ops.trace import current

Activation: TypeAlias = Callable[[mx.array], mx.array]
Threshold: TypeAlias = Annotated[float, Field(gt=0)]

# Below this size, a CPU spends more on each call than on its elements.
_SMALL_GATE = 2048
# Each function, with the defaults of those parameters that it has.
_ACTIVATIONS: dict[str, tuple[Callable[..., mx.array], dict[str, float]]] = {
    "relu": (relu, {}),
    "tanh": (mx.tanh, {}),
    "sigmoid": (lambda x: mx.sigmoid(x) if x.size < _SMALL_GATE else sigmoid(x), {}),
    "softsign": (softsign, {}),
    "softplus": (softplus, {}),
    "elu": (elu, {"alpha": 1}),
    "leakyrelu": (leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (thresholded_relu, {"alpha": 1}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * mx.tanh(beta * x), {"alpha": 1, "beta": 1}),
}


def gate_functions(
    layer: Recurrence,
    defaults: Sequence[str],
    names: Sequence[str] | None,
    alphas: Sequence[float] | None,
    betas: Sequence[float] | None,
) -> list[Activation]:
    """One function for each of `defaults`, which treats each direction with its own."""
    count = len(defaults) * layer.directions
    names = names or [*defaults] * layer.directions
    if len(names) not in (count, 2 * len(defaults)):
        raise Invalid(f"'activations' needs {count} names.", "invalid_attribute")
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    chosen = []
    for name in names[:count]:
        if name.lower() not in _ACTIVATIONS:
            raise Invalid(f"Use one of {', '.join(_ACTIVATIONS)}, not {quote(name)}.")
        function, parameters = _ACTIVATIONS[name.lower()]
        chosen.append((function, {key: next(given[key], v) for key, v in parameters.items()}))

    def apply(role: int, x: mx.array) -> mx.array:
        own = chosen[role :: len(defaults)]
        if own[0] == own[-1]:
            return own[0][0](x, **own[0][1])
        return mx.stack([function(x[i], **values) for i, (function, values) in enumerate(own)])

    return [partial(apply, role) for role in range(len(defaults))]


def _plus_product(step: mx.array, h: mx.array, r: mx.array) -> mx.array:
    # MLX can't batch an addmm whose addend alone differs between requests, as at the first step.
    return mx.addmm(step, h, r) if current().run.batch_size == 1 else step + h @ r


def _clipped(function: Activation, clip: float | None) -> Activation:
    return function if clip is None else lambda x: function(mx.clip(x, -clip, clip))


@op("RNN", results=2)
def rnn(
    x: Float,
    w: Float,
    r: Float,
    b: Float | None = None,
    sequence_lens: Index | None = None,
    initial_h: Float | None = None,
    /,
    *,
    hidden_size: Positive | None = None,
    direction: Direction = "forward",
    layout: bool = False,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: Threshold | None = None,
    output_sequence: bool = False,
) -> tuple[mx.array, ...]:
    """A simple recurrent layer over `x` [time, batch, features]: all states, and the last."""
    layer = Recurrence(1, x, w, r, b, sequence_lens, [initial_h], direction, hidden_size, layout)
    (f,) = gate_functions(layer, ["tanh"], activations, activation_alpha, activation_beta)
    f = _clipped(f, clip)
    return layer.run(
        lambda step, state, r: [f(_plus_product(step, state[0], r))], mx.add(*layer.biases())
    )


@op("GRU", results=2)
def gru(
    x: Float,
    w: Float,
    r: Float,
    b: Float | None = None,
    sequence_lens: Index | None = None,
    initial_h: Float | None = None,
    /,
    *,
    hidden_size: Positive | None = None,
    direction: Direction = "forward",
    layout: bool = False,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: Threshold | None = None,
    linear_before_reset: int = 0,
    output_sequence: bool = False,
) -> tuple[mx.array, ...]:
    """A gated recurrent layer over `x` [time, batch, features]: all states, and the last."""
    layer = Recurrence(3, x, w, r, b, sequence_lens, [initial_h], direction, hidden_size, layout)
    functions = gate_functions(
        layer, ["sigmoid", "tanh"], activations, activation_alpha, activation_beta
    )
    f, g = (_clipped(function, clip) for function in functions)
    input_bias, state_bias = layer.biases()
    hidden = layer.hidden

    def cell(step: mx.array, state: State, r: mx.array) -> State:
        (h,), (x_update, x_reset, x_new) = state, mx.split(step, 3, -1)
        if linear_before_reset:
            h_update, h_reset, h_new = mx.split(h @ r + state_bias, 3, -1)
            h_new = f(x_reset + h_reset) * h_new
        else:
            h_update, h_reset = mx.split(h @ r[..., : 2 * hidden], 2, -1)
            h_new = (f(x_reset + h_reset) * h) @ r[..., 2 * hidden :]
        update = f(x_update + h_update)
        return [(1 - update) * g(x_new + h_new) + update * h]

    return layer.run(cell, input_bias if linear_before_reset else input_bias + state_bias)


@op("LSTM", results=3)
def lstm(
    x: Float,
    w: Float,
    r: Float,
    b: Float | None = None,
    sequence_lens: Index | None = None,
    initial_h: Float | None = None,
    initial_c: Float | None = None,
    p: Float | None = None,
    /,
    *,
    hidden_size: Positive | None = None,
    direction: Direction = "forward",
    layout: bool = False,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: Threshold | None = None,
    input_forget: bool = False,
    output_sequence: bool = False,
) -> tuple[mx.array, ...]:
    """An LSTM layer over `x` [time, batch, features]: all states, the last, and the last cell."""
    initial = [initial_h, initial_c]
    layer = Recurrence(4, x, w, r, b, sequence_lens, initial, direction, hidden_size, layout)
    return run_lstm(layer, p, activations, activation_alpha, activation_beta, clip, input_forget)


def run_lstm(
    layer: Recurrence,
    peepholes: mx.array | None,
    activations: Sequence[str] | None,
    alphas: Sequence[float] | None,
    betas: Sequence[float] | None,
    clip: float | None,
    input_forget: bool,
    before_product: Activation = lambda h: h,
) -> tuple[mx.array, ...]:
    """`before_product` may change a state, [directions, batch, hidden], as it meets `r`."""
    layer.check("p", peepholes, layer.directions, 3 * layer.hidden)
    f, g, h = gate_functions(layer, ["sigmoid", "tanh", "tanh"], activations, alphas, betas)
    f, g = _clipped(f, clip), _clipped(g, clip)
    sights = None if peepholes is None else mx.split(peepholes[:, None], 3, -1)

    def cell(step: mx.array, state: State, r: mx.array) -> State:
        sums = mx.split(_plus_product(step, before_product(state[0]), r), 4, -1)

        def gate(index: int, memory: mx.array) -> mx.array:
            return f(sums[index] if sights is None else sums[index] + sights[index] * memory)

        write = gate(0, state[1])
        keep = 1 - write if input_forget else gate(2, state[1])
        memory = keep * state[1] + write * g(sums[3])
        return [gate(1, memory) * h(memory), memory]

    return layer.run(cell, mx.add(*layer.biases()))
