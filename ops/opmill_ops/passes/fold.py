"""Compute once what depends on constants alone."""

import time
from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.binding import with_constant_attrs
from opmill_ops.errors import OpmillError
from opmill_ops.graph import Node
from opmill_ops.interpreter import run_node
from opmill_ops.limits import Limits
from opmill_ops.passes.editor import Editor
from opmill_ops.trace import Mode, Run, Trace, activate
from opmill_ops.values import Value, bytes_in, map_arrays

# A result may be this much larger than the constants that it replaces, as repacked weights are.
FREE_GROWTH = 1.25
# How much folding may add to a model besides.
MAX_GROWTH_BYTES = 16 << 20
MAX_SECONDS = 30


class FoldConstants:
    def __init__(self, limits: Limits) -> None:
        self._run = Run(limits, on_gpu=False, deadline=time.monotonic() + MAX_SECONDS)
        self._room: float = MAX_GROWTH_BYTES
        # The ids of constants that have paid for a fold. A subgraph may share one, but not pay twice.
        self._spent: set[int] = set()

    def __call__(self, editor: Editor) -> None:
        for node in editor:
            try:
                editor.substitute(node := with_constant_attrs(node, editor.constants))
                results = self._results(editor, node)
            except OpmillError:
                # It may be in a branch that never runs. If it does run, that request is told why.
                continue
            if results is not None:
                editor.constants.update(zip(node.outputs, results, strict=True))
                editor.drop()
                editor.note("constant")

    def _results(self, editor: Editor, node: Node) -> Sequence[Value] | None:
        if node.is_random or node.subgraphs or not all(n in editor.constants for n in node.reads):
            return None
        self._run.check_deadline()
        values = {name: editor.constants[name] for name in node.reads}
        with activate(Trace(self._run, Mode.FOLD)) as trace:
            results = run_node(node, values, trace)
        if node.op.name == "identity":
            return results
        freed = [
            value
            for name, value in values.items()
            if editor.has_one_reader(name) and id(value) not in self._spent
        ]
        growth = bytes_in(results) - FREE_GROWTH * bytes_in(freed)
        # Half, so that one large result leaves room for the many small ones.
        if growth > self._room / 2:
            return None
        self._room -= max(growth, 0)
        self._spent.update(map(id, freed))
        return [map_arrays(mx.contiguous, result) for result in results]
