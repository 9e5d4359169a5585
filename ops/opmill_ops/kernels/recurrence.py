"""Run a recurrent cell over time. Every array here has the directions as its first axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.fusion import fusing
from opmill_ops.kernels.axes import along
from opmill_ops.kernels.branches import is_differentiating
from opmill_ops.trace import (
    Mode,
    checkpoint,
    current,
    needs_data,
    on_gpu,
    require,
    reserve,
    variable,
)

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
State: TypeAlias = Sequence[mx.array]
# From one step's projected input, the state and the recurrence's weights, to the next state.
# The state's first array is also the step's output.
Cell: TypeAlias = Callable[[mx.array, State, mx.array], State]

# A longer sequence is not unrolled into a plan, but runs this many steps at a time.
MAX_PLANNED_STEPS = 64
# What a step counts for in the length of a plan.
NODES_PER_STEP = 4


@dataclass(frozen=True)
class Recurrence:
    """What RNN, GRU and LSTM have in common, as ONNX lays it out."""

    gates: int
    x: mx.array
    w: mx.array
    r: mx.array
    bias: mx.array | None
    sequence_lens: mx.array | None
    initial: Sequence[mx.array | None]
    direction: Direction
    hidden_size: int | None
    batch_first: bool

    def __post_init__(self) -> None:
        if self.x.ndim != 3 or self.r.ndim != 3:
            raise Invalid("The input and both weights need three axes.", "invalid_shape")
        directions, hidden = self.directions, self.hidden_size or self.hidden
        width = self.gates * hidden
        state = (self.batch, directions) if self.batch_first else (directions, self.batch)
        self.check("w", self.w, directions, width, self.x.shape[2])
        self.check("r", self.r, directions, width, hidden)
        self.check("b", self.bias, directions, 2 * width)
        self.check("sequence_lens", self.sequence_lens, self.batch)
        for initial in self.initial:
            self.check("The initial state", initial, *state, hidden)

    @staticmethod
    def check(name: str, array: mx.array | None, *shape: int) -> None:
        if array is not None and array.shape != shape:
            raise Invalid(f"{name} needs shape {[*shape]}, not {[*array.shape]}.", "invalid_shape")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def batch(self) -> int:
        return self.x.shape[0 if self.batch_first else 1]

    @property
    def hidden(self) -> int:
        return self.r.shape[2]

    def biases(self) -> tuple[mx.array, mx.array]:
        """The input's and the state's, as [directions, 1, gates * hidden]."""
        shape = (self.directions, 2, self.gates * self.hidden)
        both = mx.zeros(shape, self.x.dtype) if self.bias is None else self.bias.reshape(shape)
        return both[:, :1], both[:, 1:]

    def run(self, cell: Cell, bias: mx.array) -> tuple[mx.array, ...]:
        """All outputs, then each last state. Both directions advance together."""
        x = self.x.swapaxes(0, 1) if self.batch_first else self.x
        steps, batch, features = x.shape
        shape = (self.directions, batch, self.hidden)
        reserve([steps, *shape, 2 * self.gates + 2], x.itemsize)
        state: State = [
            mx.zeros(shape, x.dtype) if s is None else s.swapaxes(0, 1) if self.batch_first else s
            for s in self.initial
        ]
        if 0 in (steps, *shape):
            y = mx.zeros([steps, *shape], x.dtype)
        else:
            projected = x.reshape(1, steps * batch, features) @ self.w.swapaxes(1, 2)
            projected = (projected + bias).reshape(self.directions, steps, batch, -1)
            y, state = self._over_time(cell, projected, state)
        if self.batch_first:
            return y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in state)
        return y, *state

    def _over_time(self, cell: Cell, projected: mx.array, state: State) -> tuple[mx.array, State]:
        inputs, r = self._in_order(projected.swapaxes(0, 1)), self.r.swapaxes(1, 2)
        if self.sequence_lens is None:
            y, state = _scan(lambda step, state, r: cell(step[0], state, r), [inputs], state, r)
            return self._in_order(y), state
        steps, lengths = inputs.shape[0], along(self.sequence_lens.astype(mx.int64), 2, 4)
        is_valid = mx.logical_and(lengths >= 0, lengths <= variable(steps, mx.int64))
        require(is_valid, f"sequence_lens must be between 0 and {steps}.")
        is_live = along(mx.arange(steps), 0, 4) < lengths
        is_live = mx.broadcast_to(is_live, (*inputs.shape[:3], 1))

        def masked(step: Sequence[mx.array], state: State, r: mx.array) -> State:
            pairs = zip(cell(step[0], state, r), state, strict=True)
            return [mx.where(step[1], new, old) for new, old in pairs]

        y, state = _scan(masked, [inputs, self._in_order(is_live)], state, r)
        # As in ONNX Runtime, an empty sequence ends in zeros.
        return mx.where(is_live, self._in_order(y), 0), [mx.where(is_live[0], s, 0) for s in state]

    def _in_order(self, x: mx.array) -> mx.array:
        """From [time, directions, ...] to the order in which each direction meets it, or back."""
        if self.direction == "bidirectional":
            return mx.stack([x[:, 0], x[::-1, 1]], 1)
        return x[::-1] if self.direction == "reverse" else x


def _scan(
    advance: Callable[[Sequence[mx.array], State, mx.array], State],
    sequences: Sequence[mx.array],
    state: State,
    r: mx.array,
) -> tuple[mx.array, State]:
    steps, trace = sequences[0].shape[0], current()
    is_long = steps > MAX_PLANNED_STEPS
    if is_long:
        needs_data()
        checkpoint(r, *sequences, *state)
        if not is_differentiating():
            advance = mx.compile(advance)
            with fusing(on_gpu()):
                advance([sequence[0] for sequence in sequences], state, r)
    elif trace.mode is Mode.TRACE:
        trace.nodes_run += steps * NODES_PER_STEP
    stretches = []
    for start in range(0, steps, MAX_PLANNED_STEPS):
        outputs = []
        for step in zip(*(s[start : start + MAX_PLANNED_STEPS] for s in sequences), strict=True):
            state = advance([*step], state, r)
            outputs.append(state[0])
        stretches.append(mx.stack(outputs))
        if is_long:
            checkpoint(stretches[-1], *state)
    return mx.concatenate(stretches), state
