"""The frozen form that pipelines and ONNX models both take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from opmill_ops.dtypes import DType
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.op import Op
from opmill_ops.signature import OUTPUT_COUNT
from opmill_ops.values import Value, arrays_in


@dataclass(frozen=True)
class Port:
    """An input or output, with as much as is declared about it."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False

    def mismatch(self, dtype: DType, shape: Sequence[int]) -> str:
        """What is wrong with such a tensor for this port, if anything."""
        if self.dtype is not None and dtype != self.dtype:
            return f"must be {self.dtype}, not {dtype}"
        if self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                a == b or not isinstance(b, int) for a, b in zip(shape, self.shape, strict=True)
            )
        ):
            return ""
        declared = ", ".join("?" if size is None else str(size)[:80] for size in self.shape)
        return f"must have shape [{declared}], not {list(shape)}"


@dataclass(frozen=True)
class Inline:
    """A number or list written in place of a tensor. It takes the dtype of the one beside it."""

    value: Any


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    # In the order of the kernel's tensor parameters. None leaves an optional one out.
    inputs: tuple[str | Inline | None, ...]
    # An empty name drops that result.
    outputs: tuple[str, ...]
    # Validated. A subgraph is a Graph.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Attributes that are read on the host from these values.
    host: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    # Its index, if it is a pipeline's step.
    step: int | None = None
    # Whether its inferred dtypes send it to the CPU.
    off_gpu: bool = False

    @cached_property
    def keywords(self) -> Mapping[str, Any]:
        """Its attributes, as the kernel takes them."""
        count = {OUTPUT_COUNT: len(self.outputs)} if self.op.counts_outputs else {}
        return {**self.attrs, **count}

    @cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: attr for name, attr in self.attrs.items() if isinstance(attr, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that it needs, once each."""
        names = [name for name in self.inputs if isinstance(name, str)]
        names += self.host.values()
        for subgraph in self.subgraphs.values():
            names += subgraph.captures
        return tuple(dict.fromkeys(names))

    @cached_property
    def is_random(self) -> bool:
        draws = self.op.random
        if isinstance(draws, str):
            draws = draws in self.host or bool(self.attrs[draws])
        return draws or any(graph.is_random for graph in self.subgraphs.values())

    @property
    def place(self) -> dict[str, Any]:
        """The fields that point an error at this node."""
        where = {"node": self.name} if self.step is None else {"step": self.step}
        return where | {"op": self.op.name}


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order that can run. Each name is defined once."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    # Evaluated, and shared by all of the graph's plans.
    constants: Mapping[str, Value] = field(default_factory=dict)

    @cached_property
    def defined(self) -> frozenset[str]:
        results = (name for node in self.nodes for name in node.outputs if name)
        return frozenset([*(port.name for port in self.inputs), *self.constants, *results])

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """What a subgraph reads from the graphs around it."""
        needed = [name for node in self.nodes for name in node.reads]
        needed += [port.name for port in self.outputs]
        return tuple(name for name in dict.fromkeys(needed) if name not in self.defined)

    @cached_property
    def expiring(self) -> tuple[tuple[str, ...], ...]:
        """For each node, the values that nothing needs after it."""
        needed = {"", *self.captures, *(port.name for port in self.outputs)}
        expiring = []
        for node in reversed(self.nodes):
            expiring.append(tuple({*node.reads, *node.outputs} - needed))
            needed.update(node.reads)
        return tuple(reversed(expiring))

    @cached_property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.nodes)

    @property
    def nbytes(self) -> int:
        """The size of its constants, and its subgraphs'."""
        arrays = (array for graph in self.walk() for array in arrays_in(graph.constants.values()))
        return sum({id(array): array.nbytes for array in arrays}.values())

    def walk(self) -> Iterator["Graph"]:
        """This graph and those within it, once each."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (graph := waiting.pop())
            inner = {subgraph for node in graph.nodes for subgraph in node.subgraphs.values()}
            waiting += inner - seen
            seen |= inner

    def select(self, names: Sequence[str]) -> "Graph":
        """The graph that computes just these values."""
        ports = {port.name: port for port in (*self.inputs, *self.outputs)}
        for name in names:
            if name not in self.defined:
                raise Invalid(
                    f"There is no value {quote(name)} to return.{suggest(name, self.defined)}",
                    "unknown_output",
                    output=name[:80],
                )
        outputs = tuple(ports.get(name, Port(name)) for name in dict.fromkeys(names))
        return replace(self, outputs=outputs).pruned()

    def pruned(self) -> "Graph":
        """The same, less the nodes and constants that no output needs."""
        needed = {port.name for port in self.outputs}
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                nodes.append(node)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return Graph(self.inputs, self.outputs, tuple(reversed(nodes)), constants)
