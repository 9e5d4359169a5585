"""Changes to an ONNX model and its inputs. Many leave it valid, with another meaning."""

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

from opmill_ops.dtypes import DTYPES
from opmill_ops.onnx.schemas import NEWEST_OPSET
from opmill_ops.registry import ONNX_OPS
from tests.robustness.draw import Draw, attribute_schemas, converted

UNARY = ("Transpose", "Neg", "Abs", "Identity", "Relu", "Squeeze", "Flatten", "Softmax", "Shape")


def mutated_file(draw: Draw, sample):
    """The bytes of a mutated model. The sample's inputs are changed to suit it."""
    _undeclare_shapes(sample.model.graph)
    for _ in range(draw.one(1, 1, 1, 2, 2, 3)):
        draw.choice(CHANGES)(draw, sample)
    if draw.chance(0.3):
        _freeze_inputs(draw, sample)
    if draw.chance(0.15):
        draw.one(_wrap_in_if, _wrap_in_loop, _wrap_in_function)(draw, sample)
    if draw.chance(0.06):
        draw.one(_damage_tensor, _damage_field)(draw, sample)
    content = sample.model.SerializeToString()
    return _damage_bytes(draw, content) if draw.chance(0.1) else content


def _undeclare_shapes(graph):
    """Else a changed shape would be refused at the door, and reach no kernel."""
    del graph.value_info[:]
    for port in graph.output:
        port.ClearField("type")
    for port in graph.input:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _pick(draw, sample):
    """A node, at any depth, and its graph."""
    return draw.choice([(n, graph) for graph in _graphs(sample.model.graph) for n in graph.node])


def _stored_tensors(sample):
    graphs = list(_graphs(sample.model.graph))
    attributes = [a for graph in graphs for node in graph.node for a in node.attribute]
    return [t for g in graphs for t in g.initializer] + [a.t for a in attributes if a.HasField("t")]


def _arrays(sample):
    return {name: value for name, value in sample.inputs.items() if type(value) is np.ndarray}


def _set_input(sample, name, array):
    sample.inputs[name] = array
    for port in sample.model.graph.input:
        if port.name == name and port.type.HasField("tensor_type"):
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)


def _store(tensor, array):
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _on_a_tensor(change):
    def mutate(draw, sample):
        if targets := [*_arrays(sample), *_stored_tensors(sample)]:
            if isinstance(target := draw.choice(targets), str):
                _set_input(sample, target, change(draw, sample.inputs[target]))
            else:
                _store(target, change(draw, numpy_helper.to_array(target)))

    return mutate


def _resize(draw, sample):
    sample.inputs |= draw.resized(_arrays(sample))


def _retype(draw, sample):
    """Every tensor of one dtype gets another."""
    old = draw.choice([array.dtype for array in _arrays(sample).values()] or [None])
    new = DTYPES[draw.choice([*DTYPES][: draw.one(13, 13, 13, None)])]
    for name, array in _arrays(sample).items():
        if array.dtype == old:
            _set_input(sample, name, converted(array, new))
    for tensor in _stored_tensors(sample):
        if (array := numpy_helper.to_array(tensor)).dtype == old:
            _store(tensor, converted(array, new))


def _set_attribute(draw, sample):
    node, _ = _pick(draw, sample)
    ops = ONNX_OPS.get(f"{node.domain}.{node.op_type}".lstrip("."), ())
    schemas = {name: schema for op in ops for name, schema in attribute_schemas(op).items()}
    if defs.has(node.op_type, node.domain):
        own = defs.get_schema(node.op_type, domain=node.domain).attributes
        schemas = {name: schema for name, schema in schemas.items() if name in own}
    present = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if not (names := [*schemas, *present]):
        return _on_a_tensor(_nudged)(draw, sample)
    name = draw.choice(names)
    if type(present.get(name)) in (int, float, list) and (name not in schemas or draw.chance(0.7)):
        value = draw.nudged(present[name])
    else:
        value = draw.attribute(schemas[name]) if name in schemas else None
    if name in present:
        del node.attribute[[*present].index(name)]
    if isinstance(value, str) and value in DTYPES:
        value = helper.np_dtype_to_tensor_dtype(DTYPES[value])
    values = value if isinstance(value, list) else [value]
    if value is not None and len({*map(type, values)}) == 1 and _fits_int64(values):
        node.attribute.append(helper.make_attribute(name, value))
    return None


def _fits_int64(values):
    return all(-(2**63) <= value < 2**63 for value in values if isinstance(value, int))


def _nudged(draw, array):
    array = array.copy()
    if array.size:
        array.reshape(-1)[draw.randrange(array.size)] = converted(draw.randint(-2, 4), array.dtype)
    return array


def _set_opset(draw, sample):
    for entry in sample.model.opset_import:
        if not entry.domain:
            entry.version = draw.randint(6, NEWEST_OPSET + 1)


def _swap_op(draw, sample):
    node, _ = _pick(draw, sample)
    kin = ONNX_OPS.get(node.op_type)
    names = [name for name, ops in ONNX_OPS.items() if not kin or ops[0].family == kin[0].family]
    node.domain, _, node.op_type = draw.choice(names).rpartition(".")


def _rewire(draw, sample):
    node, graph = _pick(draw, sample)
    names = ["", *sample.inputs, *node.input, *(name for n in graph.node for name in n.output)]
    sources, at = list(node.input), draw.randint(0, len(node.input))
    changed = [*sources[:at], draw.choice(names), *sources[at + 1 :]]
    node.input[:] = draw.one(changed, changed, sources[::-1], sources[:-1])


def _insert_node(draw, sample):
    node, graph = _pick(draw, sample)
    if node.input and node.input[at := draw.randrange(len(node.input))]:
        name, position = f"inserted{draw.getrandbits(32)}", list(graph.node).index(node)
        inserted = helper.make_node(draw.choice(UNARY), [node.input[at]], [name])
        node.input[at] = name
        graph.node.insert(position, inserted)


def _add_output(draw, sample):
    """An inner value, which a pass must then keep, or a further result of a node."""
    graph = sample.model.graph
    node = draw.choice(graph.node)
    if node.output[0] in [port.name for port in graph.output]:
        node.output.append(f"further{draw.getrandbits(32)}")
    graph.output.add(name=node.output[-1])


def _freeze_inputs(draw, sample):
    graph = sample.model.graph
    for name in _arrays(sample):
        if draw.chance(0.6):
            graph.input.remove(next(port for port in graph.input if port.name == name))
            graph.initializer.append(numpy_helper.from_array(sample.inputs.pop(name), name))


def _take_body(graph):
    """The graph's nodes and output names. It is left with no nodes, and renamed outputs."""
    nodes, names = [*graph.node], [port.name for port in graph.output]
    del graph.node[:]
    for port in graph.output:
        port.name += ".outer"
    return nodes, names, [port.name for port in graph.output]


def _add_input(draw, sample, name, value):
    array = np.asarray(value)
    if draw.chance(0.5):
        sample.model.graph.initializer.append(numpy_helper.from_array(array, name))
    else:
        sample.model.graph.input.append(helper.make_tensor_value_info(name, 1, None))
        _set_input(sample, name, array)


def _wrap_in_if(draw, sample):
    nodes, inner, outer = _take_body(sample.model.graph)
    body = helper.make_graph(nodes, "body", [], [*map(helper.make_empty_tensor_value_info, inner)])
    _add_input(draw, sample, "which", draw.chance(0.5))
    branch = helper.make_node("If", ["which"], outer, then_branch=body, else_branch=body)
    sample.model.graph.node.append(branch)


def _wrap_in_loop(draw, sample):
    nodes, inner, outer = _take_body(sample.model.graph)
    turn = helper.make_tensor_value_info("turn", TensorProto.INT64, [])
    go, go_on = (helper.make_tensor_value_info(n, TensorProto.BOOL, []) for n in ("go", "go_on"))
    nodes.append(helper.make_node("Identity", ["go"], ["go_on"]))
    outputs = [go_on, *map(helper.make_empty_tensor_value_info, inner)]
    _add_input(draw, sample, "turns", draw.one(1, 2, 3, 3))
    body = helper.make_graph(nodes, "body", [turn, go], outputs)
    sample.model.graph.node.append(helper.make_node("Loop", ["turns", ""], outer, body=body))


def _wrap_in_function(draw, sample):
    model, graph = sample.model, sample.model.graph
    nodes, inner, outer = _take_body(graph)
    sources = [*dict.fromkeys(value.name for value in (*graph.input, *graph.initializer))]
    if draw.chance(0.05):
        nodes.append(helper.make_node("Body", sources, ["again"], domain="local"))
    opsets = [*model.opset_import]
    model.functions.append(helper.make_function("local", "Body", sources, inner, nodes, opsets))
    model.opset_import.add(domain="local", version=1)
    model.ir_version = max(model.ir_version, 8)
    graph.node.append(helper.make_node("Body", sources, outer, domain="local"))


def _damage_tensor(draw, sample):
    for tensor in draw.sample(tensors := _stored_tensors(sample), min(1, len(tensors))):
        match draw.randrange(4):
            case 0:
                tensor.dims[:] = [draw.integer() for _ in range(draw.randrange(4))]
            case 1:
                tensor.data_type = draw.randrange(32)
            case 2:
                tensor.raw_data = tensor.raw_data[: draw.length()]
            case 3:
                tensor.data_location = TensorProto.EXTERNAL
                location = draw.one("model.onnx", "missing.bin", "", ".", "../missing.bin", "\0")
                tensor.external_data.add(key="location", value=location)
                tensor.external_data.add(key=draw.one("offset", "length"), value=str(draw.number()))


def _damage_field(draw, sample):
    node, graph = _pick(draw, sample)
    match draw.randrange(6):
        case 0:
            graph.node.remove(node)
        case 1:
            graph.node.append(node)
        case 2:
            del node.output[-1:]
        case 3:
            graph.output.extend(graph.output[:1])
        case 4:
            del graph.output[-1:]
        case 5:
            for attribute in node.attribute[:1]:
                attribute.type = draw.choice(AttributeProto.AttributeType.values())


def _damage_bytes(draw, content):
    content = bytearray(content)
    for _ in range(draw.one(1, 1, 2, 4)):
        # Nodes come first and ports last, and most of what lies between is weights.
        at = draw.one(draw.randrange(len(content)), draw.randrange(400), -draw.randrange(120))
        at %= len(content)
        byte = draw.one(content[at] ^ 1 << draw.randrange(8), draw.randrange(256), 0xFF, 0)
        content[at : at + 1] = draw.one(*[[byte]] * 6, [], [byte, content[at]])
    return bytes(content[: draw.randrange(len(content))] if draw.chance(0.05) else content)


CHANGES = (
    *[_set_attribute] * 7,
    *[_resize] * 3,
    *[_on_a_tensor(Draw.reshaped)] * 3,
    *[_on_a_tensor(Draw.spoiled)] * 2,
    *[_on_a_tensor(_nudged)] * 2,
    *[_retype, _set_opset, _insert_node, _rewire] * 2,
    _swap_op,
    _add_output,
)
