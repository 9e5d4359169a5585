import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from opmill_ops.errors import Invalid, LimitExceeded, Unreadable, Unsupported
from opmill_ops.onnx.importer import import_onnx
from tests.support import LIMITS, make_model, model_graph, run_graph, run_model

node = helper.make_node
X = {"x": np.float32([1, -2])}
W = np.float32([10, 20])
NEG = make_model([node("Neg", ["x"], ["y"])], X, ["y"]).SerializeToString()

opened = []
sys.addaudithook(
    lambda event, args: event == "open" and "canary" in str(args[0]) and opened.append(args)
)


def load(folder, content):
    path = folder / "model.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return import_onnx(path, LIMITS)


def function(name, nodes, inputs=("a",), outputs=("b",), **more):
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, **more)


def branch(nodes, output, initializers=()):
    outputs = [helper.make_empty_tensor_value_info(output)]
    return helper.make_graph(nodes, "branch", [], outputs, initializers)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (NEG[: len(NEG) // 2], "truncated"),
        (b"hello, world\r\n", "text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04rest", "PyTorch"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    with pytest.raises(Unreadable, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ([node("Add", ["x", "a"], ["y"]), node("Neg", ["y"], ["a"])], 23, "cycle"),
        ([node("Neg", ["nothing"], ["y"])], 23, "defines 'nothing'"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], 23, "twice"),
        ([node("Neg", ["x"], ["y"])], 99, "opset 99"),
    ],
)
def test_a_broken_graph_is_refused(nodes, opset, message):
    with pytest.raises(Invalid, match=message):
        model_graph(make_model(nodes, X, ["y"], opset=opset))


def test_every_node_that_cannot_run_is_listed_with_its_reason():
    nodes = [
        node("StringNormalizer", ["x"], ["a"], name="text"),
        node("Scaler", ["a"], ["b"], name="ml", domain="ai.onnx.ml"),
        node("Cast", ["x"], ["c"], to=TensorProto.BOOL),
        node("Exp", ["c"], ["d"], name="dtype"),
        node("Relu", ["x"], ["e"], name="attribute", slope=2),
        node("Conv", ["x", "x"], ["y"], name="group", group=0),
    ]
    with pytest.raises(Unsupported) as caught:
        model_graph(make_model(nodes, X, ["y"]))
    reasons = {problem["node"]: problem["reason"] for problem in caught.value.fields["problems"]}
    expected = {
        "text": "StringNormalizer",
        "ml": "ai.onnx.ml",
        "dtype": "bool",
        "attribute": "slope",
        "group": "group",
    }
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items())


def test_odd_but_valid_files_run():
    nodes = [node("Neg", ["sum"], ["y"], domain="ai.onnx"), node("Add", ["x", "w"], ["sum"])]
    model = make_model(nodes, X | {"w": W}, ["y", "x", "w"], {"w": W})
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_param = "2*batch + 1 (ü)"
    assert [port.name for port in model_graph(model).inputs] == ["x"]
    assert [y.tolist() for y in run_model(model, X)] == [[-11, -18], [1, -2], [10, 20]]


def test_inputs_are_held_against_what_the_file_declares():
    model = onnx.load_from_string(NEG)
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = 2
    for inputs, message in [
        ({}, "missing"),
        ({"X": X["x"]}, "Did you mean 'x'"),
        ({"x": np.ones(2)}, "must be float32"),
        ({"x": np.ones(3, np.float32)}, r"shape \[2\]"),
    ]:
        with pytest.raises(Invalid, match=message):
            run_model(model, inputs)


def test_a_sparse_initializer_is_filled_in():
    model = make_model([node("Add", ["x", "w"], ["y"])], X, ["y"])
    values, indices = numpy_helper.from_array(W[:1], "w"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    assert run_model(model, X)[0].tolist() == [1, 8]


def test_functions_are_inlined_with_their_attributes_and_defaults():
    leaky = node("LeakyRelu", ["a"], ["x"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    default = [helper.make_attribute("slope", 0.5)]
    functions = [function("F", [leaky, node("Neg", ["x"], ["b"])], attribute_protos=default)]
    nodes = [
        node("F", ["x"], ["y"], domain="local", slope=2.0),
        node("F", ["x"], ["z"], domain="local"),
    ]
    outputs = run_model(make_model(nodes, X, ["y", "z"], functions=functions), X)
    assert [output.tolist() for output in outputs] == [[-1, 4], [-1, 1]]


def test_functions_can_neither_recurse_nor_multiply_without_bound():
    def calling(functions):
        return make_model([node("F0", ["x"], ["y"], domain="local")], X, ["y"], functions=functions)

    with pytest.raises(Invalid, match="nest"):
        model_graph(calling([function("F0", [node("F0", ["a"], ["b"], domain="local")])]))
    doubling = [
        function(f"F{i}", [node(f"F{i + 1}", [a], [b], domain="local") for a, b in ("ac", "cb")])
        for i in range(25)
    ]
    with pytest.raises(LimitExceeded, match="max_nodes"):
        model_graph(calling([*doubling, function("F25", [node("Neg", ["a"], ["b"])])]))


def test_a_subgraph_may_reuse_an_outer_name():
    inner = branch([node("Neg", ["x"], ["y"])], "y")
    choice = node("If", ["yes"], ["a"], then_branch=inner, else_branch=branch([], "x"))
    model = make_model([choice, node("Add", ["a", "a"], ["y"])], X, ["y"], {"yes": True})
    assert run_model(model, X)[0].tolist() == [-2, 4]


def external(location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2])
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def holding(place, tensor):
    """A model whose output is the tensor, kept in that place."""
    if place == "initializer":
        model = make_model([], X, ["w"])
        model.graph.initializer.append(tensor)
        return model
    if place == "attribute":
        return make_model([node("Constant", [], ["y"], value=tensor)], X, ["y"])
    if place == "function":
        functions = [function("F", [node("Constant", [], ["b"], value=tensor)])]
        return make_model([node("F", ["x"], ["y"], domain="local")], X, ["y"], functions=functions)
    inner = branch([], "w", [tensor])
    choice = node("If", ["yes"], ["y"], then_branch=inner, else_branch=inner)
    return make_model([choice], X, ["y"], {"yes": True})


PLACES = ["initializer", "attribute", "function", "subgraph"]


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_from_the_folder(tmp_path, place):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "w.bin").write_bytes(b"skip" + W.tobytes() + b"rest")
    graph = load(tmp_path, holding(place, external("./weights/w.bin", offset=4, length=8)))
    assert [value.tolist() for value in run_graph(graph, X).values()] == [[10, 20]]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "route", ["../canary.bin", "..\\canary.bin", "absolute", "link", "up/canary.bin"]
)
def test_external_data_elsewhere_is_never_opened(tmp_path, place, route):
    canary, folder = tmp_path / "canary.bin", tmp_path / "upload"
    canary.write_bytes(W.tobytes())
    folder.mkdir()
    (folder / "link").symlink_to(canary)
    (folder / "up").symlink_to(tmp_path)
    opened.clear()
    with pytest.raises(Invalid, match="External data"):
        load(folder, holding(place, external(str(canary) if route == "absolute" else route)))
    assert not opened


def test_missing_or_short_external_data_is_named(tmp_path):
    with pytest.raises(Invalid, match=r"'w\.bin'\. Upload it too"):
        load(tmp_path, holding("initializer", external("w.bin")))
    (tmp_path / "w.bin").write_bytes(b"1234")
    for entries in ({}, {"length": 8}, {"offset": -4}, {"offset": "x"}):
        with pytest.raises(Unreadable, match="damaged"):
            load(tmp_path, holding("initializer", external("w.bin", **entries)))
