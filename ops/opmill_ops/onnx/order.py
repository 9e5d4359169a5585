"""Put ONNX nodes in an order that can run."""

import heapq
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, NodeProto

from opmill_ops.errors import Invalid, quote


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The file's own order, which usually frees memory soonest, except where it is wrong."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: {producers[name] for name in _reads(node) if name in producers}
        for index, node in enumerate(nodes)
    }
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[error.args[1][0]]
        name = quote(str(node.name or node.op_type))
        raise Invalid(f"The graph has a cycle through node {name}.", "invalid_model") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        sorter.done(index)
    return ordered


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from _captures(attribute.g)


def _captures(graph: GraphProto) -> set[str]:
    reads = {name for node in graph.node for name in _reads(node)}
    reads |= {value.name for value in graph.output}
    reads -= {name for node in graph.node for name in node.output}
    return reads - {value.name for value in graph.input} - {t.name for t in graph.initializer}
