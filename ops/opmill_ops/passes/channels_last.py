"""Keep a convolutional network in MLX's layout, with its channels on the last axis."""

from dataclasses import replace
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.graph import Inline, Node
from opmill_ops.kernels.sliding import CHANNELS_LAST
from opmill_ops.passes.editor import Editor, Source
from opmill_ops.passes.kinds import ELEMENTWISE
from opmill_ops.passes.twins import Twins

_NORMS = ("batch_norm", "instance_norm", "group_norm")
_REDUCTIONS = ("mean", "sum", "max")


def keep_channels_last(editor: Editor) -> None:
    layout = _Layout(editor)
    for node in editor:
        layout.move(node)


class _Layout:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._twins = Twins(editor)
        self._ranks: dict[Source, int] = {}

    def move(self, node: Node) -> None:
        twin_op, moved = CHANNELS_LAST.get(node.op, (node.op, 0))
        weight = self._editor.constant(node.inputs[1]) if moved == 2 else None
        is_fed = bool(moved) and node.inputs[0] not in self._editor.constants
        if weight is not None and weight.size and weight.ndim >= 3 and is_fed:
            inputs = [self._moved(source, weight.ndim) for source in node.inputs[:2]]
            self._run(replace(node, op=twin_op), [*inputs, *node.inputs[2:]], weight.ndim)
            self._editor.note("channels_last")
        elif not (rank := max((self._ranks.get(s, 0) for s in node.reads), default=0)):
            return
        elif node.op.name in ELEMENTWISE and self._all_follow(node, rank, lowest=0):
            self._run(node, [self._moved(source, rank) for source in node.inputs], rank)
        elif node.op.name == "concat" and self._all_follow(node, rank, lowest=rank):
            if attrs := _moved_attrs(node, rank):
                self._run(node, [self._moved(s, rank) for s in node.inputs], rank, **attrs)
        elif node.inputs and self._ranks.get(node.inputs[0]) == rank:
            inputs = [self._twins[node.inputs[0]], *node.inputs[1:]]
            if moved == 1:
                self._run(replace(node, op=twin_op), inputs, rank)
            elif node.op.name != "concat" and (attrs := _moved_attrs(node, rank)):
                self._run(node, inputs, rank, **attrs)

    def _all_follow(self, node: Node, rank: int, lowest: int) -> bool:
        """Whether each input is in this layout already, or is a constant that can be put in it."""
        return all(
            source is None
            or isinstance(source, Inline)
            or self._ranks.get(source) == rank
            or ((c := self._editor.constant(source)) is not None and lowest <= c.ndim <= rank)
            for source in node.inputs
        )

    def _moved(self, source: Source, rank: int) -> Source:
        if not isinstance(source, str):
            return source
        if (constant := self._editor.constant(source)) is not None:
            return self._editor.derive(_constant, source, rank=rank)[0] if constant.ndim else source
        if self._ranks.get(source) != rank:
            self._twins[source] = self._editor.emit("transpose", [source], perm=_order(rank))
            self._ranks[source] = rank
        return self._twins[source]

    def _run(self, node: Node, inputs: list[Source], rank: int, **attrs: Any) -> None:
        def restore(twin: str, name: str) -> None:
            self._editor.emit("transpose", [twin], [name], perm=[0, rank - 1, *range(1, rank - 1)])
            self._ranks[name] = rank

        self._twins.run(node, inputs, restore, **attrs)


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _constant(constant: mx.array, *, rank: int) -> mx.array:
    return constant.reshape(*[1] * (rank - constant.ndim), *constant.shape).transpose(_order(rank))


def _moved_attrs(node: Node, rank: int) -> dict[str, Any]:
    """What to change for the node to work on the other layout. Nothing, if it can't."""
    name, attrs, order = node.op.name, node.attrs, _order(rank)
    if name in _NORMS and len(node.outputs) == 1:
        return {"channels_last": True}
    if name in ("concat", "split") and -rank <= attrs["axis"] < rank:
        return {"axis": order.index(attrs["axis"] % rank)}
    if name in ("pad", "resize") and attrs.get("axes", ()) is None:
        return {"axes": [order.index(axis) for axis in range(rank)]}
    if name in ("pad", "resize", "slice") or (name in _REDUCTIONS and attrs["keepdims"]):
        axes = attrs.get("axes")
        if axes and all(-rank <= axis < rank for axis in axes):
            return {"axes": [order.index(axis % rank) for axis in axes]}
    return {}
