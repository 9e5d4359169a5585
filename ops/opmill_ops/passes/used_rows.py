"""Where one row of a result is taken, such as the first token's, compute that row alone."""

from collections import Counter, defaultdict

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor, Source


def compute_used_rows(editor: Editor) -> None:
    feeders = _feeders(editor)
    for node in editor:
        if any(each.op.name == "fused_linear" for each in feeders.get(node, ())):
            _narrow(editor, node, feeders[node][::-1])


def _feeders(editor: Editor) -> dict[Node, list[Node]]:
    """For each gather of one entry, the row-wise nodes that serve it alone, last first."""
    feeders: defaultdict[Node, list[Node]] = defaultdict(list)
    served: defaultdict[Source, Counter[Node]] = defaultdict(Counter)
    for node in reversed(editor.graph.nodes):
        if node.op.name == "gather" and _index(editor, node) is not None:
            served[node.inputs[0]][node] += 1
        elif _is_row_wise(editor, node) and len(gathers := served[node.outputs[0]]) == 1:
            ((gather, count),) = gathers.items()
            if count == editor.readers(node.outputs[0]):
                feeders[gather].append(node)
                for source in node.reads:
                    served[source][gather] += 1
    return feeders


def _index(editor: Editor, gather: Node) -> int | None:
    index = editor.constant(gather.inputs[1])
    if index is None or index.ndim or not mx.issubdtype(index.dtype, mx.integer):
        return None
    return int(index)


def _is_row_wise(editor: Editor, node: Node) -> bool:
    return node.op.name == "fused_linear" or (
        node.op.name in ("fused_layer_norm", "fused_rms_norm")
        and node.attrs["axes"] == [-1]
        and all(each is None or editor.weight(each, 1) is not None for each in node.inputs[1:])
    )


def _narrow(editor: Editor, gather: Node, feeders: list[Node]) -> None:
    # The full nodes stay for their shape, which costs no evaluation.
    host = {"shape": editor.emit("shape", gather.inputs[:1])}
    row = {"axis": gather.attrs["axis"], "index": _index(editor, gather)}
    narrowed: dict[Source, str] = {}
    for node in feeders:
        count = 2 if node.op.name == "fused_linear" else 1
        for source in node.inputs[:count]:
            if source and source not in narrowed:
                narrowed[source] = editor.emit("fused_row", [source], host=host, **row)
        inputs = [*map(narrowed.get, node.inputs[:count]), *node.inputs[count:]]
        narrowed[node.outputs[0]] = editor.emit(node.op.name, inputs, **node.attrs)
    spread = editor.emit("expand", [narrowed[gather.inputs[0]]], host=host)
    editor.replace("gather", [spread, gather.inputs[1]], **gather.attrs)
    editor.note("used_rows")
