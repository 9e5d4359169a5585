"""Turn a pipeline's steps into a Graph, one node for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from onnx import defs

from opmill_ops.binding import bind, with_constant_attrs
from opmill_ops.errors import Invalid, NotFound, OpmillError, quote, suggest
from opmill_ops.graph import Graph, Inline, Node, Port
from opmill_ops.limits import Limits
from opmill_ops.registry import Op, find_op
from opmill_ops.steps import OUTPUT, PREVIOUS, Step
from opmill_ops.tensors import HostTensor
from opmill_ops.transfer import to_device

# Finds a stored model by its name and, optionally, version.
Models = Callable[[str, int | None], Graph]


def _no_models(name: str, version: int | None) -> Graph:
    raise NotFound(f"There is no model {quote(name)}.", "unknown_model")


def build_pipeline(
    inputs: Sequence[Port],
    steps: Sequence[Step],
    outputs: Sequence[str] | None = None,
    *,
    constants: Mapping[str, HostTensor] | None = None,
    models: Models = _no_models,
    limits: Limits,
) -> Graph:
    limits.check("max_steps", len(steps), "The pipeline has {} steps")
    if not steps:
        raise Invalid("A pipeline needs at least one step.", "no_steps")
    weights = {name: to_device(value) for name, value in (constants or {}).items()}
    names = _Names([port.name for port in inputs], list(weights), steps)
    nodes = []
    for index, step in enumerate(steps):
        try:
            node = _build_step(step, index, index == len(steps) - 1, names, models)
            nodes.append(replace(with_constant_attrs(node, weights), step=index, name=node.op.name))
        except OpmillError as error:
            raise error.at(step=index) from None
    wanted = dict.fromkeys(outputs or nodes[-1].outputs)
    ports = tuple(Port(names.resolve(name, "unknown_output")) for name in wanted)
    graph = Graph(tuple(inputs), ports, tuple(nodes), weights)
    limits.check("max_nodes", _size(graph, {}), "With the models that it calls it has {} nodes")
    return graph


class _Names:
    """The values that a pipeline has defined so far."""

    def __init__(self, inputs: list[str], constants: list[str], steps: Sequence[Step]) -> None:
        self.defined: dict[str, None] = {}
        self.define([*inputs, *constants])
        self.previous = inputs[0] if len(inputs) == 1 else None
        self._taken = {*self.defined, *(name for step in steps for name in step.outputs or ())}

    def define(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.defined or name == PREVIOUS:
                raise Invalid(f"The name {quote(name)} is taken: choose another.", "duplicate_name")
            self.defined[name] = None

    def resolve(self, name: str, code: str = "unknown_input") -> str:
        if name == PREVIOUS:
            if self.previous is None:
                raise Invalid(
                    "The first step must name its `inputs` unless there is exactly one.", code
                )
            return self.previous
        if name not in self.defined:
            raise Invalid(
                f"No input or earlier step is named {quote(name)}.{suggest(name, self.defined)}",
                code,
            )
        return name

    def invent(self, stem: str, count: int) -> list[str]:
        names = [f"{stem}_{index}" if index else stem for index in range(count)]
        if stem == OUTPUT or self._taken.isdisjoint(names):
            return names
        return self.invent(stem + "_", count)


def _build_step(step: Step, index: int, is_last: bool, names: _Names, models: Models) -> Node:
    op = find_op(step.op)
    node = bind(op, [], [], step.attrs) if op.name == "model" else None
    body = models(node.attrs["name"], node.attrs["version"]) if node else None
    sources = step.inputs
    if sources is None:
        sources = _default_inputs(op, body, names)
    inputs = [
        names.resolve(source)
        if isinstance(source, str)
        else source
        if source is None
        else Inline(source)
        for source in sources
    ]
    count = len(body.outputs) if body else op.results
    outputs = step.outputs or names.invent(OUTPUT if is_last else f"step_{index}", count)
    node = bind(op, inputs, outputs, step.attrs, _onnx_input_names(op))
    names.define(outputs)
    names.previous = outputs[0]
    return replace(node, attrs={**node.attrs, "body": body}) if body else node


def _default_inputs(
    op: Op, body: Graph | None, names: _Names
) -> list[str | bool | int | float | None]:
    """The previous result; or, for a model that takes several inputs, the values of their names."""
    if body and (len(body.inputs) != 1 or names.previous is None):
        return [port.name for port in body.inputs]
    return [PREVIOUS] if op.tensors else []


@cache
def _onnx_input_names(op: Op) -> tuple[str, ...]:
    """So that a step can pass `shape`, `axes` and the like as inputs, in ONNX's order."""
    if op.onnx_inputs is not None:
        return op.onnx_inputs
    if op.onnx and defs.has(op.onnx[0]):
        return tuple(parameter.name for parameter in defs.get_schema(op.onnx[0]).inputs)
    return ()


def _size(graph: Graph, sizes: dict[Graph, int]) -> int:
    if graph not in sizes:
        inner = (subgraph for node in graph.nodes for subgraph in node.subgraphs.values())
        sizes[graph] = len(graph.nodes) + sum(_size(subgraph, sizes) for subgraph in inner)
    return sizes[graph]
