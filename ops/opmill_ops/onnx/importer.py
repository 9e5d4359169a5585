"""Build a Graph from an ONNX model, or list all that stands in the way."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from opmill_ops.backend import mx
from opmill_ops.binding import bind, with_constant_attrs
from opmill_ops.dtypes import ORDINARY
from opmill_ops.errors import Invalid, Unreadable, Unsupported, quote, suggest
from opmill_ops.graph import Graph, Node, Port
from opmill_ops.invoke import check_dtypes, chosen_dtype
from opmill_ops.limits import Limits
from opmill_ops.modes import wait_for
from opmill_ops.onnx.file import read_model
from opmill_ops.onnx.hollow import HollowFile
from opmill_ops.onnx.order import in_order
from opmill_ops.onnx.schemas import NEWEST_OPSET, Schema, find_schema, plain_value, read_port
from opmill_ops.onnx.tensors import TensorReader
from opmill_ops.registry import ALL_OPS, ONNX_OPS, Op, find_onnx_op
from opmill_ops.tensors import HostArray
from opmill_ops.transfer import array_to_device, to_device
from opmill_ops.values import Value

# Subgraphs and function calls within each other. A function that calls itself ends here.
MAX_NESTING = 32
# Errors that concern the upload as a whole, and not one node.
_FATAL = ("invalid_model", "bad_external_data", "missing_external_data")
# MLX copies from the host with the interpreter locked, so requests wait for each piece.
_COPY_BYTES = 16 << 20


def import_onnx(path: Path, limits: Limits) -> Graph:
    """External data is looked for in the file's folder, and nowhere else."""
    model, file = read_model(path)
    return import_model(model, path.parent, limits, file)


def import_model(
    model: ModelProto, folder: Path, limits: Limits, file: HollowFile | None = None
) -> Graph:
    importer = _Importer(model, TensorReader(folder, limits, file), limits)
    graph = importer.read_graph(model.graph, _Scope(_read_opsets(model)))
    if problems := importer.problems:
        ops = ", ".join(list(dict.fromkeys(problem["op"] for problem in problems))[:10])
        raise Unsupported(
            f"opmill can't run {len(problems)} of the model's nodes ({ops}): "
            f"{problems[0]['reason']} `problems` lists them all.",
            problems=problems,
        )
    return graph


@dataclass(frozen=True)
class _Scope:
    """The graph or function body being read."""

    opsets: Mapping[str, int]
    # From the file's names to the Graph's, which are unique across subgraphs and calls.
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    # The caller's attributes, each with the scope in which it was written.
    arguments: Mapping[str, tuple[AttributeProto, "_Scope"]] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Value] = field(default_factory=dict)
    depth: int = 0

    def nested(self, **changes: Any) -> "_Scope":
        if self.depth >= MAX_NESTING:
            detail = f"Subgraphs or functions nest more than {MAX_NESTING} deep."
            raise Invalid(detail, "invalid_model")
        return replace(self, depth=self.depth + 1, **changes)

    def resolve(self, name: str) -> str:
        if name not in self.names:
            raise Invalid(f"Nothing in the graph defines {quote(str(name))}.", "invalid_model")
        return self.names[name]


class _Importer:
    def __init__(self, model: ModelProto, tensors: TensorReader, limits: Limits) -> None:
        self.problems: list[dict[str, str]] = []
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._tensors = tensors
        self._limits = limits
        self._node_count = 0
        self._constants: dict[str, Value] = {}
        self._dtypes: dict[str, str | None] = {}
        # Kept for the main graph, whose names are the model's interface.
        self._reserved = {value.name for value in (*model.graph.input, *model.graph.output)}
        # A function that is called many times shares its constants.
        self._shared: dict[int, tuple[AttributeProto, tuple[Value, str]]] = {}

    def read_graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = outer.nested(names=outer.names.new_child(), nodes=[], constants={})
        # An initializer may be listed twice, or as an input too.
        for tensor in {tensor.name: tensor for tensor in proto.initializer}.values():
            name = self._define(tensor.name, scope)
            with self._reporting(name, "initializer"):
                self._add_constant(name, *_on_device(self._tensors.read(tensor)), scope)
        for sparse in proto.sparse_initializer:
            name = self._define(sparse.values.name, scope)
            with self._reporting(name, "initializer"):
                self._add_constant(name, *_on_device(self._tensors.read_sparse(sparse)), scope)
        weights = set(scope.names.maps[0])
        inputs = [
            self._read_port(value, self._define(value.name, scope), "input")
            for value in proto.input
            if value.name not in weights
        ]
        self._dtypes |= {p.name: p.dtype.name for p in inputs if p.dtype and p.kind == "tensor"}
        self._read_nodes(proto.node, scope)
        outputs = [self._read_output(value, scope) for value in proto.output]
        return Graph(tuple(inputs), tuple(outputs), tuple(scope.nodes), scope.constants).pruned()

    def _read_output(self, value: ValueInfoProto, scope: _Scope) -> Port:
        name = scope.resolve(value.name)
        if not name:
            raise Invalid(f"Output {quote(str(value.name))} has no value.", "invalid_model")
        if scope.depth == 1 and name != value.name:
            scope.nodes.append(Node(ALL_OPS["identity"], (name,), (value.name,), name=value.name))
            name = scope.names[value.name] = value.name
        return self._read_port(value, name, "output")

    def _read_port(self, value: ValueInfoProto, name: str, role: str) -> Port:
        with self._reporting(name, role):
            return read_port(value, name)
        return Port(name)

    def _read_nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> None:
        self._node_count += max(1, len(protos))
        self._limits.check("max_nodes", self._node_count, "The model has at least {} nodes")
        for proto in in_order(protos):
            domain = _domain(proto.domain)
            op_type = f"{domain}.{proto.op_type}" if domain else str(proto.op_type)
            name = str(proto.name or next(filter(None, proto.output), op_type))[:200]
            with self._reporting(name, op_type):
                self._read_node(proto, name, op_type, scope)
            # A refused node still defines its results, so that later ones are checked.
            for output in proto.output:
                if output and output not in scope.names.maps[0]:
                    self._define(output, scope)

    def _read_node(self, proto: NodeProto, name: str, op_type: str, scope: _Scope) -> None:
        domain = _domain(proto.domain)
        inputs = [source and scope.resolve(source) for source in proto.input]
        attributes = dict(_attributes(proto, scope))
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            return self._inline(function, proto, inputs, attributes, scope)
        if op_type == "Constant" and len(attributes) == len(proto.output) == 1:
            ((attribute, _),) = attributes.values()
            output = self._define(proto.output[0], scope)
            return self._add_constant(output, *self._read_constant(attribute), scope)
        opset = scope.opsets.get(domain, 1 if domain else 0)
        schema = None if domain else find_schema(op_type, opset)
        # There may be no schema: ONNX Runtime's optimizer adds ops to the default domain.
        op = find_onnx_op(op_type, opset)
        if op is None and schema and schema.function:
            defaults = {key: (value, scope) for key, value in schema.default_protos.items()}
            return self._inline(schema.function, proto, inputs, defaults | attributes, scope)
        attrs = {key: self._read_attribute(*attribute) for key, attribute in attributes.items()}
        if op is None:
            # Finding the nearest name is slow, and a file may have thousands that we lack.
            may_be_misspelt = not (domain or schema or op_type in ONNX_OPS or self.problems[10:11])
            hint = suggest(op_type, ONNX_OPS) if may_be_misspelt else ""
            raise Invalid(_why_missing(op_type, domain, opset) + hint)
        outputs = [output and self._define(output, scope) for output in proto.output]
        node = _bind(op, schema, inputs, outputs, attrs)
        node = with_constant_attrs(replace(node, name=name), self._constants)
        return scope.nodes.append(self._typed(node, schema, inputs))

    def _typed(self, node: Node, schema: Schema | None, inputs: list[str]) -> Node:
        """Check the node's dtypes as far as they are known, and note its results'."""
        given = [self._dtypes.get(name) if isinstance(name, str) else None for name in node.inputs]
        check_dtypes(node.op, given)
        chosen = chosen_dtype(node.attrs)
        declared = [self._dtypes.get(name) for name in inputs]
        for position, output in enumerate(node.outputs):
            if output and schema:
                self._dtypes[output] = schema.output_dtype(position, declared, chosen)
        dtypes = [dtype or "" for dtype in (*given, chosen)]
        return replace(node, off_gpu=not node.op.forwards and node.op.leaves_gpu(dtypes))

    def _inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: list[str],
        arguments: dict[str, tuple[AttributeProto, _Scope]],
        scope: _Scope,
    ) -> None:
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        defaults = {default.name: (default, scope) for default in function.attribute_proto}
        body = scope.nested(
            opsets={**scope.opsets, **_read_opsets(function)},
            names=ChainMap({}, names),
            arguments=defaults | arguments,
        )
        self._read_nodes(function.node, body)
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual:
                self._check_new(actual, scope)
                scope.names[actual] = body.resolve(formal)

    def _read_attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        if attribute.HasField("g"):
            return self.read_graph(attribute.g, scope)
        if attribute.HasField("t"):
            return self._tensors.read(attribute.t)
        if attribute.HasField("sparse_tensor"):
            return self._tensors.read_sparse(attribute.sparse_tensor)
        if attribute.HasField("tp"):
            return read_port(ValueInfoProto(type=attribute.tp), "").dtype
        return plain_value(attribute)

    def _read_constant(self, attribute: AttributeProto) -> tuple[Value, str]:
        if id(attribute) not in self._shared:
            value = self._read_attribute(attribute, _Scope({}))
            if attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
                value = np.asarray(value, np.float32)
            elif attribute.type in (AttributeProto.INT, AttributeProto.INTS):
                value = np.asarray(value, np.int64)
            elif not isinstance(value, np.ndarray):
                raise Invalid("opmill has no string tensors.")
            self._shared[id(attribute)] = attribute, _on_device(value)
        return self._shared[id(attribute)][1]

    def _add_constant(self, name: str, value: Value, dtype: str, scope: _Scope) -> None:
        scope.constants[name] = self._constants[name] = value
        self._dtypes[name] = dtype

    def _define(self, name: str, scope: _Scope) -> str:
        self._check_new(name, scope)
        unique = name
        while unique in self._dtypes or (scope.depth > 1 and unique in self._reserved):
            unique = f"{unique}#{len(self._dtypes)}"
        scope.names[name] = unique
        self._dtypes[unique] = None
        return unique

    @staticmethod
    def _check_new(name: str, scope: _Scope) -> None:
        # Protobuf gives bytes for text that is not UTF-8.
        if not name or not isinstance(name, str):
            raise Unreadable("A value's name is empty or not UTF-8.", "unreadable_model")
        if name in scope.names.maps[0]:
            raise Invalid(f"The graph defines {quote(name)} twice.", "invalid_model")

    @contextmanager
    def _reporting(self, node: str, op: str) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            if error.code in _FATAL:
                raise error.at(node=node) from None
            self.problems.append({"node": node, "op": op[:200], "reason": error.detail})


def _bind(
    op: Op, schema: Schema | None, inputs: list[str], outputs: list[str], attrs: dict[str, Any]
) -> Node:
    defaults = schema.defaults if schema else {}
    # An attribute that the kernel lacks is harmless at its default.
    attrs = {
        str(name): value
        for name, value in (defaults | attrs).items()
        if name in op.attr_params
        or not (name == "consumed_inputs" or _is_default(value, defaults.get(name)))
    }
    while outputs and not outputs[-1]:
        outputs.pop()
    names = op.onnx_inputs or (schema.input_names if schema else ())
    return bind(op, [name or None for name in inputs], outputs, attrs, names)


def _is_default(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray | np.dtype) and bool(value == default)


def _attributes(
    node: NodeProto, scope: _Scope
) -> Iterator[tuple[str, tuple[AttributeProto, _Scope]]]:
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            yield attribute.name, (attribute, scope)
        elif attribute.ref_attr_name in scope.arguments:
            yield attribute.name, scope.arguments[attribute.ref_attr_name]


def _on_device(array: HostArray) -> tuple[Value, str]:
    if array.nbytes <= 2 * _COPY_BYTES or array.dtype.name not in ORDINARY:
        return to_device(array), array.dtype.name
    pieces = np.array_split(array.reshape(-1), array.nbytes // _COPY_BYTES)
    whole = mx.concatenate([array_to_device(piece) for piece in pieces], stream=mx.cpu)
    whole = whole.reshape(array.shape, stream=mx.cpu)
    wait_for([whole])
    return whole, array.dtype.name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def _read_opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in owner.opset_import}
    if not 1 <= (opset := opsets.get("", 1)) <= NEWEST_OPSET:
        raise Invalid(
            f"The model uses opset {opset}, and opmill knows 1 to {NEWEST_OPSET}. "
            "Export it with one of those.",
            "invalid_model",
        )
    return opsets


def _why_missing(op_type: str, domain: str, opset: int) -> str:
    if op_type in ONNX_OPS:
        return f"{op_type} does not exist at opset {opset}."
    if domain and domain != "com.microsoft":
        return f"opmill doesn't run the domain {quote(domain)}, to which {quote(op_type)} belongs."
    return f"opmill has no op {quote(op_type)}."
