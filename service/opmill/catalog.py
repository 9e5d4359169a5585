"""The op registry as JSON and Markdown. `python -m opmill.catalog > docs/ops.md` writes its page.

Importing the registry loads MLX, so a front end does that only when asked.
"""

import json
import math
import sys
from functools import cache
from typing import Any

import numpy as np
from pydantic.json_schema import GenerateJsonSchema

from opmill_ops.errors import Invalid, NotFound

_PAGE_HEAD = """\
# Ops

A [pipeline](pipelines.md)'s steps may name these ops. ONNX models run on the same ones.
`GET /v1/ops/{name}` has an op's full description, its dtypes and its attributes' types.
`python -m opmill.catalog > docs/ops.md` writes this page from the registry.
"""
_LEGEND = """\
`?` marks an optional input, and `...` any number of them. An attribute with no default is required.
A step may call an op by any of its names.
"""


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
    rows = [_LEGEND, "| Op | Inputs | Attributes | Does | Other names |", "|---|---|---|---|---|"]
    for name, op in describe_ops().items():
        attrs = [
            f"{attr}={json.dumps(schema['default'])}" if "default" in schema else attr
            for attr, schema in op["attrs"]["properties"].items()
        ]
        summary = op["doc"].split("\n\n")[0].replace("\n", " ").replace("|", "\\|")
        others = ", ".join(list_names(op)[1:])
        cells = (f"**{name}**", list_inputs(op), ", ".join(attrs), summary, others)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def op_page() -> str:
    return f"{_PAGE_HEAD}\n{op_table()}\n"


def list_names(op: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys([op["name"], *op["aliases"], *op["onnx"]]))


def list_inputs(op: dict[str, Any]) -> str:
    return ", ".join(
        tensor["name"] + "..." * tensor["variadic"] + "?" * tensor["optional"]
        for tensor in op["inputs"]
    )


if __name__ == "__main__":
    sys.stdout.buffer.write(op_page().encode())
