"""Run a node for many requests at once, without letting one see another's data.

Each value that differs between requests has an extra first axis. An op that declares which of its
axes are independent gets that axis merged into them, which keeps MLX's fused kernels; any other is
mapped over it with `mx.vmap`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.trace import Trace
from opmill_ops.values import Value, arrays_in, assemble, layout_of, map_arrays
from opmill_ops.views import reshaped

# Each size is a plan of its own, so there are few.
BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)

Apply: TypeAlias = Callable[[Node, dict[str, Any], Trace], Sequence[Value]]


def batch_size(waiting: int) -> int:
    """How many of the waiting requests make the next batch."""
    return max(size for size in BATCH_SIZES if size <= max(waiting, 1))


@dataclass(frozen=True)
class Rows:
    """One value for each request: all of its arrays have the extra first axis."""

    stacked: Value

    def __iter__(self) -> Iterator[Value]:
        """For `arrays_in`."""
        yield self.stacked

    def first(self) -> Value:
        return map_arrays(lambda array: array[0], self.stacked)


def stacked(value: Value | Rows, size: int) -> Value:
    """The value with the extra axis, also if it is the same for all requests."""
    if isinstance(value, Rows):
        return value.stacked
    return map_arrays(lambda array: mx.broadcast_to(array, (size, *array.shape)), value)


def apply_to_rows(node: Node, values: dict[str, Any], trace: Trace, apply: Apply) -> list[Any]:
    size = trace.run.batch_size
    if (merged := _merge(node, values, size)) is not None:
        fault_count = len(trace.run.faults)
        results = apply(node, merged, trace)
        # A guard's verdict on merged rows wouldn't say whose fault it is.
        if len(trace.run.faults) == fault_count:
            return [Rows(map_arrays(lambda a: _split(a, size), result)) for result in results]
        del trace.run.faults[fault_count:]
    return _map(node, values, trace, apply)


def _split(array: mx.array, size: int) -> mx.array:
    return reshaped(array, (size, array.shape[0] // size, *array.shape[1:]))


def _merge(node: Node, values: dict[str, Any], size: int) -> dict[str, Any] | None:
    """The node's values with the requests laid end to end, if its op allows that."""
    if node.op.rows is None or node.host:
        return None
    one: dict[str, Any] = {
        name: v.first() if isinstance(v, Rows) else v for name, v in values.items()
    }
    arguments = [one[name] if isinstance(name, str) else name for name in node.inputs]
    if not all(argument is None or isinstance(argument, mx.array) for argument in arguments):
        return None
    positions = node.op.rows(*arguments, **node.keywords)
    by_row = [str(name) for i, name in enumerate(node.inputs) if name and i in positions]
    shared = {name for i, name in enumerate(node.inputs) if i not in positions}
    batched = {name for name, value in values.items() if isinstance(value, Rows)}
    if not batched <= set(by_row) or not shared.isdisjoint(by_row):
        return None
    shapes = [one[name].shape for name in by_row]
    if not all(shape and shape[0] in (1, shapes[0][0]) for shape in shapes):
        return None
    merged, length = dict(values), shapes[0][0]
    for name, shape in zip(by_row, shapes, strict=True):
        array = stacked(values[name], size)
        assert isinstance(array, mx.array)
        if shape[0] != length:
            array = mx.broadcast_to(array, (size, length, *shape[1:]))
        merged[name] = reshaped(array, (size * length, *shape[1:]))
    return merged


def _map(node: Node, values: dict[str, Any], trace: Trace, apply: Apply) -> list[Any]:
    run = trace.run
    batched = {name: value.stacked for name, value in values.items() if isinstance(value, Rows)}
    fault_count = len(run.faults)
    layouts: list[Any] = []
    shapes: list[tuple[int, ...]] = []

    def for_one_request(*arrays: mx.array) -> list[mx.array]:
        rest = iter(arrays)
        own = {name: assemble(layout_of(value), rest) for name, value in batched.items()}
        results = apply(node, values | own, trace)
        layouts.extend(map(layout_of, results))
        outputs = arrays_in(results) + [fault.failed for fault in run.faults[fault_count:]]
        shapes.extend(output.shape for output in outputs)
        return outputs

    mapped = mx.vmap(for_one_request)(*arrays_in(batched.values()))
    if [array.shape for array in mapped] != [(run.batch_size, *shape) for shape in shapes]:
        raise RuntimeError(f"MLX maps {node.op.name} wrongly.")
    outputs = iter(mapped)
    results = [Rows(assemble(layout, outputs)) for layout in layouts]
    run.faults[fault_count:] = [f._replace(failed=next(outputs)) for f in run.faults[fault_count:]]
    return results
