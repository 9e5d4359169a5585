"""What ONNX's op schemas and type declarations say."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, TensorProto, ValueInfoProto, defs, helper

from opmill_ops.errors import Invalid
from opmill_ops.graph import Port
from opmill_ops.onnx.tensors import read_dtype

NEWEST_OPSET = defs.onnx_opset_version()

_DTYPE_NAMES = {
    f"tensor({TensorProto.DataType.Name(code).lower()})": helper.tensor_dtype_to_np_dtype(code).name
    for code in helper.get_all_tensor_dtypes()
}


class Schema:
    def __init__(self, schema: defs.OpSchema) -> None:
        self.input_names = tuple(parameter.name for parameter in schema.inputs)
        self.defaults: dict[str, Any] = {
            name: plain_value(attribute.default_value)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type != AttributeProto.UNDEFINED
        }
        self.default_protos = {
            name: schema.attributes[name].default_value for name in self.defaults
        }
        self.function = schema.function_body if schema.has_function else None  # type: ignore[attr-defined]
        self._inputs = [parameter.type_str for parameter in schema.inputs]
        self._outputs = [
            (parameter.type_str, sorted(parameter.types))
            for parameter in schema.outputs
            if parameter.is_homogeneous
        ]

    def output_dtype(
        self, position: int, inputs: Sequence[str | None], chosen: str | None
    ) -> str | None:
        """A result's dtype, from the inputs' or from the one that an attribute has `chosen`."""
        if not self._outputs:
            return None
        variable, allowed = self._outputs[min(position, len(self._outputs) - 1)]
        if len(allowed) == 1:
            return _DTYPE_NAMES.get(allowed[0])
        if variable not in self._inputs:
            return chosen
        bound = (name for name, own in zip(inputs, self._inputs, strict=False) if own == variable)
        return next(filter(None, bound), None)


@lru_cache(maxsize=4096)
def find_schema(op_type: str, opset: int) -> Schema | None:
    """The default domain's schema for an op."""
    if not (op_type.isidentifier() and defs.has(op_type, opset)):
        return None
    return Schema(defs.get_schema(op_type, opset))


def plain_value(attribute: AttributeProto) -> Any:
    """An attribute that is a number, a string or a list of them."""
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError:
        return None
    if isinstance(value, list):
        return [
            item.decode(errors="replace") if isinstance(item, bytes) else item for item in value
        ]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_port(value: ValueInfoProto, name: str) -> Port:
    declared = value.type
    optional = declared.HasField("optional_type")
    if optional:
        declared = declared.optional_type.elem_type
    sequence = declared.HasField("sequence_type")
    if sequence:
        declared = declared.sequence_type.elem_type
    if declared.WhichOneof("value") not in ("tensor_type", None):
        raise Invalid("opmill takes tensors, sequences of tensors and optionals of those.")
    tensor = declared.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Port(
        name,
        read_dtype(tensor.elem_type) if tensor.elem_type else None,
        # Files often give a sequence the shape of its first item.
        shape if tensor.HasField("shape") and not sequence else None,
        "sequence" if sequence else "tensor",
        optional,
    )


def _text(value: str | bytes) -> str | None:
    return value or None if isinstance(value, str) else None
