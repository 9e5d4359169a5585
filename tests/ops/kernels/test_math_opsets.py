"""Each version of the elementwise ops and reductions, on random cases, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import defs, helper

from opmill_ops.registry import OPS
from tests.support import make_model, run_model, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SEEDS = range(4)
FAMILIES = ("unary", "arithmetic", "logic", "activations", "softmax", "reductions")
OP_TYPES = {name for op in OPS.values() if op.family in FAMILIES for name in op.onnx}
# The opsets that ONNX Runtime runs.
OLDEST, NEWEST = 7, 24
VERSIONS = sorted(
    {
        (name, defs.get_schema(name, opset).since_version)
        for name in OP_TYPES
        for opset in range(OLDEST, NEWEST + 1)
        if defs.has(name, opset)
    }
)
DTYPES = {"float": "float32", "double": "float64"} | {
    name: name for name in ("int32", "int64", "uint8", "bool")
}


def random_case(schema, rng):
    """Inputs, constants and attributes that are valid for this schema."""
    shape = rng.integers(1, 5, rng.integers(1, 5))
    axis = int(rng.integers(-len(shape) * (schema.since_version >= 11), len(shape)))
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
    choices = {"axis": axis, "axes": axes.tolist(), "min": -0.5, "max": 1.0}
    choices |= {
        "direction": rng.choice(["LEFT", "RIGHT"]),
        "approximate": rng.choice(["none", "tanh"]),
    }
    attrs = {
        name: choices.get(
            name, rng.uniform(0.1, 2) if kind.type == kind.type.FLOAT else rng.integers(2)
        )
        for name, kind in sorted(schema.attributes.items())
        if kind.required or rng.random() < 0.7 or (name == "axis" and len(shape) == 1)
    }
    chosen, inputs, constants = {}, {}, {}
    for formal in schema.inputs:
        if formal.name in ("axis", "axes"):
            constants[formal.name] = np.array(choices[formal.name], np.int64)
            continue
        allowed = [dtype for name, dtype in DTYPES.items() if f"tensor({name})" in formal.types]
        if schema.name == "ReduceLogSumExp":
            # For integers, ONNX Runtime truncates each exponential.
            allowed = ["float32", "float64"]
        dtype = chosen.setdefault(formal.type_str, rng.choice(allowed))
        for copy in range(3 if formal.option == formal.option.Variadic else 1):
            broadcasts = inputs and schema.since_version >= OLDEST
            own = np.where(rng.random(len(shape)) < 0.3, 1, shape) if broadcasts else shape
            own = () if formal.name in ("min", "max") else own
            inputs[f"{formal.name}{copy}"] = random_tensor(own, dtype, rng)
    if schema.name == "Mod" and "float" in dtype:
        attrs["fmod"] = 1
    return inputs, constants, attrs


def random_tensor(shape, dtype, rng):
    if "float" in dtype:
        return rng.normal(0, 2, shape).astype(dtype)
    return (
        rng.integers(0, 2, shape).astype(bool)
        if dtype == "bool"
        else rng.integers(1, 4, shape).astype(dtype)
    )


@pytest.mark.parametrize(("op_type", "version"), VERSIONS)
def test_agrees_with_onnx_runtime(op_type, version):
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

    schema, compared = defs.get_schema(op_type, version), 0
    for seed in range(100 * len(SEEDS)):
        inputs, constants, attrs = random_case(schema, np.random.default_rng([seed, version]))
        node = helper.make_node(op_type, [*inputs, *constants], ["y"], **attrs)
        model = make_model([node], inputs, ["y"], constants, opset=max(version, OLDEST))
        try:
            (expected,) = run_onnxruntime(model, inputs)
        except NoKernel:
            continue
        (actual,) = run_model(model, inputs)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=f"{seed=}", strict=True)
        if (compared := compared + 1) == len(SEEDS):
            return
    pytest.fail("ONNX Runtime ran too few of the cases.")
