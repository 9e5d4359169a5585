"""The op registry as JSON. Importing it loads MLX, so a front end does that only when asked."""

from functools import cache
from typing import Any

from opmill_ops.errors import Invalid, NotFound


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
            "attrs": op.attrs.model_json_schema(),
        }
        for name, op in sorted(OPS.items())
    }


def describe_op(name: str) -> dict[str, Any]:
    from opmill_ops.registry import find_op

    try:
        return describe_ops()[find_op(name).name]
    except Invalid as error:
        raise NotFound(error.detail, error.code) from None
