"""Find GELU and SiLU where they are spelled out."""

import math

from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import Pattern, call, fuse, value

_X = value("x")
_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)


def _halved_gate(curve: Pattern) -> Pattern:
    """`x * (1 + curve) / 2`, in each order."""
    gate = curve + 1
    return (_X * gate * 0.5) | (_X * 0.5 * gate) | (_X * (gate * 0.5)) | (_X * gate / 2)


_CUBE = call("pow", _X, 3) | _X * _X * _X
_TANH_ARGUMENT = ((_X + (_CUBE * _CUBIC | _X * _CUBIC * _X * _X)) * _SLOPE) | (
    _X * _SLOPE * (_X * _CUBIC * _X + 1)
)
_FORMS: tuple[tuple[Pattern, str, dict[str, str]], ...] = (
    (_halved_gate(call("erf", _X / math.sqrt(2) | _X * math.sqrt(0.5))), "gelu", {}),
    (_halved_gate(call("tanh", _TANH_ARGUMENT)), "gelu", {"approximate": "tanh"}),
    (_X * call("sigmoid", _X), "silu", {}),
)


def fuse_activations(editor: Editor) -> None:
    for node in editor:
        if node.op.name in ("mul", "div"):
            for pattern, op, attrs in _FORMS:
                if match := pattern.match(editor, node):
                    fuse(editor, match, op, [match["x"]], **attrs)
                    break
