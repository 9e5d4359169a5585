"""Compute each common subexpression once."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from opmill_ops.graph import Inline, Node
from opmill_ops.passes.editor import Editor
from opmill_ops.transfer import to_host

# Exporters write a constant for each use of a number or a shape. Weights are not worth comparing.
MAX_COMPARED_ELEMENTS = 16


def merge_duplicates(editor: Editor) -> None:
    first_names: dict[Hashable, str] = {}
    for name in editor.constants:
        constant = editor.constant(name)
        if constant is not None:
            is_small = constant.size <= MAX_COMPARED_ELEMENTS
            key = _contents(to_host(constant)) if is_small else id(constant)
            if (first := first_names.setdefault(key, name)) != name:
                editor.alias(name, first)
    first_nodes: dict[Hashable, Node] = {}
    for node in editor:
        if not (node.is_random or node.subgraphs):
            earlier = first_nodes.setdefault(_meaning(node), node)
            if earlier is not node:
                editor.bypass(*earlier.outputs)
                editor.note("duplicate")


def _meaning(node: Node) -> Hashable:
    return (
        node.op,
        tuple(source if isinstance(source, str) else _contents(source) for source in node.inputs),
        tuple(map(bool, node.outputs)),
        frozenset((name, _contents(attr)) for name, attr in node.attrs.items()),
        frozenset(node.host.items()),
    )


def _contents(item: Any) -> Hashable:
    """Equal only for the same bits, so that 0.0 is not -0.0, and 1 is not True."""
    if isinstance(item, Inline):
        return Inline, _contents(item.value)
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    return (repr(item),)
