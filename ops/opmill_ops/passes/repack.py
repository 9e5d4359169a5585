"""Split the work on a MatMulNBits node's weights off, for constant folding to do once."""

from collections.abc import Iterator
from dataclasses import replace

from opmill_ops.graph import Graph, Node
from opmill_ops.kernels.microsoft_blocks import matmul_nbits, repack_nbits, repacked_matmul
from opmill_ops.op import op_of


def repack(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(part for node in graph.nodes for part in _split(node, graph)))


def _split(node: Node, graph: Graph) -> Iterator[Node]:
    x, codes, scales, zero_points, block_indices, bias = (*node.inputs, *[None] * 6)[:6]
    if node.op is not op_of(matmul_nbits) or block_indices is not None:
        yield node
        return
    parts = tuple(f"{node.outputs[0]}/{part}" for part in ("weights", "scales", "biases"))
    for kernel, inputs, outputs in (
        (repack_nbits, (codes, scales, zero_points), parts),
        (repacked_matmul, (x, *parts, bias), node.outputs),
    ):
        op = op_of(kernel)
        attrs = {name: node.attrs[name] for name in op.attr_params}
        yield replace(node, op=op, inputs=inputs, outputs=outputs, attrs=attrs)
