"""Write the two einsums of Keras' attention as matmuls, the form in which attention is found."""

from opmill_ops.kernels.fused_attention import HEADS_FIRST
from opmill_ops.passes.editor import Editor

_SCORES, _AVERAGE = "aecd,abcd->acbe", "acbe,aecd->abcd"


def lower_einsums(editor: Editor) -> None:
    for node in editor:
        if node.op.name != "einsum" or len(node.inputs) != 2:
            continue
        if node.attrs["equation"] == _SCORES:
            key = editor.emit("transpose", node.inputs[:1], perm=[0, 2, 3, 1])
            query = editor.emit("transpose", node.inputs[1:], perm=HEADS_FIRST)
            editor.replace("matmul", [query, key])
        elif node.attrs["equation"] == _AVERAGE:
            value = editor.emit("transpose", node.inputs[1:], perm=HEADS_FIRST)
            averaged = editor.emit("matmul", [node.inputs[0], value])
            editor.replace("transpose", [averaged], perm=HEADS_FIRST)
