"""Drop nodes that change nothing: identities, dropout outside training, and needless casts."""

from dataclasses import replace

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor
from opmill_ops.passes.kinds import ELEMENTWISE, MOVEMENT
from opmill_ops.values import type_name

_KEEPS_DTYPE = ELEMENTWISE | MOVEMENT | {"pow", "mean", "sum", "matmul", "softmax", "layer_norm"}


def drop_identities(editor: Editor) -> None:
    dtypes = {name: type_name(value) for name, value in editor.constants.items()}
    dtypes |= {p.name: p.dtype.name for p in editor.graph.inputs if p.dtype and p.kind == "tensor"}
    for node in editor:
        source = node.inputs[0] if node.inputs else None
        if not isinstance(source, str) or not node.outputs:
            continue
        name, given = node.op.name, dtypes.get(source)
        if name == "identity" or (name == "cast" and _is_ordinary_cast_to(node, given)):
            editor.bypass(source)
        elif _is_idle_dropout(node):
            # It stays only if its mask is read.
            editor.append(replace(node, outputs=("", *node.outputs[1:])))
            editor.bypass(source)
        elif name == "cast":
            dtypes[node.outputs[0]] = node.attrs["to"].name
        elif name == "shape":
            dtypes[node.outputs[0]] = "int64"
        elif name in _KEEPS_DTYPE and given:
            dtypes[node.outputs[0]] = given


def _is_ordinary_cast_to(node: Node, dtype: str | None) -> bool:
    """A cast to a float8 type may saturate even a tensor of that type."""
    return node.attrs["to"].name == dtype and not node.attrs["to"].name.startswith("float8")


def _is_idle_dropout(node: Node) -> bool:
    return bool(
        node.op.name == "dropout_v7"
        or (node.op.name == "dropout_v6" and node.attrs["is_test"])
        or (node.op.name == "dropout" and node.attrs.get("training_mode") is False)
    )
