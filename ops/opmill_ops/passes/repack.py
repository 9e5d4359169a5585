"""Split the work on a MatMulNBits node's weights off, for constant folding to do once."""

from typing import Any

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor
from opmill_ops.registry import ALL_OPS


def repack_weights(editor: Editor) -> None:
    for node in editor:
        x, codes, scales, zero_points, block_indices, bias = (*node.inputs, *[None] * 6)[:6]
        if node.op.name == "matmul_nbits" and block_indices is None:
            parts = [editor.fresh_name(part) for part in ("weights", "scales", "biases")]
            stored = [codes, scales, zero_points]
            editor.emit("repack_nbits", stored, parts, **_attrs_for("repack_nbits", node))
            editor.replace(
                "repacked_matmul", [x, *parts, bias], **_attrs_for("repacked_matmul", node)
            )


def _attrs_for(op: str, node: Node) -> dict[str, Any]:
    return {name: node.attrs[name] for name in ALL_OPS[op].attr_params}
