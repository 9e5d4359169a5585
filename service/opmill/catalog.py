"""The op registry as JSON. Importing it loads MLX, so a front end does that only when asked."""

import json
import math
from functools import cache
from typing import Any

import numpy as np
from pydantic.json_schema import GenerateJsonSchema

from opmill_ops.errors import Invalid, NotFound


class SchemaWriter(GenerateJsonSchema):
    """Writes defaults as a client would, and no titles that only repeat a field's name."""

    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, float) and not math.isfinite(dft):
            return json.dumps(dft)
        return dft.name if isinstance(dft, np.dtype) else super().encode_default(dft)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def describe_ops() -> dict[str, dict[str, Any]]:
    from opmill_ops.registry import OPS

    return {
        name: {
            "name": name,
            "doc": op.doc,
            "family": op.family,
            "aliases": list(op.aliases),
            "onnx": list(op.onnx),
            "inputs": [
                {
                    "name": tensor.name,
                    "dtypes": list(tensor.dtypes),
                    "optional": tensor.optional,
                    "variadic": tensor.variadic,
                }
                for tensor in op.tensors
            ],
            "attrs": op.attrs.model_json_schema(schema_generator=SchemaWriter),
        }
        for name, op in sorted(OPS.items())
    }


def describe_op(name: str) -> dict[str, Any]:
    from opmill_ops.registry import find_op

    try:
        return describe_ops()[find_op(name).name]
    except Invalid as error:
        raise NotFound(error.detail, error.code) from None


def op_table() -> str:
    """Markdown. `?` marks an optional input, and `...` any number of them."""
    rows = ["| Op | Inputs | Attributes | Does |", "|---|---|---|---|"]
    for name, op in describe_ops().items():
        attrs = [
            f"{attr}={json.dumps(schema['default'])}" if "default" in schema else attr
            for attr, schema in op["attrs"]["properties"].items()
        ]
        summary = op["doc"].split("\n\n")[0].replace("\n", " ").replace("|", "\\|")
        rows.append(f"| **{name}** | {list_inputs(op)} | {', '.join(attrs)} | {summary} |")
    return "\n".join(rows)


def list_inputs(op: dict[str, Any]) -> str:
    return ", ".join(
        tensor["name"] + "..." * tensor["variadic"] + "?" * tensor["optional"]
        for tensor in op["inputs"]
    )
