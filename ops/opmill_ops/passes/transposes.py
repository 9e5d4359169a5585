"""Turn runs of transposes into one, or none."""

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import Pattern, call, value

_INT64_MAX = 2**63 - 1


def merge_transposes(editor: Editor) -> None:
    for node in editor:
        if node.op.name == "reshape" and (source := _swapped_through_reshapes(editor, node)):
            _transpose(editor, source, None)
        elif is_transpose(node):
            _transpose(editor, str(node.inputs[0]), node.attrs.get("perm"))


def is_transpose(node: Node | None) -> bool:
    """Whether it is a `transpose` with a plain permutation, or swaps the last two axes."""
    if node is None or node.op.name != "transpose":
        return node is not None and node.attrs == {"axis1": -2, "axis2": -1}
    perm = node.attrs["perm"] or ()
    return len(perm) > 1 and sorted(perm) == list(range(len(perm)))


def _transpose(editor: Editor, source: str, perm: list[int] | None) -> None:
    """Replace the node by a transpose of `source`. Without `perm`, of its last two axes."""
    inner = editor.producer(source, "transpose", "swap_axes")
    if inner and is_transpose(inner):
        rank = len(perm or inner.attrs.get("perm") or range(2))
        first, second = (p or _last_swapped(rank) for p in (inner.attrs.get("perm"), perm))
        if len(first) == len(second):
            source, perm = str(inner.inputs[0]), [first[axis] for axis in second]
    if perm is None:
        editor.replace("swap_axes", [source])
    elif perm == sorted(perm):
        editor.bypass(source)
    else:
        editor.replace("transpose", [source], perm=perm)


def _last_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _sizes(start: int, end: int) -> Pattern:
    shape = call("shape", value("x"), start=0, end=None)
    return call("slice", shape, starts=[start], ends=[end], steps=None)


_LEADING, _ROWS, _COLUMNS = _sizes(-_INT64_MAX - 1, -2), _sizes(-2, -1), _sizes(-1, _INT64_MAX)
_STACKED = call("reshape", value("x"), shape=call("concat", -1, _ROWS, _COLUMNS))
_SWAPPED = call(
    "reshape",
    call("transpose", _STACKED, perm=[0, 2, 1]),
    shape=call("concat", _LEADING, _COLUMNS, _ROWS),
)


def _swapped_through_reshapes(editor: Editor, node: Node) -> str | None:
    """PyTorch's exporter transposes attention's keys by way of a stack of matrices."""
    match = _SWAPPED.match(editor, node)
    return match["x"] if match else None
