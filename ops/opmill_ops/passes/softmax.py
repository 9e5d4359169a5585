"""Find softmax and its logarithm where they are spelled out."""

from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import call, fuse, value

_SHIFTED = value("x") - call("max", value("x"), label="max", keepdims=True)
_WEIGHTS = call("exp", _SHIFTED)
_TOTAL = call("sum", _WEIGHTS, label="sum", keepdims=True)
_FORMS = {"softmax": _WEIGHTS / _TOTAL, "log_softmax": _SHIFTED - call("log", _TOTAL)}


def fuse_softmax(editor: Editor) -> None:
    for node in editor:
        for op, pattern in _FORMS.items():
            if match := pattern.match(editor, node):
                axes = match["max"].attrs.get("axes") or []
                if len(axes) == 1 and match["sum"].attrs.get("axes") == axes:
                    fuse(editor, match, op, [match["x"]], axis=axes[0])
