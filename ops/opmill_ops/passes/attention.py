"""Find attention where it is spelled out."""

import math

from opmill_ops.backend import mx
from opmill_ops.dtypes import DTYPES
from opmill_ops.passes.editor import Editor
from opmill_ops.passes.patterns import RANK, Match, Pattern, call, number, value
from opmill_ops.passes.transposes import is_transpose


def _maybe_scaled(x: Pattern, label: str) -> Pattern:
    return x * number(f"{label}_factor") | x / number(f"{label}_divisor") | x


_QUERY, _KEY = value("query"), value("transposed_key")
# PyTorch's older exporter works out the default scale, and gives its root to both factors.
_SHAPE = call("shape", _QUERY, start=0, end=None)
_HEAD_SIZE = call("slice", _SHAPE, starts=[-1], ends=[2**63 - 1], steps=None)
_FLOAT_SIZE = call("cast", _HEAD_SIZE, to=DTYPES["float32"])
_ROOT = call("sqrt", number(1) / call("sqrt", _FLOAT_SIZE), label="default_scale")
_PRODUCT = call("matmul", _QUERY * _ROOT, _KEY * _ROOT) | call(
    "matmul", _maybe_scaled(_QUERY, "query"), _maybe_scaled(_KEY, "key")
)
_SCALED = _maybe_scaled(_PRODUCT, "scores")
_SCORES = _SCALED + value("mask") | _SCALED
_WEIGHTS = call("softmax", _SCORES, label="softmax") | call("softmax_v11", _SCORES, label="softmax")
# PyTorch zeroes the rows that have no key to see.
_GUARDED = call("where", call("isnan", _WEIGHTS), 0, _WEIGHTS, label="guard")
_ATTENTION = call("matmul", _WEIGHTS | _GUARDED, value("value"))


def fuse_attention(editor: Editor) -> None:
    for node in editor:
        match = _ATTENTION.match(editor, node)
        # Numbers of rank 1 add no axis to matrices.
        if not match or match[RANK] > 1 or not 0 < (scale := _scale(match)) < math.inf:
            continue
        if not is_transpose(editor.producer(match["transposed_key"], "transpose", "swap_axes")):
            continue
        key, mask = editor.emit("swap_axes", [match["transposed_key"]]), match.get("mask")
        editor.replace(
            "fused_attention",
            [match["query"], key, match["value"], *filter(None, [mask])],
            scale=scale,
            per_root_of_size="default_scale" in match,
            axis=match["softmax"].attrs["axis"],
            joins_later_axes=match["softmax"].op.name == "softmax_v11",
            zero_masked_rows="guard" in match and not _is_finite_choice(editor, mask),
        )
        editor.note("attention")


def _scale(match: Match) -> float:
    factor, divisor = (
        math.prod(number for label, number in match.items() if label.endswith(suffix))
        for suffix in ("_factor", "_divisor")
    )
    return float(factor / divisor) if divisor else math.inf


def _is_finite_choice(editor: Editor, mask: str | None) -> bool:
    """Whether the mask picks between finite constants, and so leaves each row something to see."""
    choice = editor.producer(mask, "where")
    options = [editor.weight(source) for source in choice.inputs[1:]] if choice else [None]
    return all(option is not None and mx.isfinite(option).all().item() for option in options)
