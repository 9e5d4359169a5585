"""Match a step's or an ONNX node's inputs and attributes to a kernel's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opmill_ops.backend import mx
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.graph import Inline, Node
from opmill_ops.op import Op
from opmill_ops.transfer import to_host
from opmill_ops.values import Value

# No attribute is longer, and a longer one would be slow to read.
MAX_HOST_ELEMENTS = 1 << 20


def bind(
    op: Op,
    inputs: Sequence[str | Inline | None],
    outputs: Sequence[str],
    attrs: Mapping[str, Any],
    input_names: Sequence[str] = (),
) -> Node:
    """Make a node. `input_names` are the ONNX names of the inputs, in order.

    An input that is named like an attribute is read on the host, and an attribute that is named
    like a tensor is passed as one.
    """
    tensors: list[str | Inline | None] = []
    host: dict[str, str] = {}
    given = dict(attrs)
    for position, source in enumerate(inputs):
        name = input_names[position].lower() if position < len(input_names) else ""
        if name not in op.attr_params:
            tensors.append(source)
        elif source is not None and name in given:
            raise _given_twice(name)
        elif isinstance(source, Inline):
            given[name] = source.value
        elif source is not None:
            host[name] = source
    for position, param in enumerate(op.tensors):
        if param.name not in op.attr_params and (value := given.pop(param.name, None)) is not None:
            tensors += [None] * (position + 1 - len(tensors))
            if tensors[position] is not None:
                raise _given_twice(param.name)
            tensors[position] = Inline(value)
    while tensors and tensors[-1] is None:
        tensors.pop()
    _check_tensors(op, tensors)
    if len(outputs) > op.max_results:
        detail = f"{op.name} has {op.max_results} result(s), not {len(outputs)}."
        raise Invalid(detail, "wrong_outputs")
    return Node(op, tuple(tensors), tuple(outputs), _read_attrs(op, given, host), host)


def _given_twice(name: str) -> Invalid:
    return Invalid(f"Give {quote(name)} as an input or an attribute, not both.", "wrong_inputs")


def _check_tensors(op: Op, tensors: Sequence[object]) -> None:
    too_many = len(tensors) > len(op.tensors) and not any(p.variadic for p in op.tensors)
    missing = any(
        not (param.optional or param.variadic) and (index >= len(tensors) or tensors[index] is None)
        for index, param in enumerate(op.tensors)
    )
    if too_many or missing:
        names = [param.name + " (optional)" * param.optional for param in op.tensors]
        wanted = f"the inputs {', '.join(names)}" if names else "no inputs"
        raise Invalid(f"{op.name} takes {wanted}, but got {len(tensors)}.", "wrong_inputs")
    for position, source in enumerate(tensors):
        param = op.param_at(position)
        if source is None and param.variadic and not param.takes.raw:
            raise Invalid(f"{op.name} needs input {position}, which is left empty.", "wrong_inputs")


def _read_attrs(op: Op, given: Mapping[str, Any], host: Mapping[str, str]) -> dict[str, Any]:
    for name in given.keys() - op.attr_params.keys():
        known = [*op.attr_params, *(param.name for param in op.tensors if param.optional)]
        hint = suggest(name, known) or f" It has {', '.join(known) or 'none'}."
        raise Invalid(f"{op.name} has no attribute {quote(name)}.{hint}", "unknown_attribute")
    attrs = {}
    for name, param in op.attr_params.items():
        if name in host:
            continue
        if name in given:
            attrs[name] = param.read(given[name])
        elif param.required:
            raise Invalid(f"{op.name} needs the attribute {quote(name)}.", "missing_attribute")
        else:
            attrs[name] = param.default
    return attrs


def read_host_inputs(node: Node, values: Mapping[str, Value]) -> dict[str, Any]:
    """The attributes that the node takes from any of these values."""
    attrs = {}
    for name, source in node.host.items():
        if source in values:
            value = values[source]
            if not isinstance(value, mx.array) or value.size > MAX_HOST_ELEMENTS:
                raise Invalid(f"Input {quote(name)} must be a small, ordinary tensor.")
            attrs[name] = node.op.attr_params[name].read(to_host(value))
    return attrs


def with_constant_attrs(node: Node, constants: Mapping[str, Value]) -> Node:
    """The node, with those host inputs that are constants turned into plain attributes."""
    if not (attrs := read_host_inputs(node, constants)):
        return node
    host = {name: source for name, source in node.host.items() if name not in attrs}
    return replace(node, attrs={**node.attrs, **attrs}, host=host)
