"""Find rotary position embeddings where they are spelled out."""

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import call, value

_X = value("x")
_FIRST = call("slice", _X, label="first", starts=[0])
_SECOND = call("slice", _X, label="second", ends=[2**63 - 1])
_ROTARY = _X * value("cos") + call("concat", call("neg", _SECOND), _FIRST, axis=-1) * value("sin")


def fuse_rotary(editor: Editor) -> None:
    for node in editor:
        match = _ROTARY.match(editor, node)
        if not match:
            continue
        first, second = match["first"], match["second"]
        axes = first.attrs.get("axes") or []
        if len(axes) != 1 or not all(_cuts_only(part, axes) for part in (first, second)):
            continue
        bounds = {"ends": first, "starts": second}
        editor.replace(
            "fused_rotary",
            [match["x"], match["cos"], match["sin"]],
            host={name: part.host[name] for name, part in bounds.items() if name in part.host},
            axis=axes[0],
            **{name: part.attrs[name] for name, part in bounds.items() if name in part.attrs},
        )
        editor.note("rotary")


def _cuts_only(part: Node, axes: list[int]) -> bool:
    return bool(part.attrs.get("axes") == axes and part.attrs.get("steps", ()) in (None, [1]))
