"""The node tests again, with all inputs but one stored in the model.

That takes the paths for constants: folding, the passes and host-side checks. And it batches
requests that differ beside values that they share, which is where `mx.vmap` has had faults.
"""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner as OnnxRunner

from opmill_ops.conformance import host_value
from opmill_ops.errors import OpmillError
from opmill_ops.runner import Job, Runner
from tests.conformance.cases import passing_cases, shard_of
from tests.support import DEVICE, LIMITS, model_graph, never_built

SHARDS = 16


def with_one_input(case, kept):
    """The graph with the other inputs stored, and the kept one's name and value."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given = dict(zip((v.name for v in model.graph.input), case.data_sets[0][0], strict=False))
    name = list(given)[kept]
    value = host_value(given.pop(name))
    for other, tensor in given.items():
        model.graph.initializer.append(numpy_helper.from_array(host_value(tensor), other))
    return model_graph(model), name, value


def check_variant(case, kept, runner):
    graph, name, value = with_one_input(case, kept)
    requests = [{name: row} for row in (value, np.array(np.flip(value)), np.zeros_like(value))]
    alone = [runner.launch([Job(graph, inputs, DEVICE)]).finish()[0] for inputs in requests]
    expected = [host_value(output) for output in case.data_sets[0][1]]
    assert not isinstance(alone[0], OpmillError), alone[0]
    actual = list(alone[0].outputs.values())
    OnnxRunner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    together = runner.launch([Job(graph, inputs, DEVICE) for inputs in requests]).finish()
    for own, shared in zip(alone, together, strict=True):
        assert type(own) is type(shared), shared
        if not isinstance(own, OpmillError):
            own, shared = (list(result.outputs.values()) for result in (own, shared))
            OnnxRunner.assert_similar_outputs(own, shared, case.rtol, case.atol)
    runner.forget(graph)


def variants(cases):
    for case in cases:
        inputs = [host_value(value) for value in case.data_sets[0][0]]
        if all(isinstance(value, np.ndarray) for value in inputs) and "expanded" not in case.name:
            yield from ((case, kept) for kept in range(len(inputs)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_stored_inputs_and_batches_change_no_answer(shard):
    runner, failures = Runner(LIMITS, builder=never_built), []
    for case, kept in variants(shard_of(passing_cases(), shard, SHARDS)):
        try:
            check_variant(case, kept, runner)
        except (AssertionError, OpmillError) as error:
            failures.append(f"{case.name}, input {kept}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
