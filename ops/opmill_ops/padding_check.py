"""Find out, on made-up inputs, whether and how a model can be padded."""

from collections.abc import Iterator

import numpy as np

from opmill_ops.dtypes import FLOATS
from opmill_ops.errors import DeadlineExceeded, Invalid, OpmillError, quote, suggest
from opmill_ops.graph import Graph
from opmill_ops.padding import Axes, Padding, Tensors, axes_of, bytes_of, cut_back, with_zeros
from opmill_ops.samples import Arrays, Trials, deviation, is_mask, made_up_inputs
from opmill_ops.values import arrays_in

BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512)
# What rounding alone may change, in float32 and in a model that has halves.
TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2


def verified_padding(graph: Graph, dimension: str, trials: Trials) -> Padding:
    """Compare padded runs with unpadded ones, and refuse the option if they differ."""
    return _Verifier(graph, dimension, trials).verify()


class _Verifier:
    def __init__(self, graph: Graph, dimension: str, trials: Trials) -> None:
        self._graph, self._dimension, self._trials = graph, dimension, trials
        self._ports = tuple(port for port in graph.inputs if axes_of(port, dimension))
        self._trimmed_axes: Axes | None = None
        self._deviation = 0.0
        weights = (a for inner in graph.walk() for a in arrays_in(inner.constants.values()))
        has_halves = any(str(array.dtype).endswith("float16") for array in weights)
        self._tolerance = HALF_TOLERANCE if has_halves else TOLERANCE

    def verify(self) -> Padding:
        if not self._ports:
            names = {s for p in self._graph.inputs for s in p.shape or () if isinstance(s, str)}
            known = ", ".join(map(quote, sorted(names)[:20])) or "none"
            hint = suggest(self._dimension, names) or f" The inputs name {known}."
            raise self._refusal(f"no input has that dimension.{hint}")
        if any(port.optional for port in self._ports):
            raise self._refusal("an optional input has that dimension.")
        buckets: dict[int, int] = {}
        obstacle = ""
        for shorter, bucket in zip((4, *BUCKETS), BUCKETS, strict=False):
            try:
                buckets[bucket] = self._check_bucket(shorter + 1, bucket, thorough=not buckets)
            except _Differs as difference:
                raise self._refusal(str(difference)) from None
            except OpmillError as error:
                # Past its last position, a model can't run. It may have a shortest length too.
                obstacle = error.detail
                if buckets or isinstance(error, DeadlineExceeded):
                    break
        if self._trimmed_axes is None or not buckets:
            raise self._refusal(f"the model doesn't run on made-up inputs. {obstacle}")
        trimmed_axes = {name: axes for name, axes in self._trimmed_axes.items() if axes}
        return Padding(self._dimension, self._ports, buckets, trimmed_axes, self._deviation)

    def _check_bucket(self, length: int, bucket: int, *, thorough: bool) -> int:
        """The bytes of padded inputs that the bucket may take."""
        inputs = made_up_inputs(self._graph, {self._dimension: length})
        reference = self._trials.run(self._graph, inputs)
        padded = with_zeros(self._ports, self._dimension, inputs, bucket)
        runner, job = self._trials.runner, self._trials.job(self._graph, padded)
        self._compare(reference, runner.run(job).outputs, length, bucket)
        room = runner.room_for(job) * bytes_of(self._ports, padded)
        runner.forget(self._graph)
        for other_length, other in self._harder_inputs(bucket) if thorough else ():
            try:
                reference = self._trials.run(self._graph, other)
            except OpmillError:
                continue
            padded = with_zeros(self._ports, self._dimension, other, bucket)
            self._compare(reference, self._trials.run(self._graph, padded), other_length, bucket)
        return room // 2

    def _harder_inputs(self, bucket: int) -> Iterator[tuple[int, Arrays]]:
        for length in (1, bucket - 1):
            inputs = made_up_inputs(self._graph, {self._dimension: length}, batch=2)
            for port in filter(is_mask, self._ports):
                if length > 1 and inputs[port.name].ndim == 2:
                    inputs[port.name][-1, length // 2 :] = 0
            yield length, inputs
        # A maximum or a minimum sees the zeros only if all values lie on one side of them. A
        # negative index counts from the padded end, and a mask by another name may hide everything.
        data = [port.name for port in self._graph.inputs if not is_mask(port) and not port.optional]
        for sign in (1, -1, 0):
            inputs = made_up_inputs(self._graph, {self._dimension: 3})
            for name in data:
                array = inputs[name]
                if array.dtype.name in FLOATS or array.dtype.kind == "i" or sign == 0:
                    inputs[name] = np.array(sign * np.maximum(np.abs(array), 1), array.dtype)
            yield 3, inputs

    def _compare(self, reference: Tensors, padded: Tensors, length: int, bucket: int) -> None:
        found: Axes = {}
        for name, wanted in reference.items():
            actual = padded[name]
            if not (isinstance(wanted, np.ndarray) and isinstance(actual, np.ndarray)):
                raise _Differs(f"output {quote(name)} is not a tensor.")
            pairs = enumerate(zip(wanted.shape, actual.shape, strict=False))
            found[name] = tuple(axis for axis, pair in pairs if pair == (length, bucket))
            trimmed = cut_back(padded, {name: found[name]} if found[name] else {}, length)[name]
            if trimmed.shape != wanted.shape or (self._trimmed_axes or found)[name] != found[name]:
                raise _Differs(
                    f"at length {length}, output {quote(name)} has shape {list(wanted.shape)}, "
                    f"which can't be cut from its padded shape, {list(actual.shape)}."
                )
            moved = deviation(wanted, trimmed)
            if moved > (self._tolerance if wanted.dtype.name in FLOATS else 0):
                raise _Differs(
                    f"padding length {length} to {bucket} with zeros changes output {quote(name)} "
                    f"by {moved:.2g} of its largest value. The model must ignore the padding, as "
                    "one does that has an input with 'mask' in its name and that dimension."
                )
            self._deviation = max(self._deviation, moved)
        self._trimmed_axes = found

    def _refusal(self, reason: str) -> Invalid:
        detail = f"Can't pad {quote(self._dimension)}: {reason}"
        return Invalid(detail, "invalid_option", option="pad")


class _Differs(Exception):
    """Padding changes the answer."""
