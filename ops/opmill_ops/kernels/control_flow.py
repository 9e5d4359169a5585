"""Branches and loops. In a plan, a known branch is inlined and a short loop is unrolled."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.graph import Graph, Port
from opmill_ops.kernels.axes import cut, entry, resolve_axis
from opmill_ops.kernels.pad import pad
from opmill_ops.kernels.sequences import check_same_dtype, items_of, sequence_insert
from opmill_ops.kernels.turns import ScanOutput, Turns, as_tensor
from opmill_ops.op import op
from opmill_ops.params import Anything, Body, Bool, Index, Positive, Size
from opmill_ops.trace import Mode, current, read
from opmill_ops.values import Value, arrays_in, map_arrays

Directions = list[Literal[0, 1]]


@op("If", pipeline=False, forwards=True)
def if_(*, cond: bool, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    """Run one of two subgraphs."""
    return tuple(then_branch() if cond else else_branch())


@op("Loop", pipeline=False)
def loop(
    trip_count: Index | None = None, cond: Bool | None = None, /, *initial: Anything, body: Body
) -> tuple[Value, ...]:
    """Repeat a subgraph while its condition holds, at most `trip_count` times."""
    graph, carried = body.graph, list(initial)
    if len(graph.inputs) != 2 + len(carried) or len(graph.outputs) < 1 + len(carried):
        raise Invalid(
            f"The body must take the turn, the condition and {len(carried)} carried values, "
            "and return the condition and those values."
        )
    count = math.inf if trip_count is None else _scalar(trip_count, "The trip count")
    going = cond is None or _scalar(cond, "The condition")
    true = _scalar_for(graph.inputs[1], True, mx.bool_)
    # A sequence that only grows stays out here, so that every turn costs the same.
    grown = {i: list(items_of(carried[i])) for i in _append_only(graph, len(carried))}
    with Turns(count) as turns:
        outputs = [ScanOutput(port, turns) for port in graph.outputs[1 + len(carried) :]]
        turn = 0
        while going and turn < count:
            for index in grown:
                carried[index] = []
            number = _scalar_for(graph.inputs[0], turn, mx.int64)
            more, *results = turns.call(body, number, true, *carried)
            carried = _emit(results, outputs)
            for index, items in grown.items():
                (item,) = items_of(carried[index])
                check_same_dtype(items, item)
                items.append(item)
                turns.keep(item)
            turns.end(carried)
            turn += 1
            going = turn < count and (more is true or _scalar(more, "The condition"))
        final = [grown.get(index, value) for index, value in enumerate(carried)]
        return (*final, *(output.stacked() for output in outputs))


@op("Scan", since=9, pipeline=False)
def scan(
    *inputs: Anything,
    body: Body,
    num_scan_inputs: Positive,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: Directions | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: Directions | None = None,
) -> tuple[Value, ...]:
    """Run a subgraph on each entry of the last inputs, and carry the others along as its state."""
    state, scanned = _divide(inputs, num_scan_inputs, body)
    ports = body.graph.outputs[len(state) :]
    axes = _one_each(scan_input_axes, scanned)
    axes = [resolve_axis(axis, len(_shape(x))) for x, axis in zip(scanned, axes, strict=True)]
    length = _common_length(scanned, axes)
    sources = list(zip(scanned, axes, _one_each(scan_input_directions, scanned), strict=True))
    placements = _one_each(scan_output_axes, ports), _one_each(scan_output_directions, ports)
    with Turns(length) as turns:
        outputs = [ScanOutput(port, turns) for port in ports]
        for turn in range(length):
            entries = [
                _entry(x, length - 1 - turn if backwards else turn, axis)
                for x, axis, backwards in sources
            ]
            state = _emit(turns.call(body, *state, *entries), outputs)
            turns.end(state)
        placed = zip(outputs, *placements, strict=True)
        return (
            *state,
            *(output.stacked(axis, reverse=bool(back)) for output, axis, back in placed),
        )


@op("Scan", until=8, pipeline=False)
def scan_v8(
    *inputs: Anything,
    body: Body,
    num_scan_inputs: Positive,
    sequence_lens: list[Size] | None = None,
    directions: Directions | None = None,
) -> tuple[Value, ...]:
    """Scan axis 1 for each item along axis 0. A short sequence's outputs end in zeros."""
    state, scanned = _divide(inputs, num_scan_inputs, body)
    batch = _common_length(inputs, [resolve_axis(0, len(_shape(x))) for x in inputs])
    longest = _common_length(scanned, [resolve_axis(1, len(_shape(x))) for x in scanned])
    if sequence_lens is not None and (
        len(sequence_lens) != batch or not all(0 < length <= longest for length in sequence_lens)
    ):
        raise Invalid(f"`sequence_lens` needs {batch} lengths of 1 to {longest}.", "invalid_value")
    with Turns(batch) as turns:
        outputs = [ScanOutput(port, turns) for port in body.graph.outputs]
        for item in range(batch):
            length = sequence_lens[item] if sequence_lens else longest
            shorten = partial(cut, spans={0: range(length)})
            results = scan(
                *(_entry(x, item, 0) for x in state),
                *(map_arrays(shorten, _entry(x, item, 0)) for x in scanned),
                body=body,
                num_scan_inputs=num_scan_inputs,
                scan_input_directions=directions,
            )
            fill = partial(pad, pads=[0, longest - length], axes=[0])
            emitted = [map_arrays(fill, result) for result in results[len(state) :]]
            _emit([*results[: len(state)], *emitted], outputs)
            turns.end()
        return tuple(output.stacked() for output in outputs)


@op("SequenceMap", pipeline=False)
def sequence_map(sequence: Anything, /, *others: Anything, body: Body) -> tuple[Value, ...]:
    """Run a subgraph on each tensor of a sequence, and of any other sequences beside it."""
    length = len(items_of(sequence))
    if any(isinstance(other, list) and len(other) != length for other in others):
        raise Invalid("The sequences must be equally long.", "invalid_shape")
    outputs: list[list[Value]] = [[] for _ in body.graph.outputs]
    with Turns(length) as turns:
        for turn in range(length):
            inputs = (x[turn] if isinstance(x, list) else x for x in (sequence, *others))
            results = turns.call(body, *inputs)
            for items, result in zip(outputs, results, strict=True):
                check_same_dtype(items, as_tensor(result))
                items.append(result)
                turns.keep(result)
            turns.end()
    return tuple(outputs)


def _emit(results: Sequence[Value], outputs: Sequence[ScanOutput]) -> list[Value]:
    """Collect a turn's last results, and return the others, which the next turn takes."""
    carried = len(results) - len(outputs)
    for output, value in zip(outputs, results[carried:], strict=True):
        output.add(value)
    return list(results[:carried])


def _append_only(graph: Graph, count: int) -> list[int]:
    """The carried sequences that a loop's body only adds a tensor to, and hands on."""
    returned = [port.name for port in graph.outputs]
    reads = [name for node in graph.nodes for name in node.reads]
    appended = {
        node.inputs[0]: node.outputs[0]
        for node in graph.nodes
        if node.op.kernel is sequence_insert
        and not node.host
        and node.attrs["position"] is None
        and node.outputs
    }
    return [
        index
        for index, port in enumerate(graph.inputs[2 : 2 + count])
        if appended.get(port.name) == returned[1 + index]
        and (reads + returned).count(port.name) == 1
        and (reads + returned).count(returned[1 + index]) == 1
    ]


def _scalar(value: Value, what: str) -> int:
    if not isinstance(value, mx.array) or value.size != 1:
        raise Invalid(f"{what} must be one value.", "invalid_shape")
    number: int = read(value).item()
    return number


def _scalar_for(port: Port, number: int, dtype: mx.Dtype) -> mx.array:
    """A body's input, which may be declared with rank 1. An unrolled body knows its value."""
    scalar = mx.array([number] if port.shape and len(port.shape) == 1 else number, dtype)
    if (trace := current()).mode is Mode.TRACE:
        trace.learn(scalar)
    return scalar


def _divide(inputs: Sequence[Value], scanned: int, body: Body) -> tuple[list[Value], list[Value]]:
    """A scan's state, and the inputs that it scans."""
    if not 0 <= len(inputs) - scanned <= len(body.graph.outputs):
        raise Invalid("`num_scan_inputs` must fit the inputs, and the body must return the state.")
    return list(inputs[:-scanned]), list(inputs[-scanned:])


def _one_each(given: Sequence[int] | None, things: Sequence[object]) -> Sequence[int]:
    if given and len(given) != len(things):
        raise Invalid("Give an axis or direction for each scanned tensor.", "invalid_attribute")
    return given or [0] * len(things)


def _common_length(tensors: Sequence[Value], axes: Sequence[int]) -> int:
    lengths = {_shape(x)[axis] for x, axis in zip(tensors, axes, strict=True)}
    if len(lengths) > 1:
        raise Invalid(f"The scanned axes differ in length: {sorted(lengths)}.", "invalid_shape")
    return lengths.pop()


def _shape(x: Value) -> tuple[int, ...]:
    return arrays_in([as_tensor(x)])[0].shape


def _entry(x: Value, position: int, axis: int) -> Value:
    return map_arrays(lambda array: entry(array, position, axis), x)
