"""Large tensors bypass protobuf, and the model reads as if they had not."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import ModelProto, helper, numpy_helper

from opmill_ops.dtypes import DTYPES
from opmill_ops.errors import Unreadable
from opmill_ops.onnx import hollow, importer
from tests.support import LIMITS, make_model, run_graph


def everywhere(weights):
    """A model that gives `weights` back from an initializer, a node, a subgraph and a function."""

    def constant(name):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(weights))

    inner = numpy_helper.from_array(weights, "inner")
    branch = helper.make_graph([], "b", [], [helper.make_empty_tensor_value_info("inner")], [inner])
    opsets = [helper.make_opsetid("", 23)]
    function = helper.make_function("local", "F", [], ["out"], [constant("out")], opsets)
    nodes = [
        constant("b"),
        helper.make_node("If", ["yes"], ["c"], then_branch=branch, else_branch=branch),
        helper.make_node("F", [], ["d"], domain="local"),
    ]
    return make_model(nodes, {}, "abcd", {"a": weights, "yes": True}, functions=[function])


def load(folder, model):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return importer.import_onnx(folder / "model.onnx", LIMITS)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64", "bool", "int4"])
def test_large_tensors_are_read_wherever_they_are(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(importer, "_COPY_BYTES", 50_000)
    weights = np.random.default_rng(0).integers(0, 7, (401, 333)).astype(DTYPES[dtype])
    model = everywhere(weights)
    assert len(hollow.HollowFile(model.SerializeToString()).skeleton) < 1000
    for output in run_graph(load(tmp_path, model), {}).values():
        np.testing.assert_array_equal(output, weights, strict=True)


def test_a_large_tensor_must_still_match_its_shape(tmp_path):
    model = everywhere(np.zeros(20_000, np.float32))
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(Unreadable, match="doesn't match its shape"):
        load(tmp_path, model)


def refilled(message, file):
    if message.DESCRIPTOR.name == "TensorProto" and (data := file.raw_data(message)) is not None:
        message.raw_data = bytes(data)
        del message.external_data[-1]
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                refilled(child, file)
    return message


def parsed(content):
    try:
        return ModelProto.FromString(content)
    except DecodeError:
        return None


SMALL = everywhere(np.arange(6, dtype=np.float32)).SerializeToString()


@settings(max_examples=500)
@given(st.integers(0, len(SMALL) - 1), st.binary(max_size=2))
def test_a_damaged_file_reads_as_protobuf_alone_reads_it(at, damage):
    content = SMALL[:at] + damage + SMALL[at + 1 :]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hollow, "LARGE_BYTES", 16)
        file = hollow.HollowFile(content)
    model = parsed(file.skeleton)
    assert (model and refilled(model, file)) == parsed(content)
