"""One ONNX node with its inputs, and the random numbers to make one from."""

from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

from tests.support import make_model

EXTREMES = (0, -1, -7, 1, 1000, 2**31 - 1, 2**31, -(2**63), 2**63 - 1)


@dataclass
class Layer:
    op_type: str
    # Float32 arrays are the data. A Fixed one is a constant, and None an input left out.
    tensors: list
    attrs: dict = field(default_factory=dict)
    opset: int = 22
    results: int = 1

    def inputs(self, dtype=np.float32):
        return {
            f"x{i}": t.astype(dtype) if t.dtype == np.float32 else t
            for i, t in enumerate(self.tensors)
            if isinstance(t, np.ndarray)
        }

    def model(self, dtype=np.float32, squared=False):
        """If `squared`, so is the first result, which makes its gradient differ by element."""
        names = ["" if t is None else f"x{i}" for i, t in enumerate(self.tensors)]
        fixed = {n: t.value for n, t in zip(names, self.tensors, strict=True) if type(t) is Fixed}
        while not names[-1]:
            names.pop()
        outputs = [f"y{i}" for i in range(self.results)]
        domain, _, op_type = self.op_type.rpartition(".")
        own = ["plain", *outputs[1:]] if squared else outputs
        nodes = [helper.make_node(op_type, names, own, domain=domain, **self.attrs)]
        nodes += [helper.make_node("Mul", ["plain", "plain"], ["y0"])] * squared
        return make_model(nodes, self.inputs(dtype), outputs, fixed, self.opset)

    def with_stored_weights(self):
        rest = [Fixed(t) if isinstance(t, np.ndarray) else t for t in self.tensors[1:]]
        return replace(self, tensors=[self.tensors[0], *rest])

    def spoiled(self, seed):
        """With an extreme attribute, extreme data, or an axis dropped, added or emptied."""
        d = Draw(seed)
        numeric = [k for k, v in self.attrs.items() if np.asarray(v).dtype.kind in "if"]
        if numeric and d.int(0, 2) == 0:
            key = d.one(*numeric)
            return replace(self, attrs=self.attrs | {key: d.spoil(self.attrs[key]).tolist()})
        tensors = [*self.tensors]
        i = d.one(*(i for i, t in enumerate(tensors) if t is not None))
        if type(x := tensors[i]) is Fixed:
            tensors[i] = Fixed(d.spoil(x.value))
        elif d.int(0, 3) == 0:
            # The same size becomes 0 everywhere, so that the shapes may still agree.
            size = d.one(*x.shape)
            tensors = [
                t[tuple(slice(n * (n != size)) for n in t.shape)] if type(t) is np.ndarray else t
                for t in tensors
            ]
        else:
            scalar = np.asarray(x.flat[0])
            tensors[i] = d.one(
                d.spoil(x), d.spoil(x), x[None], x[..., 0], x[:0], x[..., :0], scalar
            )
        return replace(self, tensors=tensors)


@dataclass
class Fixed:
    value: np.ndarray


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def one(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.int(0, 1)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def maybe(self, *shape):
        return self.normal(*shape) if self.flag() else None

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def spoil(self, value):
        array = np.array(value)
        extremes = EXTREMES + (np.nan, np.inf, -np.inf, 1e-30, 3e38) * (array.dtype.kind == "f")
        if array.size:
            array.flat[self.int(0, array.size - 1)] = np.array(self.one(*extremes)).astype(
                array.dtype
            )
        return array

    def image(self, rank, channels=None, least=2):
        return self.normal(self.int(1, 2), channels or self.int(1, 3), *self.ints(least, 9, rank))
