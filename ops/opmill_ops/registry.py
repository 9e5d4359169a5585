"""The one table of ops, which pipelines and ONNX models share."""

import importlib
import pkgutil

from opmill_ops import kernels
from opmill_ops.errors import Invalid, quote, suggest
from opmill_ops.op import ALL_OPS, ONNX_OPS, OPS, Op

__all__ = ["ALL_OPS", "ONNX_OPS", "OPS", "Op", "find_onnx_op", "find_op"]

for _family in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"{kernels.__name__}.{_family.name}")


def find_op(name: str) -> Op:
    """The pipeline op with this name, alias or ONNX name."""
    if name in OPS:
        return OPS[name]
    spellings = {
        spelling: entry
        for entry in OPS.values()
        for spelling in (*entry.onnx, *entry.aliases, entry.name)
    }
    if name in spellings:
        return spellings[name]
    raise Invalid(
        f"There is no op {quote(name)}.{suggest(name, spellings)} GET /v1/ops lists them.",
        "unknown_op",
    )


def find_onnx_op(name: str, opset: int) -> Op | None:
    return next((op for op in ONNX_OPS.get(name, ()) if op.since <= opset <= op.until), None)
