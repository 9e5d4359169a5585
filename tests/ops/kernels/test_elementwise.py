"""Functions of one tensor, activations included, against float64 references."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from scipy import special

from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.errors import Invalid
from tests.support import make_model, run_model, run_onnxruntime, run_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def gated(weight):
    return lambda x: np.where(x == -np.inf, 0, x * weight(x))


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


tanh_gelu = gated(lambda x: special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))
NUMPY_NAMES = "abs sign ceil floor round reciprocal square sqrt exp expm1 log log1p sin cos tan"
NUMPY_NAMES += " asin acos atan sinh cosh tanh asinh acosh atanh"
FUNCTIONS = {name: getattr(np, name) for name in NUMPY_NAMES.split()} | {
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
}
ACTIVATIONS = [
    ("relu", {}, lambda x: np.maximum(x, 0)),
    ("leaky_relu", {}, lambda x: np.where(x < 0, 0.01 * x, x)),
    ("leaky_relu", {"alpha": 2}, lambda x: np.where(x < 0, 2 * x, x)),
    ("leaky_relu", {"alpha": -0.5}, lambda x: np.where(x < 0, -0.5 * x, x)),
    ("leaky_relu", {"alpha": 0}, lambda x: np.maximum(x, 0)),
    ("thresholded_relu", {}, lambda x: np.where(x <= 1, 0, x)),
    ("shrink", {"bias": 0.25}, lambda x: np.where(abs(x) <= 0.5, 0, x - 0.25 * np.sign(x))),
    ("elu", {"alpha": 2}, lambda x: elu(x, 2)),
    ("selu", {}, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    ("celu", {"alpha": 2}, lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2))),
    ("sigmoid", {}, special.expit),
    ("hard_sigmoid", {}, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    ("log_sigmoid", {}, special.log_expit),
    ("softplus", {}, lambda x: np.logaddexp(x, 0)),
    ("softsign", {}, lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x)))),
    ("silu", {}, gated(special.expit)),
    ("swish", {"alpha": 0.5}, gated(lambda x: special.expit(x / 2))),
    ("quick_gelu", {}, gated(lambda x: special.expit(1.702 * x))),
    ("hard_swish", {}, gated(lambda x: np.clip((x + 3) / 6, 0, 1))),
    ("mish", {}, gated(lambda x: np.tanh(np.logaddexp(x, 0)))),
    ("gelu", {}, gated(special.ndtr)),
    ("gelu", {"approximate": "tanh"}, tanh_gelu),
]
# Relative. A half may be one step from the rounded reference.
TOLERANCE = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-6, "float64": 1e-14}
# Absolute: these subtract numbers near 1 where their result is near 0.
CANCELLATION = {"gelu": 3, "hard_sigmoid": 1}


def samples(dtype):
    info = ml_dtypes.finfo(DTYPES[dtype])
    special_values = [0, 0.5, 1.5, 2.5, 1e-8, 1e-7, 20, 88.5, 90, 100, 709, 1e30, np.inf, np.nan]
    sizes = [*special_values, float(info.max), *np.linspace(0, 9, 901), *np.logspace(-30, 6, 200)]
    return np.concatenate([sizes, np.negative(sizes)]).astype(DTYPES[dtype])


def assert_agrees(actual, x, reference, rtol, atol=0.0):
    assert actual.dtype == x.dtype
    expected = reference(x.astype(np.float64)).astype(x.dtype).astype(np.float64)
    # A GPU may flush what is subnormal in float32.
    info = ml_dtypes.finfo(x.dtype)
    floor = float(info.smallest_subnormal if x.dtype == np.float16 else 100 * info.smallest_normal)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, max(atol, floor))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, dtype):
    x = samples(dtype)
    assert_agrees(run_op(name, x), x, FUNCTIONS[name], TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "attrs", "reference"), ACTIVATIONS)
def test_activation(name, attrs, reference, dtype):
    x = samples(dtype)
    working = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    atol = CANCELLATION.get(name, 0) * working
    # exp magnifies the rounding of its argument by the argument's size.
    for part, slack in ((~(abs(x) > 9), 2), (abs(x) > 9, 20)):
        rtol = TOLERANCE[dtype] * (1 if x.itemsize == 2 else slack)
        assert_agrees(run_op(name, x[part], **attrs), x[part], reference, rtol, atol)


@pytest.mark.parametrize(
    ("name", "attrs", "x", "expected"),
    [
        ("gelu", {}, [-2.27], [-0.02634]),
        ("log_sigmoid", {}, [-90, 20], [-90, -2.061e-9]),
        ("softplus", {}, [100], [100]),
        ("elu", {}, [-1e-8], [-1e-8]),
        ("leaky_relu", {"alpha": 2}, [-1, 1], [-2, 1]),
        ("round", {}, [0.5, 1.5, 2.5], [0, 2, 2]),
        ("sign", {}, [np.nan], [np.nan]),
        ("log", {}, [-1, 0], [np.nan, -np.inf]),
        ("exp", {}, [88.5], [2.7231e38]),
        ("erf", {}, [1e-7], [1.1284e-7]),
    ],
)
def test_known_value(name, attrs, x, expected):
    actual = run_op(name, np.float32(x), **attrs)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["abs", "neg", "sign", "relu", "ceil", "floor", "round"])
def test_integers_stay_exact(name):
    x = np.array([-(2**53) - 1, -1, 0, 2**53 + 1])
    changed = {"abs": abs(x), "neg": -x, "sign": np.sign(x), "relu": np.maximum(x, 0)}
    np.testing.assert_array_equal(run_op(name, x), changed.get(name, x), strict=True)


def test_prelu_broadcasts_its_slopes():
    x = np.float32([[-2, -np.inf, 3], [np.inf, np.nan, -1]])
    expected = [[-1, -np.inf, 3], [np.inf, np.nan, 1]]
    np.testing.assert_array_equal(run_op("prelu", x, np.float32([0.5, 2, -1])), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["silu", "gelu", "relu", "sigmoid"])
def test_gated_activation_is_rounded_once(name, dtype):
    gate, value = np.random.default_rng(0).normal(size=(2, 500)).astype(DTYPES[dtype])
    reference = next(function for key, _, function in ACTIVATIONS if key == name)
    expected = reference(gate.astype(np.float64)) * value.astype(np.float64)
    actual = run_op(f"{name}_mul", gate, value)
    assert actual.dtype == gate.dtype
    rtol = TOLERANCE[dtype] * (0.51 if gate.itemsize == 2 else 1)
    atol = 1e-15 if dtype == "float64" else 3e-7
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol)


@pytest.mark.parametrize(
    ("op_type", "count"),
    [("Gelu", 1), ("FastGelu", 1), ("FastGelu", 2), ("BiasGelu", 2), ("QuickGelu", 1)],
)
def test_microsoft_gelu(op_type, count):
    x = np.random.default_rng(0).normal(0, 2, (3, 8)).astype(np.float32)
    inputs = dict([("x", x), ("bias", x[0])][:count])
    node = helper.make_node(op_type, list(inputs), ["y"], domain="com.microsoft")
    model = make_model([node], inputs, ["y"])
    np.testing.assert_allclose(run_model(model, inputs), run_onnxruntime(model, inputs), 1e-5, 1e-6)


def test_backward_steps():
    grad = np.float32([np.inf, np.inf, np.inf, 2])
    actual = run_op("relu_backward", np.float32([-1, 0, 1, 1]), grad, compiled=True)
    np.testing.assert_array_equal(actual, [0, 0, np.inf, 2])
    x = np.float32([1, -np.inf, -1e30, 0, 1e30, np.inf])
    actual = run_op("gelu_backward", x, np.ones_like(x), compiled=True)
    np.testing.assert_allclose(actual, [1.08332, 0, 0, 0.5, 1, 1], 1e-5)
    actual = run_op("gelu_backward", x, 1, approximate="tanh")
    np.testing.assert_allclose(actual, [1.08296, 0, 0, 0.5, 1, 1], 1e-5)


def test_celu_refuses_an_alpha_of_zero():
    with pytest.raises(Invalid, match="alpha"):
        run_op("celu", np.ones(1, np.float32), alpha=0)
