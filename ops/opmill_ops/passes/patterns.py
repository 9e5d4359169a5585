"""Arithmetic written in Python, to be looked for among a graph's nodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opmill_ops.backend import mx
from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor, Source

# What the pattern's labels stand for: values' names, numbers and nodes.
Match: TypeAlias = dict[str, Any]
Operand: TypeAlias = "Pattern | float"

# The highest rank among a match's numbers, which broadcasting gives its result too.
RANK = "rank"
_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True)
class Pattern:
    # Each way in which the value fits, given what is bound so far.
    fits: Callable[[Editor, Source | Node, Match], Iterator[Match]]

    def match(self, editor: Editor, node: Node) -> Match | None:
        return next(self.fits(editor, node, {RANK: 0}), None)

    def __or__(self, other: "Pattern") -> "Pattern":
        def fits(editor: Editor, source: Source | Node, bound: Match) -> Iterator[Match]:
            yield from self.fits(editor, source, bound)
            yield from other.fits(editor, source, bound)

        return Pattern(fits)

    def __add__(self, other: Operand) -> "Pattern":
        return call("add", self, other)

    def __sub__(self, other: Operand) -> "Pattern":
        return call("sub", self, other)

    def __mul__(self, other: Operand) -> "Pattern":
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> "Pattern":
        return call("div", self, other)


def value(label: str) -> Pattern:
    """Any value, and the same one wherever the label appears."""

    def fits(editor: Editor, source: Source | Node, bound: Match) -> Iterator[Match]:
        if isinstance(source, str) and bound.get(label, source) == source:
            yield bound | {label: source}

    return Pattern(fits)


def number(wanted: str | float) -> Pattern:
    """A constant with one element: any under a label, or a given one to its dtype's precision."""

    def fits(editor: Editor, source: Source | Node, bound: Match) -> Iterator[Match]:
        constant = None if isinstance(source, Node) else editor.constant(source)
        if constant is None or constant.size != 1:
            return
        found = float(constant.item())  # type: ignore[arg-type]
        bound = bound | {RANK: max(bound[RANK], constant.ndim)}
        if isinstance(wanted, str):
            yield bound | {wanted: found}
        elif abs(found - wanted) <= _rounding(constant.dtype, wanted):
            yield bound

    return Pattern(fits)


def _rounding(dtype: mx.Dtype, wanted: float) -> float:
    is_exact = wanted % 0.5 == 0 or not mx.issubdtype(dtype, mx.floating)
    return 0 if is_exact else abs(wanted) * mx.finfo(dtype).eps


def call(op: str, *operands: Operand, label: str = "", **attrs: Any) -> Pattern:
    """The result of that op with these attributes. A label binds the node, the same each time.

    A pattern as an attribute stands for the value from which that attribute is read.
    """
    patterns = [p if isinstance(p, Pattern) else number(p) for p in operands]
    orders = [patterns, patterns[::-1]] if op in _COMMUTATIVE else [patterns]
    hosted = {name: attr for name, attr in attrs.items() if isinstance(attr, Pattern)}
    fixed = {name: attr for name, attr in attrs.items() if name not in hosted}

    def fits(editor: Editor, source: Source | Node, bound: Match) -> Iterator[Match]:
        node = source if isinstance(source, Node) else editor.producer(source, op)
        if (
            node
            and node.op.name == op
            and len(node.inputs) == len(patterns)
            and bound.get(label, node) is node
            and all(name in node.attrs and node.attrs[name] == fixed[name] for name in fixed)
        ):
            sources = [*node.inputs, *map(node.host.get, hosted)]
            bound = bound | {label: node} if label else bound
            for order in orders:
                yield from _all_fit(editor, [*order, *hosted.values()], sources, bound)

    return Pattern(fits)


def _all_fit(
    editor: Editor, patterns: Sequence[Pattern], sources: Sequence[Source], bound: Match
) -> Iterator[Match]:
    if not patterns:
        yield bound
        return
    for extended in patterns[0].fits(editor, sources[0], bound):
        yield from _all_fit(editor, patterns[1:], sources[1:], extended)


def fuse(editor: Editor, match: Match, op: str, inputs: Sequence[Source], **attrs: Any) -> None:
    """Replace the matched node by one op, keeping the axes that the pattern's numbers add."""
    if match[RANK]:
        editor.replace("expand", [editor.emit(op, inputs, **attrs)], shape=[1] * match[RANK])
    else:
        editor.replace(op, inputs, **attrs)
    editor.note(op.removeprefix("fused_"))
