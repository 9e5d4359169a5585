"""What a pass works with: one sweep over a graph, in which it may replace each node.

A pass replaces only the node at hand. The nodes that fed it stay until nothing reads them, so a
value that is also an output, or is read elsewhere, stays right.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.graph import Graph, Inline, Node
from opmill_ops.modes import Using, give_way, wait_for
from opmill_ops.registry import ALL_OPS
from opmill_ops.values import Value, arrays_in

Source: TypeAlias = str | Inline | None
Pass: TypeAlias = Callable[["Editor"], None]

MAX_WEIGHT_RATIO, SPARE_BYTES = 3, 32 << 20


class Rewriter:
    """A graph on its way through the passes. New constants are lazy until `settle`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fused: Counter[str] = Counter()
        # What this pass made of which constants, so that shared weights stay shared.
        self.derived: dict[Hashable, tuple[Sequence[Value], dict[str, mx.array]]] = {}
        self._taken = {name for inner in graph.walk() for name in inner.defined}
        self._max_bytes = MAX_WEIGHT_RATIO * graph.nbytes + SPARE_BYTES
        self._serial = itertools.count()

    def apply(self, *passes: Pass) -> None:
        with Using(mx.cpu):
            for run in passes:
                self._attempt(run)
                self.derived.clear()

    def _attempt(self, run: Pass) -> None:
        """Leave out a pass that would copy shared weights over and over. None is made yet."""
        fused = self.fused.copy()
        edited = Editor(self.graph, run, self).edited()
        if edited.nbytes <= self._max_bytes:
            self.graph = edited
        else:
            self.fused = fused

    def settle(self) -> Graph:
        """Evaluate the constants one by one, each freeing the weights that it replaces."""
        for graph in self.graph.walk():
            for array in arrays_in(graph.constants.values()):
                wait_for([array])
        return self.graph

    def fresh_name(self, stem: str) -> str:
        while (name := f"{stem}#{next(self._serial)}") in self._taken:
            pass
        return name


class Editor:
    """Iterate over it for the nodes. Each is kept, unless the pass replaces or drops it."""

    def __init__(self, graph: Graph, run: Pass, rewriter: Rewriter) -> None:
        self.graph = graph
        self.constants = dict(graph.constants)
        self._run, self._rewriter = run, rewriter
        self._nodes: list[Node] = []
        self._producers: dict[str, Node] = {}
        self._aliases: dict[str, str] = {}
        self._readers = Counter(port.name for port in graph.outputs)
        # Evaluation is lazy, so a value whose shape alone is read costs nothing.
        self._readers.update(
            n for node in graph.nodes if not node.op.shape_only for n in node.reads
        )

    def edited(self) -> Graph:
        self._run(self)
        return replace(self.graph, nodes=tuple(self._nodes), constants=self.constants).pruned()

    def __iter__(self) -> Iterator[Node]:
        for node in self.graph.nodes:
            give_way()
            self._node, self._kept = self._with_edited_subgraphs(self._renamed(node)), True
            yield self._node
            if self._kept:
                self.append(self._node)

    def producer(self, source: Source, *ops: str) -> Node | None:
        """The node whose first result this is, if it has one of these ops."""
        node = self._producers.get(source) if isinstance(source, str) else None
        return node if node and node.op.name in ops and node.outputs[0] == source else None

    def sole_producer(self, source: Source, *ops: str) -> Node | None:
        """The same, if no other node needs that result."""
        return self.producer(source, *ops) if self.has_one_reader(source) else None

    def readers(self, name: str) -> int:
        """How many nodes and outputs needed its elements before this pass."""
        return self._readers[name]

    def has_one_reader(self, source: Source) -> bool:
        return isinstance(source, str) and self._readers[source] <= 1

    def constant(self, source: Source) -> mx.array | None:
        value = self.constants.get(source) if isinstance(source, str) else None
        return value if isinstance(value, mx.array) else None

    def weight(self, source: Source, *ranks: int) -> mx.array | None:
        """A float constant that is not empty and, if ranks are given, has one of them."""
        value = self.constant(source)
        if value is None or not value.size or not mx.issubdtype(value.dtype, mx.floating):
            return None
        return value if not ranks or value.ndim in ranks else None

    def derive(self, make: Callable[..., Any], *sources: Source, **options: Hashable) -> list[str]:
        """The names of the constants that `make` gives for these."""
        values = [self.constant(source) for source in sources]
        key, derived = (make, *map(id, values), *options.items()), self._rewriter.derived
        if key not in derived:
            made = make(*values, **options)
            arrays = [made] if isinstance(made, mx.array) else made
            derived[key] = values, {self.fresh_name("weight"): mx.contiguous(a) for a in arrays}
        self.constants.update(derived[key][1])
        return list(derived[key][1])

    def fresh_name(self, stem: str) -> str:
        return self._rewriter.fresh_name(stem)

    def append(self, node: Node) -> None:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))

    def emit(
        self,
        op: str,
        inputs: Sequence[Source],
        outputs: Sequence[str] = (),
        host: Mapping[str, str] | None = None,
        **attrs: Any,
    ) -> str:
        """Add a node in the place of the one at hand, and return the name of its first result."""
        entry, host = ALL_OPS[op], host or {}
        defaults = {n: p.default for n, p in entry.attr_params.items() if n not in host}
        outputs = tuple(outputs) or (self.fresh_name(op),)
        node = replace(self._node, op=entry, inputs=tuple(inputs), outputs=outputs)
        self.append(replace(node, attrs=defaults | attrs, host=host))
        return outputs[0]

    def replace(self, op: str, inputs: Sequence[Source], **attrs: Any) -> None:
        self.emit(op, inputs, self._node.outputs, **attrs)
        self.drop()

    def substitute(self, node: Node) -> None:
        self._node = node

    def bypass(self, *sources: str) -> None:
        """Let the readers of the node's results read these instead."""
        for output, source in zip(self._node.outputs, sources, strict=False):
            if output:
                # Graph outputs and subgraphs still know the value by this name.
                self.emit("identity", [source], [output])
                self.alias(output, source)
        self.drop()

    def alias(self, name: str, source: str) -> None:
        self._aliases[name] = source
        self._readers[source] += self._readers[name]

    def drop(self) -> None:
        """Leave out the node at hand, whose results the pass has defined otherwise."""
        self._kept = False

    def note(self, fusion: str) -> None:
        """Count a rewrite for the model's description."""
        self._rewriter.fused[fusion] += 1

    def _renamed(self, node: Node) -> Node:
        aliases = self._aliases
        if not any(name in aliases for name in node.reads):
            return node
        inputs = tuple(aliases.get(s, s) if isinstance(s, str) else s for s in node.inputs)
        return replace(
            node, inputs=inputs, host={a: aliases.get(n, n) for a, n in node.host.items()}
        )

    def _with_edited_subgraphs(self, node: Node) -> Node:
        # A called model is finished, and shares its weights with its other callers.
        if not node.subgraphs or node.op.name == "model":
            return node
        edited = {}
        for attr, graph in node.subgraphs.items():
            outer = {
                name: self.constants[name] for name in graph.captures if name in self.constants
            }
            inner = replace(graph, constants={**graph.constants, **outer})
            edited[attr] = Editor(inner, self._run, self._rewriter).edited()
        return replace(node, attrs={**node.attrs, **edited})
