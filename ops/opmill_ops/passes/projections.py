"""Project attention's queries, keys and values with one matmul, and split their heads at once."""

from collections import defaultdict
from collections.abc import Hashable

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.kernels.fused_attention import HEADS_FIRST
from opmill_ops.passes.editor import Editor

# More layers than this on one input are not one attention's.
MAX_MERGED = 4


def merge_projections(editor: Editor) -> None:
    nodes = editor.graph.nodes
    reshaped = {node.inputs[0] for node in nodes if node.op.name == "reshape"}
    siblings: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op.name == "fused_linear" and node.outputs[0] in reshaped:
            x, residual, weight, _ = node.inputs
            matrix = editor.constants[str(weight)]
            if isinstance(matrix, mx.array) and not residual and node.attrs["activation"] == "none":
                siblings[x, matrix.shape[0], matrix.dtype].append(node)
    groups = {
        n: group for group in siblings.values() if 1 < len(group) <= MAX_MERGED for n in group
    }
    for node in editor:
        if group := groups.get(node):
            if node is group[0]:
                _merge(editor, group)
            editor.drop()


def _merge(editor: Editor, group: list[Node]) -> None:
    weights, biases = ([node.inputs[position] for node in group] for position in (2, 3))
    (weight,) = editor.derive(_joined_weights, *weights)
    bias = editor.derive(_joined_biases, *weights, *biases)[0] if any(biases) else None
    packed = editor.emit("fused_linear", [group[0].inputs[0], None, weight, bias])
    sizes = [matrix.shape[1] for matrix in map(editor.weight, weights) if matrix is not None]
    editor.emit("split", [packed], [node.outputs[0] for node in group], axis=-1, split=sizes)
    editor.note("projections")


def _joined_weights(*weights: mx.array) -> mx.array:
    return mx.concatenate(list(weights), 1)


def _joined_biases(*parameters: mx.array) -> mx.array:
    count = len(parameters) // 2
    return mx.concatenate(
        [
            mx.zeros_like(weight[0]) if bias is None else bias
            for weight, bias in zip(parameters[:count], parameters[count:], strict=True)
        ]
    )


def split_heads_together(editor: Editor) -> None:
    parts: dict[str, Node] = {}
    for node in editor:
        if node.op.name == "split" and _divides_a_layer(editor, node):
            parts.update(dict.fromkeys(node.outputs, node))
        elif node.op.name == "transpose" and node.attrs["perm"] == HEADS_FIRST:
            reshape = editor.producer(node.inputs[0], "reshape")
            if reshape and (split := parts.get(source := str(reshape.inputs[0]))):
                editor.replace(
                    "fused_heads",
                    split.inputs,
                    host=reshape.host,
                    part=split.outputs.index(source),
                    parts=len(split.outputs),
                    **reshape.attrs,
                )


def _divides_a_layer(editor: Editor, split: Node) -> bool:
    """Whether it cuts a linear layer's features into a few equal parts."""
    linear, sizes = editor.producer(split.inputs[0], "fused_linear"), split.attrs.get("split")
    weight = editor.weight(linear.inputs[2]) if linear and not linear.inputs[1] else None
    count = len(split.outputs)
    return (
        weight is not None
        and split.attrs["axis"] == -1
        and count <= MAX_MERGED
        and sizes == [weight.shape[1] / count] * count
    )
