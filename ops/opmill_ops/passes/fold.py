"""Compute once what depends on constants alone."""

import time
from collections import Counter
from collections.abc import Sequence

from opmill_ops.backend import mx
from opmill_ops.binding import with_constant_attrs
from opmill_ops.errors import OpmillError
from opmill_ops.graph import Node
from opmill_ops.interpreter import run_node
from opmill_ops.limits import Limits
from opmill_ops.passes.editor import Editor
from opmill_ops.trace import Mode, Run, Trace, activate
from opmill_ops.values import Value, bytes_in, evaluate, map_arrays

# How much folding may add to a model, beyond the constants that it replaces.
MAX_GROWTH_BYTES = 16 << 20
# Packed weights gain biases, and small blocks are padded.
MAX_REPACKED_RATIO = 3
MAX_SECONDS = 30


class FoldConstants:
    """A pass with one budget for a graph and its subgraphs."""

    def __init__(self, limits: Limits) -> None:
        self._run = Run(limits, on_gpu=False, deadline=time.monotonic() + MAX_SECONDS)
        self._room = MAX_GROWTH_BYTES
        # Subgraphs may share a constant, but it makes room only once.
        self._spent: set[str] = set()

    def __call__(self, editor: Editor) -> None:
        graph = editor.graph
        readers = Counter(name for node in graph.nodes for name in node.reads)
        readers.update(port.name for port in graph.outputs)
        for node in editor:
            last_uses = [name for name in node.reads if readers[name] == 1]
            try:
                editor.substitute(bound := with_constant_attrs(node, editor.constants))
                results = self._results(bound, editor.constants, last_uses)
            except OpmillError:
                # It may be in a branch that never runs. If it does run, that request is told why.
                continue
            if results is not None:
                for name in last_uses:
                    del editor.constants[name]
                editor.constants.update(zip(node.outputs, results, strict=True))
                editor.drop()
                editor.note("constant")

    def _results(
        self, node: Node, constants: dict[str, Value], last_uses: list[str]
    ) -> Sequence[Value] | None:
        if node.is_random or node.subgraphs or not all(name in constants for name in node.reads):
            return None
        self._run.check_deadline()
        values = {name: constants[name] for name in node.reads}
        if node.op.name == "identity":
            self._spent.update(node.outputs)
            return list(values.values())
        # The last link of a chain stays lazy, until the weights that it replaces can be freed.
        evaluate(values.values())
        with activate(Trace(self._run, Mode.FOLD)) as trace:
            results = run_node(node, values, trace)
        freed = bytes_in(constants[name] for name in last_uses if name not in self._spent)
        ratio = MAX_REPACKED_RATIO if node.op.name == "repack_nbits" else 1
        growth = max(0, bytes_in(results) - ratio * freed)
        # Half, so that one large result leaves room for the many small ones.
        if growth > self._room // 2:
            return None
        self._room -= growth
        self._spent.update(last_uses)
        return [map_arrays(mx.contiguous, result) for result in results]
