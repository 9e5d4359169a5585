"""Resizing, sampling and Fourier transforms, beyond what random nodes show."""

import numpy as np
import pytest
from onnx import helper

from opmill_ops.errors import Invalid, LimitExceeded
from tests.support import make_model, run_model, run_op

IMAGE = np.arange(1, 13, dtype=np.float32).reshape(1, 1, 3, 4)


@pytest.mark.parametrize("values", [np.int64([2**62 + 1, -3]), np.bool_([True, False])])
def test_nearest_only_moves_values(values):
    np.testing.assert_array_equal(run_op("resize", values, scales=2), values.repeat(2), strict=True)


def test_integers_are_rounded_and_saturate():
    assert run_op("resize", np.uint8([0, 255]), sizes=4, mode="linear").tolist() == [
        0,
        64,
        191,
        255,
    ]
    overshot = run_op("resize", np.int8([-128, -128, 127, 127]), scales=2, mode="cubic")
    assert overshot[[1, 2, 5, 6]].tolist() == [-128, -128, 127, 127]
    assert run_op("resize", np.int32([2**30, 2**30 + 2]), sizes=1, mode="linear") == 2**30 + 1


def test_float64_resizes_in_full_precision():
    mode = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    np.testing.assert_allclose(
        run_op("resize", np.arange(3.0), sizes=8, **mode), np.linspace(0, 2, 8), 1e-14
    )


def test_upsample_at_opset_6():
    node = helper.make_node("Upsample", ["x"], ["y"], height_scale=2.0, width_scale=3.0)
    (y,) = run_model(make_model([node], {"x": IMAGE}, ["y"], opset=6), {"x": IMAGE})
    np.testing.assert_array_equal(y, IMAGE.repeat(2, 2).repeat(3, 3))


@pytest.mark.parametrize(
    "attrs",
    [{}, {"scales": [1, 1, 2]}, {"scales": 2, "sizes": 2, "axes": 3}, {"scales": 0, "axes": 3}],
)
def test_resize_refuses(attrs):
    with pytest.raises(Invalid, match="scales"):
        run_op("resize", IMAGE, **attrs)


def test_huge_results_and_tables_are_refused():
    with pytest.raises(LimitExceeded):
        run_op("resize", IMAGE, sizes=[2**20, 2**20], axes=[2, 3], device="cpu")
    with pytest.raises(LimitExceeded):
        run_op("roi_align", IMAGE, np.float32([[0, 0, 1e9, 1e9]]), np.int64([0]), device="cpu")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_points_far_outside_read_nothing(mode):
    grid = np.float32([[[[np.inf, 0], [0, -1e30], [-np.inf, 3e9], [np.nan, 0]]]])
    image = np.full_like(IMAGE, np.inf)
    assert run_op("grid_sample", image, grid[:, :, :3], mode=mode).tolist() == [[[[0, 0, 0]]]]
    at_nan = run_op("grid_sample", IMAGE, grid[:, :, 3:], mode=mode, padding_mode="border").item()
    assert at_nan == 0 if mode == "nearest" else np.isnan(at_nan)


@pytest.mark.parametrize("sample", [-1, 1])
def test_a_box_in_a_missing_sample_is_refused(sample):
    with pytest.raises(Invalid, match="out of range"):
        run_op("roi_align", IMAGE, np.float32([[0, 0, 2, 2]]), np.int64([sample]))
    with pytest.raises(Invalid, match="sample must be"):
        run_op("max_roi_pool", IMAGE, np.float32([[sample, 0, 0, 2, 2]]), pooled_shape=[1, 1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
@pytest.mark.parametrize("length", [1, 2, 7, 67, 150, 1000])
def test_dft_agrees_with_numpy(length, dtype, tolerance):
    x = np.random.default_rng(0).standard_normal((2, 100, 2)).astype(dtype)
    signal = x.astype(float) @ [1, 1j]
    for parts, attrs, expected in [
        (2, {}, np.fft.fft(signal, length)),
        (1, {}, np.fft.fft(signal.real, length)),
        (2, {"inverse": True}, np.fft.ifft(signal, length)),
        (1, {"onesided": True}, np.fft.rfft(signal.real, length)),
        (2, {"inverse": True, "onesided": True}, np.fft.irfft(signal, length)),
    ]:
        y = run_op("dft", x[..., :parts], dft_length=length, **attrs)
        np.testing.assert_allclose(y @ [1, 1j][: y.shape[-1]], expected, atol=tolerance, rtol=0)


def test_a_pipeline_gives_the_window_second():
    y = run_op("stft", np.float32([[1, 2, 3, 4]]), np.float32([1, 10]), frame_step=2)
    assert y[0, ..., 0].tolist() == [[21, -19], [43, -37]]


def test_a_flat_frame_keeps_its_faint_bins():
    window = np.hanning(21)[:20].astype(np.float32)
    inputs = {"x": np.full((1, 20, 1), 0.3, np.float32)}
    node = helper.make_node("STFT", ["x", "step", "window"], ["y"])
    (y,) = run_model(make_model([node], inputs, ["y"], {"step": 5, "window": window}), inputs)
    exact = np.fft.rfft(window.astype(float) * 0.3)
    np.testing.assert_allclose(y[0, 0] @ [1, 1j], exact, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman"])
@pytest.mark.parametrize("size", [0, 1, 9])
def test_symmetric_windows_agree_with_numpy(name, size):
    window = run_op(f"{name}_window", size=size, periodic=False, output_datatype="float64")
    np.testing.assert_allclose(
        window, getattr(np, name.replace("hann", "hanning"))(size), atol=1e-15
    )
