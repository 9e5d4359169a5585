"""Make one node of a matmul with constant weights, and its bias, activation and residual."""

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.kernels.fused_linear import Activation
from opmill_ops.passes.editor import Editor, Source


def fuse_linear(editor: Editor) -> None:
    for node in editor:
        if node.op.name == "conv_channels_last" and _is_pointwise(editor, node):
            x, weight, bias = (*node.inputs, None)[:3]
            editor.replace("fused_linear", [x, None, *editor.derive(_as_matrix, weight), bias])
        elif node.op.name == "matmul" and editor.weight(node.inputs[1], 2) is not None:
            editor.replace("fused_linear", [node.inputs[0], None, node.inputs[1], None])
            editor.note("linear")
        elif node.op.name in ("add", "mul"):
            first, second = node.inputs
            absorb = _absorb_sum if node.op.name == "add" else _absorb_factor
            if not absorb(editor, first, second):
                absorb(editor, second, first)
        elif activation := _activation(node):
            linear = editor.sole_producer(node.inputs[0], "fused_linear")
            if linear and linear.attrs["activation"] == "none":
                adds_first = linear.inputs[1] is not None
                editor.replace(
                    "fused_linear", linear.inputs, activation=activation, adds_first=adds_first
                )


def _is_pointwise(editor: Editor, conv: Node) -> bool:
    """Whether it maps each position's channels, and nothing else."""
    _, weight, bias = (*conv.inputs, None)[:3]
    kernel, vector, attrs = editor.weight(weight), editor.weight(bias, 1), conv.attrs
    return (
        kernel is not None
        and (bias is None or (vector is not None and vector.size == len(kernel)))
        and {attrs["group"], *kernel.shape[1:-1], *(attrs["strides"] or ())} == {1}
        and not any(attrs["pads"] or ())
    )


def _as_matrix(kernel: mx.array) -> mx.array:
    return kernel.flatten(1).T


def _open(editor: Editor, source: Source) -> Node | None:
    """The layer that gives this value, if it can still take a residual."""
    linear = editor.sole_producer(source, "fused_linear")
    return linear if linear and linear.inputs[1] is None else None


def _bare(editor: Editor, source: Source) -> Node | None:
    linear = _open(editor, source)
    return linear if linear and linear.attrs["activation"] == "none" else None


def _absorb_sum(editor: Editor, source: Source, addend: Source) -> bool:
    if not (linear := _open(editor, source)) or addend == source:
        return False
    x, _, weight, bias = linear.inputs
    vector, matrix = editor.weight(addend, 1), editor.weight(weight)
    fits = vector is not None and matrix is not None and vector.shape == matrix.shape[1:]
    if fits and bias is None and _bare(editor, source):
        editor.replace("fused_linear", [x, None, weight, addend])
    else:
        editor.replace("fused_linear", [x, addend, weight, bias], **linear.attrs)
    return True


def _absorb_factor(editor: Editor, source: Source, factor: Source) -> bool:
    linear, number = _bare(editor, source), editor.weight(factor, 0)
    # In a half, the scaled weights could vanish or overflow.
    if not linear or number is None or number.itemsize < 4 or not 1e-3 < abs(number) < 1e3:
        return False
    x, _, *parameters = linear.inputs
    if not all(each is None or editor.has_one_reader(each) for each in parameters):
        return False
    scaled = [each and editor.derive(mx.multiply, each, factor)[0] for each in parameters]
    editor.replace("fused_linear", [x, None, *scaled])
    return True


def _activation(node: Node) -> Activation | None:
    if node.op.name == "gelu":
        return "gelu" if node.attrs["approximate"] == "none" else "gelu_tanh"
    if node.op.name == "silu" and node.attrs["alpha"] == 1:
        return "silu"
    return "relu" if node.op.name == "relu" else None
