"""Each kind of fault that a long run has found, with its right answer."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import Invalid, Unsupported
from opmill_ops.registry import OPS
from tests.ops.examples import example
from tests.robustness.draw import WRONG_TYPES, attribute_schemas
from tests.support import make_model, model_graph, pipeline_graph, run_graph, run_model, run_op

X = {"x": np.float32([1, 2])}


def test_no_op_takes_an_empty_optional_for_a_tensor():
    for op in OPS.values():
        if op.tensors and not (op.tensors[0].takes.raw or op.tensors[0].optional):
            inputs, step = example(op)
            graph, source = pipeline_graph(inputs, [step]), step["inputs"][0]
            ports = tuple(replace(port, optional=True) for port in graph.inputs)
            with pytest.raises(Invalid, match="empty optional"):
                run_graph(replace(graph, inputs=ports), inputs | {source: None})


def test_an_attribute_of_any_wrong_type_is_taken_or_refused_by_name():
    refused = 0
    for op in OPS.values():
        for name in attribute_schemas(op):
            for value in WRONG_TYPES:
                try:
                    op.attr_params[name].read(value)
                except Invalid:
                    refused += 1
    assert refused > 3000
    for value in ({"a": 1}, 1e39, 10**400, [None]):
        with pytest.raises(Invalid, match=r"'value'.*float32"):
            pipeline_graph([], [{"op": "constant_of_shape", "attrs": {"shape": 1, "value": value}}])
    assert run_op("constant_of_shape", shape=1, value="-Infinity").tolist() == [-np.inf]


@pytest.mark.parametrize("op_type", ["Identity", "Transpose", "Dropout"])
def test_a_node_that_a_pass_would_drop_can_not_have_too_many_outputs(op_type):
    model = make_model([helper.make_node(op_type, ["x"], ["a", "b", "c"])], X, ["c"])
    with pytest.raises(Unsupported, match="not 3"):
        model_graph(model)


def test_an_integer_window_keeps_its_peak():
    node = helper.make_node("BlackmanWindow", ["n"], ["y"], periodic=0, output_datatype=3)
    (window,) = run_model(make_model([node], {}, ["y"], {"n": 5}), {})
    assert window.tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("values", [[-3e38, -3e38], [-3e38, 3e38]])
def test_weights_whose_scale_would_overflow_are_not_packed(values):
    with pytest.raises(Invalid, match="below 1e30"):
        run_op("pack_weights", np.resize(np.float32(values), (1, 64)))
