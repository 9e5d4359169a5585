"""Find LayerNorm and RMSNorm where they are spelled out, with their scales and biases."""

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import RANK, Match, Pattern, call, fuse, number, value

_X = value("x")
_MEAN = call("mean", _X, label="mean", keepdims=True)


def _root_mean_square(x: Pattern) -> Pattern:
    squares = call("mean", call("pow", x, 2) | x * x, label="squares", keepdims=True)
    return call("sqrt", squares + number("epsilon"))


def _inverse(x: Pattern) -> Pattern:
    return call("reciprocal", x) | number(1) / x


def _normalized(x: Pattern) -> Pattern:
    return x / _root_mean_square(x) | x * _inverse(_root_mean_square(x))


_LAYER_NORM = _normalized(_X - _MEAN)
_RMS_NORM = _normalized(_X)
# Keras multiplies out: x * gain + (bias - mean * gain).
_GAIN = _inverse(_root_mean_square(_X - _MEAN)) * value("scale")
_KERAS_LAYER_NORM = _X * _GAIN + (value("bias") - _MEAN * _GAIN)


def fuse_norms(editor: Editor) -> None:
    for node in editor:
        if node.op.name == "layer_norm" and node.attrs["axis"] == -1 and len(node.outputs) == 1:
            if all(editor.weight(source, 1) is not None for source in node.inputs[1:]):
                epsilon = node.attrs["epsilon"]
                editor.replace("fused_layer_norm", node.inputs, axes=[-1], epsilon=epsilon)
                editor.note("layer_norm")
        elif node.op.name in ("add", "mul", "div") and not _fuse(editor, node):
            _absorb_parameter(editor, node)


def _fuse(editor: Editor, node: Node) -> bool:
    for pattern, op in (
        (_LAYER_NORM | _KERAS_LAYER_NORM, "fused_layer_norm"),
        (_RMS_NORM, "fused_rms_norm"),
    ):
        if (match := pattern.match(editor, node)) and (axes := _axes(match)):
            inputs = [match[label] for label in ("x", "scale", "bias") if label in match]
            fuse(editor, match, op, inputs, axes=axes, epsilon=match["epsilon"])
            return True
    return False


def _axes(match: Match) -> list[int] | None:
    """The axes of its means, if they are fixed and agree."""
    axes: list[int] | None = match["squares"].attrs.get("axes")
    # An exponent of a higher rank could move the axes that count from the front.
    if match[RANK] > 1 and max(axes or [0]) >= 0:
        return None
    return axes if "mean" not in match or match["mean"].attrs.get("axes") == axes else None


def _absorb_parameter(editor: Editor, node: Node) -> None:
    for source, parameter in (node.inputs, node.inputs[::-1]):
        norm = editor.sole_producer(source, "fused_layer_norm", "fused_rms_norm")
        if norm is None or editor.weight(parameter) is None:
            continue
        x, scale, bias = (*norm.inputs, None, None)[:3]
        if node.op.name == "mul" and scale is None and bias is None:
            return editor.replace(norm.op.name, [x, parameter], **norm.attrs)
        if node.op.name == "add" and bias is None and norm.op.name == "fused_layer_norm":
            return editor.replace(norm.op.name, [x, scale, parameter], **norm.attrs)
    return None
