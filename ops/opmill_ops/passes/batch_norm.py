"""Fold BatchNorm into the weights of the convolution or gemm before it."""

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.kernels.axes import along
from opmill_ops.passes.editor import Editor


def fold_batch_norm(editor: Editor) -> None:
    for node in editor:
        if not _is_inference_norm(node):
            continue
        layer = editor.sole_producer(node.inputs[0], "conv", "conv_transpose", "gemm")
        if layer is None or (axis := _output_axis(layer)) is None:
            continue
        x, weight, bias = (*layer.inputs, None)[:3]
        kernel, statistics = editor.weight(weight), node.inputs[1:]
        # A shared weight would be copied for each norm, and a half would be rounded again.
        if (
            kernel is None
            or kernel.ndim < 2
            or kernel.itemsize < 4
            or not editor.has_one_reader(weight)
        ):
            continue
        vectors = [editor.weight(source, 1) for source in (*statistics, *filter(None, [bias]))]
        if all(vector is not None and vector.size == kernel.shape[axis] for vector in vectors):
            epsilon = node.attrs["epsilon"]
            folded = editor.derive(_folded, weight, bias, *statistics, axis=axis, epsilon=epsilon)
            editor.replace(layer.op.name, [x, *folded], **layer.attrs)
            editor.note("batch_norm")


def _is_inference_norm(node: Node) -> bool:
    plain = (node.op.name == "batch_norm" and not node.attrs["training_mode"]) or (
        node.op.name == "batch_norm_6" and node.attrs["spatial"]
    )
    return bool(plain) and len(node.inputs) == 5 and len(node.outputs) == 1


def _output_axis(layer: Node) -> int | None:
    """The axis of the layer's weight that has an entry for each channel of its result."""
    if layer.op.name == "gemm":
        return None if layer.attrs["beta"] != 1 else 0 if layer.attrs["transB"] else 1
    if layer.op.name == "conv_transpose":
        return 1 if layer.attrs["group"] == 1 else None
    return 0


def _folded(
    weight: mx.array, bias: mx.array | None, *statistics: mx.array, axis: int, epsilon: float
) -> tuple[mx.array, mx.array]:
    scale, shift, mean, variance = (each.astype(weight.dtype) for each in statistics)
    gain = scale / mx.sqrt(variance + mx.array(epsilon, weight.dtype))
    offset = -mean if bias is None else bias - mean
    return weight * along(gain, axis, weight.ndim), offset * gain + shift
