"""Each op's step at two sizes. The small one is the tests' example, and is written the same way."""

from typing import Any

import numpy as np

from opmill_ops.op import Op
from opmill_ops.tensors import Quantized
from tests.ops import examples
from tests.ops.examples import EXAMPLES, Q, example

N = 1024
MATRIX, IMAGE, HEADS, TOKENS = (N, N), (1, 64, 128, 128), (1, 8, 256, 64), (1, 256, 512)
GROWN = {
    examples.MATRIX: MATRIX,
    examples.IMAGE: IMAGE,
    examples.HEADS: HEADS,
    examples.TOKENS: TOKENS,
}
FILTERS, CHANNELS, STEPS = (64, 64, 3, 3), (64,), (100, 1, 128)
PACKED = [(N, N // 8), (N, N // 64), (N, N // 64)]
SAME, POOL = {"pads": [1] * 4}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}

_rng = np.random.default_rng(0)
ROWS = _rng.permutation(N)
# No index repeats in a column, so a scatter has one answer.
PLACES = (ROWS[:, None] + np.arange(N)) % N
PAIRS = np.stack(np.divmod(_rng.permutation(N * N)[: 64 * N], N), 1)
CORNERS = _rng.uniform(0, 100, (1, 1000, 2))
BOXES = np.concatenate([CORNERS, CORNERS + _rng.uniform(8, 24, CORNERS.shape)], 2).astype("f")
# A Q4_0 block is a float16 scale and 16 bytes of codes.
Q4_BLOCKS = np.tile(np.uint8([0, 60, *range(16)]), N * N // 32)


def _noise(*shape: int, scale: float = 0.1) -> Any:
    """Signed weights, where positive ones would saturate the op."""
    return _rng.normal(0, scale, shape).astype(np.float32)


def _recurrent(gates: int) -> tuple[list[Any], dict[str, Any]]:
    weights = [_noise(1, gates * 128, 128), _noise(1, gates * 128, 128), _noise(1, gates * 256)]
    return [STEPS, *weights], {"hidden_size": 128}


# An op that is not here takes its example, with the shapes in GROWN.
LARGE = {
    "acosh": ([1 + np.abs(_noise(N, N))], {}),
    "affine_grid": ([(4, 2, 3)], {"size": [4, 1, 256, 256]}),
    "arange": ([], {"limit": N * N}),
    "average_pool": ([IMAGE], POOL),
    "batch_norm": ([IMAGE, *[CHANNELS] * 4], {}),
    **{f"{name}_window": ([], {"size": 64 * N}) for name in ("blackman", "hamming", "hann")},
    "cast": ([MATRIX], {"to": "float16"}),
    "causal_conv": ([(1, N, N), (N, 1, 4), (N,)], {}),
    "center_crop_pad": ([MATRIX], {"shape": [N - 24, N + 24]}),
    "clip": ([MATRIX, 0.3, 0.7], {}),
    "col2im": ([(1, 64 * 9, 62 * 62)], {"image_shape": [64, 64], "block_shape": [3, 3]}),
    "compress": ([MATRIX, ROWS % 2 == 0], {"axis": 0}),
    **{name: ([], {"shape": [N, N]}) for name in ("constant_of_shape", "ones", "zeros")},
    "conv": ([IMAGE, FILTERS, CHANNELS], SAME),
    "conv_integer": ([IMAGE, FILTERS, 1, 1], SAME),
    "conv_transpose": ([(1, 64, 64, 64), (64, 64, 4, 4), CHANNELS], {"strides": [2, 2]}),
    **{name: ([MATRIX, ROWS, (N,)], {}) for name in ("cross_entropy", "nll_loss")},
    "cumprod": ([1 + _noise(N, N, scale=0.01)], {"axis": 1}),
    "deform_conv": ([(1, 64, 34, 34), FILTERS, (1, 18, 32, 32), CHANNELS, (1, 9, 32, 32)], {}),
    "depth_to_space": ([IMAGE], {"blocksize": 2}),
    "dequantize_packed": ([Q4_BLOCKS], {"format": "gguf:q4_0", "shape": [N * N]}),
    "det": ([_noise(256, 16, 16, scale=0.05) + np.eye(16, dtype="f")], {}),
    "dft": ([(N, N, 1)], {}),
    "dynamic_quantize_lstm": (
        [STEPS, (1, 128, 512), (1, 128, 512), *[None] * 5, [0.01], [2], [0.01], [2]],
        {"hidden_size": 128},
    ),
    "dynamic_quantize_matmul": ([MATRIX, MATRIX, *Q], {}),
    "einsum": ([MATRIX, MATRIX], {"equation": "ij,jk->ki"}),
    "embed_layer_norm": ([ROWS[None]] * 2 + [MATRIX] * 3 + [(N,)] * 2, {}),
    "expand": ([MATRIX], {"shape": [2, N, N]}),
    "gather": ([MATRIX, ROWS], {}),
    "gather_block_quantized": ([MATRIX, ROWS, (N, N // 32)], {"block_size": 32, "bits": 8}),
    "gather_elements": ([MATRIX, PLACES], {}),
    "gather_nd": ([MATRIX, PAIRS], {}),
    "gemm": ([MATRIX, MATRIX, (N,)], {}),
    "grid_sample": ([IMAGE, (1, 128, 128, 2)], {}),
    "group_norm": ([IMAGE, CHANNELS, CHANNELS], {"num_groups": 8}),
    "group_query_attention": (
        [TOKENS, TOKENS, TOKENS, None, None, [255]],
        {"total_sequence_length": 256, "num_heads": 8, "kv_num_heads": 8},
    ),
    "grouped_matmul": ([(N, 256), (8, 256, 256), ROWS[:, None] % 8], {}),
    "gru": _recurrent(3),
    "instance_norm": ([IMAGE, CHANNELS, CHANNELS], {}),
    "layer_norm": ([MATRIX, (N,), (N,)], {}),
    "lp_pool": ([IMAGE], POOL),
    "lstm": _recurrent(4),
    "matmul": ([MATRIX, MATRIX], {}),
    "matmul_integer": ([MATRIX, MATRIX, 1, 1], {}),
    "matmul_integer_to_float": ([MATRIX, MATRIX, 0.5, 0.5], {}),
    "matmul_nbits": ([(128, N), (N, 32, 16), (N * 32,)], {"K": N, "N": N, "block_size": 32}),
    "max_pool": ([IMAGE], POOL),
    "max_roi_pool": ([IMAGE, np.pad(BOXES[0, :64], [(0, 0), (1, 0)])], {"pooled_shape": [7, 7]}),
    "max_unpool": (
        [(1, 64, 64, 64), 4 * np.arange(64**3).reshape(1, 64, 64, 64)],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
    ),
    "mel_weight_matrix": (
        [],
        EXAMPLES["mel_weight_matrix"][1] | {"num_mel_bins": 80, "dft_length": 4096},
    ),
    "non_max_suppression": (
        [BOXES, (1, 10, 1000)],
        {"max_output_boxes_per_class": 100, "iou_threshold": 0.5},
    ),
    "one_hot": ([ROWS], {"depth": N}),
    "pack": ([(N * N,)], {"bits": 4}),
    "pack_weights": ([MATRIX], {}),
    "prod": ([1 + _noise(N, N, scale=0.01)], {"axes": [1]}),
    "projected_attention": ([TOKENS, _noise(512, 1536), (1536,)], {"num_heads": 8}),
    "qlinear_concat": (
        [*Q, PLACES.astype(np.int8), np.float32(0.25), np.int8(1)],
        {"axis": 0},
    ),
    "qlinear_conv": ([IMAGE, *Q, FILTERS, *Q, 8, 1], SAME),
    **{
        name: ([MATRIX, *Q, MATRIX, *Q, *bias, 8, 1], {})
        for name, bias in (("qlinear_gemm", [None]), ("qlinear_matmul", []))
    },
    "quantized_attention": ([TOKENS, (512, 1536), (1536,), 0.02, 0.02], {"num_heads": 8}),
    "quantized_matmul": ([(128, N), *PACKED], {}),
    **{name: ([], {"shape": [N, N]}) for name in ("random_normal", "random_uniform")},
    **{name: ([MATRIX, 0.01], {}) for name in ("quantize_linear", "dequantize_linear")},
    "resize": ([(1, 64, 64, 64)], {"sizes": [1, 64, 128, 128], "mode": "linear"}),
    "reverse_sequence": ([MATRIX, ROWS + 1], {}),
    "rms_norm": ([MATRIX, (N,)], {}),
    "rnn": _recurrent(1),
    "roi_align": (
        [IMAGE, BOXES[0, :64], np.zeros(64, np.int64)],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 2},
    ),
    "rotary_embedding": ([HEADS, (256, 32), (256, 32), np.arange(256)[None]], {}),
    "scatter_elements": ([MATRIX, PLACES, MATRIX], {}),
    "scatter_nd": ([MATRIX, PAIRS, (len(PAIRS),)], {}),
    "skip_layer_norm": ([(1, N, N), (1, N, N), (N,), (N,)], {}),
    "skip_rms_norm": ([(1, N, N), (1, N, N), (N,)], {}),
    "slice": ([MATRIX], {"starts": [-1, 1], "ends": [0, N], "steps": [-1, 2]}),
    "split": ([MATRIX], {"split": [N]}),
    "stft": ([(1, 160_000, 1)], {"frame_step": 160, "frame_length": 400}),
    "tensor_scatter": ([(1, N, N), (1, 1, N), [1]], {}),
    "topk": ([MATRIX], {"k": 10}),
    "unpack": ([(N * N // 2,)], {"count": N * N, "bits": 4}),
    "unpack_weights": (PACKED, {}),
}
SMALL = EXAMPLES | {
    "qlinear_matmul": ([examples.MATRIX, *Q, (4, 2), *Q, *Q], {}),
    **{name: ([examples.MATRIX, 0.5], {}) for name in ("quantize_linear", "dequantize_linear")},
    # With these scales no result lies halfway between two codes, where runtimes differ.
    "qlinear_average_pool": ([examples.IMAGE, *Q, 0.0173, 1], examples.POOL),
    "qlinear_mul": ([examples.MATRIX, *Q, examples.MATRIX, *Q, 0.0173, 1], {}),
    "qlinear_concat": ([*Q, np.int8([1]), np.float32(0.5), np.int8(1)], {"axis": 0}),
}
# Attributes that an example leaves out, or in which ONNX differs from a pipeline.
ATTRS = {
    "concat_from_sequence": {"axis": 0},
    "dynamic_quantize_lstm": {"hidden_size": 2},
    "hamming_window": {"alpha": 25 / 46, "beta": 21 / 46},
    "mean_variance_norm": {"axes": [0, 2, 3]},
    "model": {"name": "add"},
    "qlinear_softmax": {"axis": -1, "opset": 13},
    "sequence_at": {"position": 0},
}
# The positions of tensors that ONNX Runtime wants in another dtype than the example's.
DTYPES = {
    "dequantize_linear": ([0], np.uint8),
    "embed_layer_norm": ([0, 1], np.int32),
    "gather_block_quantized": ([0], np.uint8),
    "group_query_attention": ([5], np.int32),
    "qlinear_matmul": ([0, 2, 3, 5, 7], np.uint8),
}


def grown(op: Op) -> tuple[list[Any], dict[str, Any]]:
    inputs, step = example(op, examples=SMALL)
    tensors = SMALL[op.name][0] if op.name in SMALL else [x.shape for x in inputs.values()]
    return [GROWN.get(x, x) if isinstance(x, tuple) else x for x in tensors], step["attrs"]


def case(op: Op, size: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Host inputs by name, and the step."""
    table = SMALL if size == "small" else {op.name: LARGE.get(op.name) or grown(op)}
    inputs, step = example(op, examples=table)
    step["attrs"] = ATTRS.get(op.name, {}) | step["attrs"]
    positions, dtype = DTYPES.get(op.name, ([], None))
    for name in (f"x{position}" for position in positions):
        is_fraction = inputs[name].ndim and inputs[name].dtype.kind == "f"
        inputs[name] = np.asarray(inputs[name] * (100 if is_fraction else 1)).astype(dtype)
    if op.tensors and op.tensors[0].name == "sequence":
        inputs["x0"] = [inputs["x0"]] * 2
    if op.name == "dequantize":
        codes = (inputs["x0"] * 100).astype(np.int8)
        inputs["x0"] = Quantized(codes, np.array(0.5, np.float32), np.array(1, np.int8))
    return inputs, step
