"""The `precision` option, and what it costs in accuracy."""

import math
from functools import partial
from typing import Any

import numpy as np

from opmill_ops.errors import Invalid, OpmillError, quote
from opmill_ops.options import Precision
from opmill_ops.passes.editor import Pass, Rewriter
from opmill_ops.passes.halve import halve
from opmill_ops.passes.pack import pack_weights
from opmill_ops.samples import Trials, deviation, made_up_inputs

_PASSES: dict[Precision, Pass] = {
    "float16": partial(halve, dtype="float16"),
    "bfloat16": partial(halve, dtype="bfloat16"),
    "int8": partial(pack_weights, bits=8),
    "int4": partial(pack_weights, bits=4),
}


def reduce_precision(rewriter: Rewriter, precision: Precision, trials: Trials) -> dict[str, Any]:
    """Rewrite the graph, and report how far its outputs move on made-up inputs."""
    try:
        inputs = made_up_inputs(rewriter.graph)
        reference, obstacle = trials.run(rewriter.settle(), inputs), None
    except OpmillError as error:
        reference, obstacle = None, error.detail
    rewriter.apply(_PASSES[precision])
    report = {"type": precision, "layers": rewriter.fused.pop("precision", 0)}
    if reference is None:
        return report | {"deviation": None, "not_measured": obstacle}
    reduced = trials.run(rewriter.settle(), inputs)
    deviations = {
        name: _checked(name, wanted, reduced[name], precision)
        for name, wanted in reference.items()
        if isinstance(wanted, np.ndarray)
    }
    return report | {"deviation": deviations}


def _checked(name: str, wanted: Any, found: Any, precision: Precision) -> float | None:
    """None for an output whose shape depends on the data, and has changed."""
    if wanted.shape != found.shape:
        return None
    if math.isinf(moved := deviation(wanted, found)):
        raise Invalid(
            f"With precision={precision}, output {quote(name)} overflows on made-up inputs. "
            "Upload the model without the option, or with bfloat16, which has float32's range.",
            "invalid_option",
            option="precision",
        )
    return moved
