"""Each op runs in every dtype that it declares, and refuses the others by name."""

import numpy as np
import pytest

from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.errors import Invalid
from opmill_ops.registry import OPS
from tests.ops.examples import example, first_tensor, group_of
from tests.support import run_pipeline

# An op that takes values as they are, such as sequences, checks them itself.
DECLARING = [
    op for op in OPS.values() if op.tensors and not any(param.takes.raw for param in op.tensors)
]
# A result has the dtype of the first input, or of the one named here, or the dtype named here.
RESULTS = {
    name: result
    for result, names in {
        "bool": "equal not_equal greater greater_equal less less_equal isnan isinf",
        "int32": "conv_integer matmul_integer multinomial",
        "int64": "argmax argmin argsort non_max_suppression nonzero shape size",
        "int8": "quantize",
        "uint8": "dynamic_quantize_linear unpack",
        "uint32": "pack_weights",
        "float32": "dequantize_packed one_hot random_normal_like random_uniform_like",
        "x7": "qlinear_conv",
        "x8": "qlinear_gemm",
        "x1": "qlinear_concat qlinear_where rms_norm unpack_weights where",
        "x2": "embed_layer_norm matmul_integer_to_float quantized_attention",
    }.items()
    for name in names.split()
}


def groups_in(op):
    """The dtypes of each group of parameters that the example fills."""
    _, step = example(op)
    params = [op.param_at(position) for position, name in enumerate(step["inputs"]) if name]
    # This op's inputs are of mixed dtypes, in threes.
    params = params[:2] if op.name == "qlinear_concat" else params
    return {group_of(param): param.dtypes for param in params}


def run(op, dtypes):
    inputs, step = example(op, dtypes)
    result = run_pipeline(inputs, [step], seed=0)["output"]
    return inputs, first_tensor(result)


@pytest.mark.parametrize("op", DECLARING, ids=str)
def test_declared_dtypes_run_and_are_kept(op):
    usual_inputs, usual = run(op, {})
    for group, declared in groups_in(op).items():
        for dtype in declared:
            inputs, result = run(op, {group: dtype})
            source = RESULTS.get(op.name, "x0")
            assert result.dtype == (inputs[source].dtype if source in inputs else source), dtype
            changed = [name for name in inputs if inputs[name].dtype != usual_inputs[name].dtype]
            if dtype == "float64" and all(usual_inputs[n].dtype.name in FLOATS for n in changed):
                np.testing.assert_allclose(result, usual, 1e-4, 1e-5)


@pytest.mark.parametrize("op", DECLARING, ids=str)
def test_other_dtypes_are_refused_by_name(op):
    for group, declared in groups_in(op).items():
        for dtype in DTYPES.keys() - declared:
            with pytest.raises(Invalid, match=f"{op.name} takes .* not {dtype}"):
                run(op, {group: dtype})
