"""Random pipelines, drawn from the registry: each op's valid example, bent in a few ways."""

from dataclasses import dataclass, field

import numpy as np

from opmill_ops.dtypes import DTYPES
from opmill_ops.registry import OPS
from tests.ops.examples import EXAMPLES, example, group_of
from tests.robustness.draw import (
    WRONG_TYPES,
    Draw,
    attribute_schemas,
    converted,
    is_float,
    is_small,
)

# The op `model` needs a store: saved pipelines reach it.
STEP_OPS = [op for name, op in sorted(OPS.items()) if name != "model"]
# These take a result of any shape.
UNARY_OPS = [op for op in STEP_OPS if op.name not in EXAMPLES and len(op.tensors) == 1]


@dataclass
class Pipeline:
    inputs: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    options: dict = field(default_factory=dict)

    @property
    def program(self):
        return {"steps": self.steps} | self.options


def random_pipeline(draw: Draw, first_op):
    pipeline = Pipeline(options={"seed": draw.getrandbits(64)})
    dtype = draw.one("float32", "float32", draw.choice([*DTYPES]), draw.choice([*DTYPES][:13]))
    for index in range(draw.one(1, 1, 1, 2, 2, 3)):
        op = draw.choice(draw.one(STEP_OPS, UNARY_OPS, UNARY_OPS)) if index else first_op
        inputs, step = _valid_step(draw, op, dtype)
        for _ in range(draw.one(0, 0, 0, 1) if index else draw.one(0, 0, 1, 1, 1, 1, 2, 3)):
            draw.choice(BENDS)(draw, op, inputs, step)
        if index and step["inputs"]:
            inputs.pop(step["inputs"][0], None)
            step["inputs"][0] = "_"
        if inputs and draw.chance(0.04):
            _wrap_first_input(draw, inputs)
        names = {name: f"{name}_{index}" for name in inputs}
        step["inputs"] = [names.get(source, source) for source in step["inputs"]]
        count = draw.randint(1, 4) if op.max_results > 1 and draw.chance(0.4) else op.results
        step["outputs"] = [f"y{index}_{position}" for position in range(count)]
        pipeline.inputs |= {names[name]: value for name, value in inputs.items()}
        pipeline.steps.append(step)
    floats = [n for n, v in pipeline.inputs.items() if type(v) is np.ndarray and is_float(v.dtype)]
    if floats and draw.chance(0.25):
        wrt = draw.sample(floats, draw.randint(1, len(floats)))
        pipeline.options["gradients"] = {"of": pipeline.steps[-1]["outputs"][0], "wrt": wrt}
    return pipeline


def _valid_step(draw, op, dtype):
    dtypes = {}
    for param in op.tensors:
        if dtype in param.dtypes and ("float32" in param.dtypes or draw.chance(0.5)):
            dtypes[group_of(param)] = dtype
        elif draw.chance(0.5):
            dtypes[group_of(param)] = draw.choice(param.dtypes)
    inputs, step = example(op, dtypes, draw.getrandbits(32))
    step["attrs"] = dict(step["attrs"])
    if op.name.startswith("sequence_") or op.name == "concat_from_sequence":
        for name in [*inputs][:1]:
            inputs[name] = [inputs[name]] * 2 if op.tensors[0].takes.raw else inputs[name]
    return inputs, step


def _wrap_first_input(draw, inputs):
    name, value = next(iter(inputs.items()))
    if type(value) is np.ndarray:
        inputs[name] = draw.one(draw.quantized(value), [value, draw.reshaped(value)], None)


def _arrays(inputs):
    return {name: value for name, value in inputs.items() if type(value) is np.ndarray}


def _on_a_tensor(change):
    def bend(draw, op, inputs, step):
        if arrays := _arrays(inputs):
            name = draw.choice([*arrays])
            inputs[name] = change(draw, arrays[name])

    return bend


def _set_attribute(draw, op, inputs, step):
    if schemas := attribute_schemas(op):
        name, attrs = draw.choice([*schemas]), step["attrs"]
        if draw.chance(0.04):
            attrs[name] = draw.choice(WRONG_TYPES)
        elif type(attrs.get(name)) in (int, list) and draw.chance(0.7):
            attrs[name] = draw.nudged(attrs[name])
        else:
            attrs[name] = draw.attribute(schemas[name])


def _resize(draw, op, inputs, step):
    inputs |= draw.resized(_arrays(inputs))


def _add_tensor(draw, op, inputs, step):
    """An optional input, or one more of a variadic one, shaped like a part of another."""
    sources = step["inputs"]
    free = [
        max(position, len(sources)) if param.variadic else position
        for position, param in enumerate(op.tensors)
        if param.variadic or position >= len(sources) or sources[position] is None
    ]
    if free:
        position = draw.choice(free)
        param, arrays = op.param_at(position), list(_arrays(inputs).values())
        fitting = [array.dtype for array in arrays if array.dtype.name in param.dtypes]
        shape = draw.choice(arrays).shape if arrays else ()
        mixed = draw.choices([1, *shape], k=draw.randrange(5))
        shape = draw.one(shape, shape[-1:], shape[:1], shape[:-1], shape[1:], mixed, mixed)
        shape = shape if is_small(shape) else ()
        sources += [None] * (position + 1 - len(sources))
        sources[position] = f"x{position}"
        dtype = fitting[0] if fitting else DTYPES[draw.choice(param.dtypes)]
        inputs[f"x{position}"] = draw.tensor(shape, dtype)


def _replace_source(draw, op, inputs, step):
    """By a number, by nothing, or by another input."""
    if sources := step["inputs"]:
        other = draw.choice(sources)
        sources[draw.randrange(len(sources))] = draw.one(draw.integer(), draw.number(), other, None)


BENDS = (
    *[_set_attribute] * 7,
    *[_resize] * 4,
    *[_add_tensor] * 4,
    _replace_source,
    *[_on_a_tensor(Draw.reshaped)] * 3,
    *[_on_a_tensor(Draw.spoiled)] * 3,
    _on_a_tensor(lambda draw, array: draw.tensor(array.shape, array.dtype)),
    _on_a_tensor(lambda draw, array: converted(array, DTYPES[draw.choice([*DTYPES])])),
)
