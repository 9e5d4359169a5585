"""What holds for every neural-network op, on random nodes."""

import sys

import ml_dtypes
import numpy as np
import pytest

from opmill_ops.errors import OpmillError
from opmill_ops.gradients import with_gradients
from tests.ops.kernels.random_layers import MAKERS
from tests.support import DEVICE, model_graph, run_batch, run_graph, run_model, run_onnxruntime

# These take no float tensor.
WITH_DATA = [name for name in MAKERS if name not in ("window", "mel_weight_matrix")]
each_layer = pytest.mark.parametrize("name", WITH_DATA)


def assert_close(actual, expected, tolerance, layer):
    """Within `tolerance` of the result's scale."""
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape, layer.attrs
        want = want.astype(np.float64)
        atol = tolerance * max(1, np.abs(want[np.isfinite(want)]).max(initial=0))
        np.testing.assert_allclose(got.astype(np.float64), want, 0, atol, err_msg=str(layer.attrs))


def check_against_onnxruntime(name, seeds, stored=False):
    for layer in map(MAKERS[name], seeds):
        layer = layer.with_stored_weights() if stored else layer
        model, inputs = layer.model(), layer.inputs()
        actual, expected = run_model(model, inputs), run_onnxruntime(model, inputs)
        assert [y.dtype for y in actual] == [y.dtype for y in expected]
        assert_close(actual, expected, 2e-5, layer)


@pytest.fixture
def gpu_forms(monkeypatch):
    """Have kernels choose as they would on a GPU, but run here."""
    if DEVICE == "gpu":
        pytest.skip("The other tests use these forms.")
    for name, module in list(sys.modules.items()):
        is_kernel = name.startswith("opmill_ops.kernels.") and hasattr(module, "on_gpu")
        # There it would have the CPU compile kernels.
        if is_kernel and not name.endswith("recurrence"):
            monkeypatch.setattr(module, "on_gpu", lambda: True)


@pytest.mark.parametrize("name", MAKERS)
def test_agrees_with_onnxruntime(name):
    check_against_onnxruntime(name, range(25))
    check_against_onnxruntime(name, range(25, 35), stored=True)


@each_layer
def test_gpu_forms_agree_with_onnxruntime(name, gpu_forms):
    check_against_onnxruntime(name, range(35, 43))
    check_against_onnxruntime(name, range(43, 50), stored=True)


@each_layer
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)]
)
def test_keeps_its_dtype_and_agrees_with_float64(name, dtype, tolerance):
    for layer in map(MAKERS[name], range(4)):
        inputs = layer.inputs(dtype)
        wide = {k: v.astype(np.float64) if v.dtype == dtype else v for k, v in inputs.items()}
        actual, expected = (
            run_model(layer.model(dtype), inputs),
            run_model(layer.model(float), wide),
        )
        assert (actual[0].dtype, expected[0].dtype) == (dtype, np.float64)
        assert_close(actual, expected, tolerance, layer)


@each_layer
@pytest.mark.parametrize("varied", ["first", "all"])
def test_a_batch_equals_single_runs(name, varied):
    rng = np.random.default_rng(0)
    for layer in map(MAKERS[name], range(4)):
        inputs, model = layer.inputs(), layer.model()
        if varied == "first":
            model = layer.with_stored_weights().model()
            inputs = {"x0": inputs["x0"]}
        graph = model_graph(model)
        requests = [
            {k: rng.permuted(v, axis=0) for k, v in inputs.items() if v.ndim} for _ in range(3)
        ]
        for request, result in zip(requests, run_batch(graph, requests), strict=True):
            assert_close(result.outputs.values(), run_graph(graph, request).values(), 1e-5, layer)


def check_gradients(name, seeds):
    """Against a central difference in float64, along a random direction for each input."""
    rng = np.random.default_rng(0)
    for layer in map(MAKERS[name], seeds):
        graph, inputs = model_graph(layer.model(float, squared=True)), layer.inputs(float)
        floats = [key for key, value in inputs.items() if value.dtype == float]
        # Boxes are constants.
        floats = floats[:1] if "roi" in name else floats
        results = run_graph(with_gradients(graph, "y0", floats), inputs)
        for key, gradient in zip(floats, [*results.values()][layer.results :], strict=True):
            step = 1e-7 * rng.standard_normal(gradient.shape)
            above, below = (
                run_graph(graph, inputs | {key: inputs[key] + s})["y0"].sum() for s in (step, -step)
            )
            slope, scale = (above - below) / 2e-7, 1 + np.abs(gradient).sum()
            assert abs((gradient * step).sum() / 1e-7 - slope) < 1e-5 * scale, (key, layer.attrs)


@pytest.mark.parametrize("name", [name for name in WITH_DATA if name != "det"])
def test_gradients(name):
    check_gradients(name, range(5))


@each_layer
def test_odd_shapes_and_attributes_give_a_result_or_a_refusal(name):
    for seed in range(40):
        layer = MAKERS[name](seed).spoiled(seed)
        try:
            results = run_model(layer.model(), layer.inputs())
        except OpmillError as error:
            assert error.detail
        else:
            assert len(results) == layer.results
