"""Random tensors and attributes: mostly plausible, now and then hostile."""

import math
import random
import warnings
from functools import cache

import numpy as np

from opmill_ops.dtypes import DTYPES, FLOATS, NARROW_FLOATS
from opmill_ops.tensors import Quantized

HOSTILE_INTEGERS = (
    *(-1, -5, 0, 7, 127, 255, 1000, 2**16, 2**20, 2**30, 2**31 - 1, 2**31, -(2**31)),
    *(2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)),
)
HOSTILE_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 1e-30, 1e9, 3e38, -3e38)
WRONG_TYPES = (None, "x", [], [[1], [1, 2]], {"a": 1}, 1.5, True, 2**70, 10**400, ["x"], [None])
WORDS = ("Relu", "Tanh", "Sigmoid", "Softsign", "Elu", "Affine", "ii->", "...j,jk", "ij->iij", "")


class Draw(random.Random):
    # ONNX leaves much undefined at NaN, infinity and overflow, so runtimes may then differ.
    was_extreme = False

    def chance(self, probability):
        return self.random() < probability

    def one(self, *choices):
        return self.choice(choices)

    def integer(self):
        if self.chance(0.15):
            return self.choice(HOSTILE_INTEGERS)
        return self.one(-2, -1, 0, 0, 1, 1, 1, 2, 2, 3, 4, self.randrange(5000))

    def number(self):
        if self.chance(0.15):
            self.was_extreme = True
            return self.choice(HOSTILE_FLOATS)
        return self.one(0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, -0.5)

    def length(self):
        return self.one(0, 0, 0, 1, 1, 1, 1, 2, 3, 4, 5, 8, 17, 64, 300)

    def shape(self):
        return [self.length() for _ in range(self.randrange(6))]

    def tensor(self, shape, dtype):
        rng = np.random.default_rng(self.getrandbits(32))
        values = rng.standard_normal(shape) if is_float(dtype) else rng.integers(0, 3, shape)
        return converted(values, dtype)

    def attribute(self, schema):
        """A value for this JSON schema, which may well be outside its range."""
        if "anyOf" in schema:
            return self.attribute(self.choice([s for s in schema["anyOf"] if s != NULL]))
        if "enum" in schema:
            return self.choice(schema["enum"])
        match schema.get("type"):
            case "boolean":
                return self.chance(0.5)
            case "integer":
                return self.integer()
            case "string":
                return schema.get("const") or self.choice(WORDS)
            case "array":
                count = self.one(0, 1, 1, 2, 2, 2, 3, 4, 4)
                return [self.attribute(schema["items"]) for _ in range(count)]
        return self.number()

    def nudged(self, value):
        """Another value of the same type."""
        if isinstance(value, list) and value:
            at = self.randrange(len(value))
            changed = [self.nudged(value[at])]
            middle = self.one(changed, changed, changed, changed, [], [value[at]] * 2)
            return value[:at] + middle + value[at + 1 :]
        if isinstance(value, int):
            return self.one(self.integer(), self.integer(), value + 1, value - 1)
        return self.number() if isinstance(value, float) else self.choice(WORDS)

    def spoiled(self, array):
        """With one or all of its elements replaced."""
        array, self.was_extreme = array.copy(), True
        if array.size:
            where = slice(None) if self.chance(0.2) else self.randrange(array.size)
            hostile = (
                HOSTILE_FLOATS if is_float(array.dtype) else (*HOSTILE_INTEGERS, *range(-4, 6))
            )
            array.reshape(-1)[where] = converted(self.choice(hostile), array.dtype)
        return array

    def reshaped(self, array):
        """With an axis added, dropped or resized, or of any shape."""
        shape = list(array.shape)
        at = self.randrange(len(shape) + 1)
        resized = [*shape[:at], self.length(), *shape[at + 1 :]]
        added, dropped = [*shape[:at], 1, *shape[at:]], shape[:at] + shape[at + 1 :]
        return refilled(array, self.one(resized, resized, added, dropped, [], self.shape()))

    def resized(self, arrays):
        """With lengths changed alike in all, so that the shapes may still agree."""
        old = self.choice([n for array in arrays.values() for n in array.shape] or [0])
        new, equal = self.length(), self.one(1, 2, 2, 3, 4)
        change = self.one(
            lambda axis, n: new if n == old else n,
            lambda axis, n: new if n == old else n,
            lambda axis, n: new if n == old and axis == 0 else n,
            # Axes of one length can be mixed up without an error.
            lambda axis, n: equal,
            lambda axis, n: equal if n > 1 or axis == 0 else n,
        )
        return {
            name: refilled(array, [change(*axis) for axis in enumerate(array.shape)])
            for name, array in arrays.items()
        }

    def sibling(self, value):
        """Another request's tensor, of the same dtype and shape."""
        if not isinstance(value, np.ndarray):
            return value
        if self.chance(0.1):
            return self.spoiled(value)
        if is_float(value.dtype) and self.chance(0.8):
            return self.tensor(value.shape, value.dtype)
        return np.roll(value, 1).reshape(value.shape)

    def quantized(self, array):
        axis = self.one(None, *range(array.ndim))
        shape = () if axis is None else (array.shape[axis],)
        dtype = DTYPES[self.one("int8", "uint8")]
        scale = converted(np.abs(self.tensor(shape, DTYPES["float32"])) + 0.1, np.float32)
        return Quantized(self.tensor(array.shape, dtype), scale, self.tensor(shape, dtype), axis)


NULL = {"type": "null"}


def is_float(dtype):
    return dtype.name in FLOATS + NARROW_FLOATS


def converted(values, dtype):
    with np.errstate(all="ignore"):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float32)
        return array.astype(dtype)


def is_small(shape):
    return math.prod(filter(None, shape)) <= 20_000


def refilled(array, shape):
    """Its elements, repeated or cut to fill the shape, which is kept small."""
    return np.resize(array, shape) if is_small(shape) else array


@cache
def attribute_schemas(op):
    # Some defaults are dtypes, which a JSON schema can't show.
    with warnings.catch_warnings(action="ignore"):
        return op.attrs.model_json_schema().get("properties", {})
