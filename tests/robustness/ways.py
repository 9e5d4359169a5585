"""One program must give the same answer however it is run."""

import numpy as np

from tests.robustness.answers import Refusal, difference


def assert_same(way, one, other):
    problem = difference(one, other)
    assert problem is None, f"{way}: {problem}"


def run_in_every_way(service, draw, program, inputs):
    """The first answer, once it is held against the later ones.

    A program runs uncompiled at first, from a plan the second time, and then in batches. Other
    inputs go between and beside, so that stale memory or a neighbour's data would show.
    """
    first = service.run(program, inputs)
    if isinstance(first, Refusal):
        # Time and memory limits apart, a refusal must hold in a plan too.
        if first.status == 422:
            assert_same("compiled", first, service.run(program, inputs))
        return first
    others = {name: draw.sibling(value) for name, value in inputs.items()}
    second = service.run(program, others)
    if isinstance(second, Refusal) and second.is_of_resources:
        return first
    count = draw.one(2, 3, 4)
    batch = service.batch(program, [inputs, others, others, inputs][:count])
    for alone, batched in zip([first, second, second, first], batch, strict=False):
        assert_same(f"in a batch of {count}", alone, batched)
    if "steps" in program and "gradients" not in program and draw.chance(0.5):
        assert_same("streamed", second, service.stream(program, others))
    else:
        assert_same("profiled", second, service.run(program | {"profile": True}, others))
    return first


def check_pipeline(service, draw, pipeline):
    """The pipeline's answer, which must also survive strided inputs, and being saved."""
    first = run_in_every_way(service, draw, pipeline.program, pipeline.inputs)
    arrays = [name for name, value in pipeline.inputs.items() if type(value) is np.ndarray]
    if arrays and not isinstance(first, Refusal) and draw.chance(0.35):
        way = draw.one(_transposed, _transposed, _saved)
        if way is _transposed or len(arrays) == len(pipeline.inputs):
            assert_same(way.__name__, first, way(service, draw, pipeline, arrays))
    return first


def _transposed(service, draw, pipeline, arrays):
    inputs, steps = dict(pipeline.inputs), []
    for name in arrays:
        inputs[f"{name}.T"] = inputs.pop(name).T.copy()
        steps.append({"op": "transpose", "inputs": [f"{name}.T"], "outputs": [name]})
    return service.run(pipeline.program | {"steps": steps + pipeline.steps}, inputs)


def _saved(service, draw, pipeline, arrays):
    """Constants are folded, checked on the host, and shared by a batch."""
    inputs = dict(pipeline.inputs)
    constants = {name: inputs.pop(name) for name in arrays if draw.chance(0.5)}
    with service.saved(pipeline.steps, inputs, constants) as model:
        if isinstance(model, Refusal):
            return model
        return run_in_every_way(service, draw, model | pipeline.options, inputs)
