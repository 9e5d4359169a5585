"""Run a float32 network in a half type.

A value becomes a half where it meets the network's weights, and stays one through the ops that
are safe in halves. Any other op gets float32, so masks, positions and shapes keep their range.
"""

import ml_dtypes

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES, DType
from opmill_ops.graph import Inline, Node
from opmill_ops.passes.editor import Editor, Source
from opmill_ops.passes.kinds import BOUNDED_ELEMENTWISE, MOVEMENT, names
from opmill_ops.passes.twins import Twins
from opmill_ops.values import mx_dtype

# The ops that hold a network's weights.
_LAYERS = names(
    "fused_linear fused_conv matmul gemm fused_matmul gemm_with_activation projected_attention "
    "conv conv_channels_last conv_with_activation conv_transpose conv_transpose_channels_last"
)
_POOLS = names("max_pool average_pool global_average_pool global_max_pool")
# Each of these sums in float32, if it sums at all.
_FOLLOWERS = names(
    "fused_layer_norm fused_rms_norm layer_norm skip_layer_norm skip_rms_norm batch_norm "
    "instance_norm group_norm fused_attention attention multi_head_attention fused_heads "
    "fused_rotary fused_row bias_gelu fast_gelu quick_gelu softmax softmax_v11 mean pad resize"
).union(BOUNDED_ELEMENTWISE, MOVEMENT, _POOLS, (f"{pool}_channels_last" for pool in _POOLS))
_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")
# A smaller float32 table may hold angles or thresholds, and not embeddings.
MIN_TABLE_ELEMENTS = 1 << 12


def halve(editor: Editor, dtype: str) -> None:
    halves = _Halves(editor, dtype)
    for node in editor:
        halves.convert(node)


class _Halves:
    def __init__(self, editor: Editor, dtype: str) -> None:
        self._editor = editor
        self._dtype = DTYPES[dtype]
        self._twins = Twins(editor)
        self._casts: dict[str, str] = {}

    def convert(self, node: Node) -> None:
        if node.op.name == "shape" and node.inputs[0] in self._twins:
            self._editor.replace("shape", [self._twins[node.inputs[0]]], **node.attrs)
            return
        # The inputs that share the first one's dtype. A mask or an index has its own.
        first = node.op.tensors[0].takes if node.op.tensors else None
        tied = {
            position: source
            for position, source in enumerate(node.inputs)
            if isinstance(source, str)
            and (param := node.op.param_at(position)).takes is first
            and (param.tied or position == 0)
        }
        if self._holds_weights(node, [*tied.values()]):
            self._editor.note("precision")
        elif not self._follows(node, [*tied.values()]):
            return
        inputs = [self._half(tied[i]) if i in tied else s for i, s in enumerate(node.inputs)]
        self._twins.run(node, inputs, self._restore)

    def _holds_weights(self, node: Node, sources: list[str]) -> bool:
        weights = [w for w in map(self._editor.weight, sources) if w is not None and w.ndim > 1]
        is_table = node.op.name == "gather" and any(w.size >= MIN_TABLE_ELEMENTS for w in weights)
        return (
            (is_table or node.op.name in _LAYERS)
            and any(weight.dtype == mx.float32 for weight in weights)
            and self._constants_fit(node, sources)
        )

    def _follows(self, node: Node, sources: list[str]) -> bool:
        name, halves = node.op.name, [source in self._twins for source in sources]
        if not (any(halves) and (name in _FOLLOWERS or name in _LAYERS)):
            return False
        # Further results are indices or statistics.
        if (len(node.outputs) > 1 and name != "split") or any(
            isinstance(source, Inline) for source in node.inputs
        ):
            return False
        # What was computed in float32 may be a mask, and a square may overflow.
        if name in _ARITHMETIC and (
            len(set(sources)) == 1
            or any(s not in self._twins and s not in self._editor.constants for s in sources)
        ):
            return False
        return self._constants_fit(node, sources)

    def _constants_fit(self, node: Node, sources: list[str]) -> bool:
        """Whether the half keeps each constant's magnitude: -3.4e38 and 1e-12 would be lost."""
        half = ml_dtypes.finfo(self._dtype)
        for constant in map(self._editor.weight, sources):
            if constant is not None:
                peak = float(mx.maximum(constant.max(), -constant.min()))
                may_vanish = peak == 0 or (constant.ndim == 1 and node.op.name in _LAYERS)
                if peak > float(half.max) or (
                    peak < float(half.smallest_normal) and not may_vanish
                ):
                    return False
        return True

    def _half(self, source: str) -> Source:
        if source in self._twins:
            return self._twins[source]
        if source in self._editor.constants:
            return self._editor.derive(_rounded, source, dtype=self._dtype)[0]
        if source not in self._casts:
            self._casts[source] = self._editor.emit("cast", [source], to=self._dtype)
        return self._casts[source]

    def _restore(self, twin: str, name: str) -> None:
        self._editor.emit("cast", [twin], [name], to=DTYPES["float32"])


def _rounded(constant: mx.array, *, dtype: DType) -> mx.array:
    return constant.astype(mx_dtype(dtype))
