"""Spare a linear layer's bias where its residual comes from a LayerNorm.

A GEMM adds a bias or a residual for free, but not both. So the norm adds the bias instead, and
the other layers that read the norm take it out again through their own biases.
"""

from collections import defaultdict

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor, Source

# Beside a larger bias, the norm's values would lose more than a few bits.
MAX_BIAS_PER_SCALE = 8


def move_biases_to_norms(editor: Editor) -> None:
    layers: defaultdict[Source, list[Node]] = defaultdict(list)
    for node in editor.graph.nodes:
        for name in node.reads if node.op.name == "fused_linear" else ():
            layers[name].append(node)
    # For each norm's result: its name with the bias added, and that bias.
    shifted: dict[Source, tuple[str, Source]] = {}
    for node in editor:
        if node.op.name == "fused_layer_norm":
            if moved := _movable_bias(editor, node, layers[node.outputs[0]]):
                inputs = [*node.inputs[:2], *editor.derive(mx.add, node.inputs[2], moved)]
                shifted[node.outputs[0]] = editor.emit(node.op.name, inputs, **node.attrs), moved
                editor.note("residual")
        elif node.op.name == "fused_linear" and not shifted.keys().isdisjoint(node.inputs[:2]):
            x, residual, weight, bias = node.inputs
            if residual in shifted:
                residual, bias = shifted[residual][0], None
            if x in shifted:
                x, added = shifted[x]
                (bias,) = editor.derive(_compensated, bias, added, weight)
            editor.replace(node.op.name, [x, residual, weight, bias], **node.attrs)


def _movable_bias(editor: Editor, norm: Node, layers: list[Node]) -> Source:
    name = norm.outputs[0]
    adders = [layer for layer in layers if layer.inputs[1] == name]
    if len(layers) != editor.readers(name) or len(adders) != 1 or len(norm.inputs) != 3:
        return None
    (adder,) = adders
    scale, shift, bias = (editor.weight(s, 1) for s in (*norm.inputs[1:], adder.inputs[3]))
    if scale is None or shift is None or bias is None or adder.attrs["activation"] != "none":
        return None
    matrices = [editor.weight(layer.inputs[2]) for layer in layers if layer.inputs[0] == name]
    fits = shift.shape == bias.shape and all(
        m is not None and len(m) == len(bias) for m in matrices
    )
    is_small = (
        bias.itemsize >= 4 and mx.abs(bias).max() <= MAX_BIAS_PER_SCALE * mx.abs(scale).mean()
    )
    return adder.inputs[3] if fits and is_small else None


def _compensated(bias: mx.array | None, added: mx.array, weight: mx.array) -> mx.array:
    excess = added @ weight
    return -excess if bias is None else bias - excess
