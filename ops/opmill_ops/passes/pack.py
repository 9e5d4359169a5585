"""Keep the weights of linear layers and embeddings in 8 or 4 bits."""

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor, Source

GROUP_SIZES = (64, 32)
# A small table, such as that of positions, would cost more accuracy than it saves memory.
MIN_TABLE_ROWS = 4096


def pack_weights(editor: Editor, bits: int) -> None:
    for node in editor:
        if node.op.name == "fused_linear":
            x, residual, weight, bias = node.inputs
            _pack_layer(editor, node, [x, residual], weight, bias, bits, transposed=True)
        elif node.op.name == "matmul":
            _pack_layer(editor, node, [node.inputs[0], None], node.inputs[1], None, bits, True)
        elif node.op.name == "gemm" and _is_layer(editor, node):
            x, weight, bias = (*node.inputs, None)[:3]
            _pack_layer(editor, node, [x, None], weight, bias, bits, not node.attrs["transB"])
        elif node.op.name == "gather" and node.attrs["axis"] == 0:
            table = editor.weight(node.inputs[0], 2)
            if table is not None and len(table) >= MIN_TABLE_ROWS and (size := _group(table, 1)):
                options = {"bits": bits, "group_size": size}
                packed = editor.derive(_packed, node.inputs[0], transposed=False, **options)
                editor.replace("packed_gather", [*packed, node.inputs[1]], **options)
                editor.note("precision")


def _is_layer(editor: Editor, gemm: Node) -> bool:
    _, weight, bias = (*gemm.inputs, None)[:3]
    matrix, vector, attrs = editor.weight(weight, 2), editor.weight(bias, 1), gemm.attrs
    if matrix is None or attrs["transA"] or not attrs["alpha"] == attrs["beta"] == 1:
        return False
    return bias is None or (vector is not None and vector.size == matrix.shape[not attrs["transB"]])


def _pack_layer(
    editor: Editor,
    node: Node,
    inputs: list[Source],
    weight: Source,
    bias: Source,
    bits: int,
    transposed: bool,
) -> None:
    matrix = editor.weight(weight, 2)
    if matrix is not None and (size := _group(matrix, 0 if transposed else 1)):
        options = {"bits": bits, "group_size": size}
        packed = editor.derive(_packed, weight, transposed=transposed, **options)
        tail = node.attrs if node.op.name == "fused_linear" else {}
        editor.replace("packed_linear", [*inputs, *packed, bias], **tail, **options)
        editor.note("precision")


def _group(matrix: mx.array, axis: int) -> int:
    """The size of the groups in which this axis can be packed, or 0."""
    sizes = () if matrix.dtype == mx.float64 else GROUP_SIZES
    return next((size for size in sizes if matrix.shape[axis] % size == 0), 0)


def _packed(matrix: mx.array, *, transposed: bool, bits: int, group_size: int) -> list[mx.array]:
    return list(mx.quantize(matrix.T if transposed else matrix, group_size, bits))
