"""Carry values through a graph in another form, such as another layout or dtype."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opmill_ops.graph import Node
from opmill_ops.passes.editor import Editor, Source


class Twins(dict[Source, str]):
    """For each value that has been put in the other form, the name that it has there."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def run(
        self,
        node: Node,
        inputs: Sequence[Source],
        restore: Callable[[str, str], object],
        **attrs: Any,
    ) -> None:
        """Run the node at hand on twins. `restore` defines each result again, from its twin.

        What it emits is pruned unless a node that can't take the twin needs it.
        """
        editor = self._editor
        outputs = tuple(name and editor.fresh_name(name) for name in node.outputs)
        attrs = {**node.attrs, **attrs}
        editor.append(replace(node, inputs=tuple(inputs), outputs=outputs, attrs=attrs))
        editor.drop()
        for name, twin in zip(node.outputs, outputs, strict=True):
            if name:
                self[name] = twin
                restore(twin, name)
