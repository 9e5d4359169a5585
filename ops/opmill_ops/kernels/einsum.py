"""Einstein summation, as a series of matmuls.

MLX's own takes no integers, and its intermediate results would escape the run's budget.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid
from opmill_ops.kernels.linalg import matmul
from opmill_ops.op import op
from opmill_ops.params import Number
from opmill_ops.trace import reserve

MAX_OPERANDS = 32
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# The axes that an ellipsis stands for get these labels, counted from the right.
_BROADCAST = "".join(map(chr, range(0x100, 0x200)))


class _Term(NamedTuple):
    labels: str
    array: mx.array

    def arranged(self, *groups: Sequence[str]) -> mx.array:
        """The array with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = [math.prod(self.array.shape[axis] for axis in group) for group in axes]
        return self.array.transpose([axis for group in axes for axis in group]).reshape(shape)


@op("Einsum", widen="cpu")
def einsum(*operands: Number, equation: str) -> mx.array:
    """Sum products over the axes that `equation` names, as in `bij,bjk->bik`."""
    inputs, output = _parse(equation, [x.ndim for x in operands])
    terms = [_without_repeats(*term) for term in zip(inputs, operands, strict=True)]
    sizes: dict[str, int] = {}
    for labels, array in terms:
        for label, size in zip(labels, array.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise Invalid("Axes with the same label must have one size.", "invalid_shape")
    # An axis of one entry broadcasts, which is the same as lacking it.
    terms = [_summed(term, sizes.keys() - _single(term)) for term in terms]
    while len(terms) > 1:
        first = terms.pop(0)
        # The partner that shares the most keeps the intermediate result small.
        shared = [math.prod(sizes[c] for c in t.labels if c in first.labels) for t in terms]
        second = terms.pop(shared.index(max(shared)))
        needed = set(output).union(*(term.labels for term in terms))
        terms.insert(0, _contracted(first, second, needed, sizes))
    return _summed(terms[0], output).arranged(*(c if c in sizes else "" for c in output))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with ellipses written out."""
    left, arrow, right = "".join(equation.split()).partition("->")
    written = left.split(",")
    if len(written) != len(ranks) or len(ranks) > MAX_OPERANDS:
        raise Invalid(f"The equation needs one term for each input, of {MAX_OPERANDS} at most.")
    inputs, widest = [], 0
    for term, rank in zip(written, ranks, strict=True):
        count = max(0, rank - len(term.replace("...", "")))
        inputs.append(term.replace("...", _BROADCAST[:count][::-1]))
        widest = max(widest, count)
        if len(inputs[-1]) != rank or not _TERM.fullmatch(term):
            raise Invalid("Each term needs one letter for each axis of its input, or '...'.")
    uses = Counter("".join(inputs))
    if not arrow:
        right = "..." + "".join(sorted(c for c in uses if uses[c] == 1 and c.isascii()))
    output = right.replace("...", _BROADCAST[:widest][::-1])
    if len(output) != len(uses.keys() & set(output)) or not _TERM.fullmatch(right):
        raise Invalid("The result's letters must come from the inputs, and each only once.")
    return inputs, output


def _single(term: _Term) -> set[str]:
    return {label for label, size in zip(term.labels, term.array.shape, strict=True) if size == 1}


def _without_repeats(labels: str, array: mx.array) -> _Term:
    while repeated := next((c for c in labels if labels.count(c) > 1), None):
        i, j = labels.index(repeated), labels.rindex(repeated)
        if array.shape[i] != array.shape[j]:
            raise Invalid("Axes with the same label must have one size.", "invalid_shape")
        array = array.diagonal(0, i, j)
        labels = labels[:i] + labels[i + 1 : j] + labels[j + 1 :] + repeated
    return _Term(labels, array)


def _summed(term: _Term, keep: Collection[str]) -> _Term:
    """The term with its other axes summed away, by a matmul for its accuracy."""
    kept = "".join(c for c in term.labels if c in keep)
    dropped = [c for c in term.labels if c not in keep]
    if not dropped:
        return term
    array = term.arranged(*kept, dropped)
    depth = array.shape[-1]
    return _Term(kept, array[..., 0] if depth == 1 else matmul(array, mx.ones(depth, array.dtype)))


def _contracted(a: _Term, b: _Term, needed: set[str], sizes: dict[str, int]) -> _Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    batch = [c for c in a.labels if c in b.labels and c in needed]
    inner = [c for c in a.labels if c not in needed]
    rows = [c for c in a.labels if c not in b.labels]
    columns = [c for c in b.labels if c not in a.labels]
    labels = "".join(batch + rows + columns)
    shape = [sizes[label] for label in labels]
    reserve(shape, a.array.itemsize)
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    return _Term(labels, (matmul(left, right) if inner else left * right).reshape(shape))
