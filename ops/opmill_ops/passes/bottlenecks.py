"""Give the middle convolution of a residual bottleneck the relus on both its sides."""

from opmill_ops.passes.editor import Editor


def fuse_bottlenecks(editor: Editor) -> None:
    for node in editor:
        conv = node.op.name == "relu" and editor.sole_producer(node.inputs[0], "conv_channels_last")
        linear = conv and editor.sole_producer(conv.inputs[0], "fused_linear")
        if conv and linear and linear.attrs["activation"] == "relu" and linear.inputs[1] is None:
            x = editor.emit("fused_linear", linear.inputs)
            editor.replace("fused_conv", [x, *conv.inputs[1:]], **conv.attrs)
            editor.note("bottleneck")
