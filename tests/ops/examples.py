"""A small valid step for every pipeline op. The dtype and gradient sweeps vary these.

A tensor is a shape, which is filled at random; a list or number, which takes the dtype on trial;
an array, which keeps its own; or None.
"""

import numpy as np

from opmill_ops.dtypes import DTYPES, FLOATS
from opmill_ops.tensors import Quantized

MATRIX, IMAGE, HEADS, TOKENS = (3, 4), (1, 2, 4, 4), (1, 2, 3, 4), (1, 3, 8)
POOL = {"kernel_shape": [2, 2]}
# A quantized operand's scale and zero point.
Q = [0.5, 1]
PACKED = [(2, 8), (2, 1), (2, 1)]

# An op that is not here takes a MATRIX for each tensor that it needs, and no attributes.
EXAMPLES = {
    "acosh": ([[1.5, 2.5]], {}),
    "affine_grid": ([(1, 2, 3)], {"size": [1, 1, 2, 3]}),
    "arange": ([], {"limit": 3}),
    "attention": ([HEADS] * 3, {"is_causal": True}),
    "average_pool": ([IMAGE], POOL),
    "batch_norm": ([IMAGE, (2,), (2,), (2,), (2,)], {}),
    "bit_cast": ([MATRIX], {"to": "int32"}),
    "bit_shift": ([MATRIX] * 2, {"direction": "LEFT"}),
    "blackman_window": ([], {"size": 4}),
    "cast": ([MATRIX], {"to": "float32"}),
    "causal_conv": ([(1, 2, 4), (2, 1, 3), (2,)], {}),
    "center_crop_pad": ([MATRIX], {"shape": [2, 5]}),
    "clip": ([[0, 2, 4], 1, 3], {}),
    "col2im": ([(1, 4, 4)], {"image_shape": [3, 3], "block_shape": [2, 2]}),
    "compress": ([MATRIX, [1, 0, 1]], {"axis": 0}),
    "constant_of_shape": ([], {"shape": [2]}),
    "conv": ([IMAGE, (3, 2, 2, 2), (3,)], {"pads": [1, 0, 1, 0]}),
    "conv_integer": ([IMAGE, (3, 2, 2, 2), 1, 1], {}),
    "conv_transpose": ([IMAGE, (2, 3, 2, 2), (3,)], {"strides": [2, 1]}),
    "cross_entropy": ([MATRIX, [0, 3, 1], (4,)], {}),
    "cumprod": ([MATRIX], {"axis": 1}),
    "cumsum": ([MATRIX], {"axis": 1}),
    "deform_conv": ([IMAGE, (1, 2, 2, 2), (1, 8, 3, 3), (1,), (1, 4, 3, 3)], {}),
    "depth_to_space": ([(1, 4, 2, 2)], {"blocksize": 2}),
    "dequantize_packed": ([(18,)], {"format": "gguf:q4_0", "shape": [32]}),
    "det": ([[[2, 1], [1, 3]]], {}),
    "dft": ([(1, 4, 1)], {}),
    "dynamic_quantize_lstm": (
        [(3, 1, 4), (1, 4, 8), (1, 2, 8), *[None] * 5, [0.5], [1], [0.5], [1]],
        {},
    ),
    "dynamic_quantize_matmul": ([MATRIX, (4, 2), *Q], {}),
    "einsum": ([MATRIX, (4, 2)], {"equation": "ij,jk->ki"}),
    "embed_layer_norm": ([[[0, 2]], [[0, 1]], MATRIX, MATRIX, MATRIX, (4,), (4,)], {}),
    "expand": ([MATRIX], {"shape": [2, 3, 4]}),
    "gather": ([MATRIX, [2, 0, 2]], {}),
    "gather_block_quantized": ([(2, 16), [1], (2, 1)], {"block_size": 16, "bits": 8}),
    "gather_elements": ([MATRIX, [[2, 0, 1, 1]]], {}),
    "gather_nd": ([MATRIX, [[2, 0], [1, 1]]], {}),
    "gemm": ([MATRIX, (4, 2), (2,)], {}),
    "global_average_pool": ([IMAGE], {}),
    "global_lp_pool": ([IMAGE], {}),
    "global_max_pool": ([IMAGE], {}),
    "grid_sample": ([IMAGE, (1, 2, 2, 2)], {}),
    "group_norm": ([IMAGE, (2,), (2,)], {"num_groups": 1}),
    "group_query_attention": (
        [TOKENS, TOKENS, TOKENS, None, None, [2]],
        {"total_sequence_length": 3, "num_heads": 1, "kv_num_heads": 1},
    ),
    "grouped_matmul": ([MATRIX, (2, 4, 2), [[0], [1], [1]]], {}),
    "gru": ([(3, 1, 4), (1, 6, 4), (1, 6, 2), (1, 12)], {"hidden_size": 2}),
    "hamming_window": ([], {"size": 4}),
    "hann_window": ([], {"size": 4}),
    "instance_norm": ([IMAGE, (2,), (2,)], {}),
    "layer_norm": ([MATRIX, (4,), (4,)], {}),
    "linear_attention": (
        [TOKENS] * 3,
        {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"},
    ),
    "local_response_norm": ([IMAGE], {"size": 3, "alpha": 1}),
    "lp_pool": ([IMAGE], POOL),
    "lstm": ([(3, 1, 4), (1, 8, 4), (1, 8, 2), (1, 16)], {"hidden_size": 2}),
    "matmul": ([MATRIX, (4, 2)], {}),
    "matmul_integer": ([MATRIX, (4, 2), 1, 1], {}),
    "matmul_integer_to_float": ([MATRIX, (4, 2), 0.5, 0.5], {}),
    "matmul_nbits": ([(1, 32), (2, 1, 16), (2,)], {"K": 32, "N": 2, "block_size": 32}),
    "max_pool": ([IMAGE], POOL),
    "max_roi_pool": ([IMAGE, [[0, 0, 0, 3, 3]]], {"pooled_shape": [2, 2]}),
    "max_unpool": ([(1, 1, 1, 2), [[[[1, 4]]]]], POOL),
    "mean_variance_norm": ([IMAGE], {}),
    "mel_weight_matrix": (
        [],
        {
            "num_mel_bins": 4,
            "dft_length": 16,
            "sample_rate": 8000,
            "lower_edge_hertz": 0,
            "upper_edge_hertz": 4000,
        },
    ),
    "multi_head_attention": ([TOKENS] * 3, {"num_heads": 2}),
    "nll_loss": ([MATRIX, [0, 3, 1], (4,)], {}),
    "non_max_suppression": ([(1, 3, 4), (1, 1, 3)], {"max_output_boxes_per_class": 2}),
    "one_hot": ([[0, 2]], {"depth": 3}),
    "ones": ([], {"shape": [2]}),
    "pack": ([(8,)], {"bits": 4}),
    "pack_weights": ([(2, 64)], {}),
    "pad": ([MATRIX], {"pads": [1, 0, 0, 2], "constant_value": 1}),
    "projected_attention": ([TOKENS, (8, 12), (12,)], {"num_heads": 2}),
    "qlinear_add": ([MATRIX, *Q, MATRIX, *Q, *Q], {}),
    "qlinear_average_pool": ([IMAGE, *Q, *Q], POOL),
    "qlinear_concat": ([*Q, np.uint8([1]), np.float32(0.5), np.uint8(1)], {"axis": 0}),
    "qlinear_conv": ([IMAGE, *Q, (3, 2, 2, 2), *Q, *Q], {}),
    "qlinear_gemm": ([MATRIX, *Q, (4, 2), *Q, None, *Q], {}),
    "qlinear_global_average_pool": ([IMAGE, *Q, *Q], {}),
    "qlinear_leaky_relu": ([MATRIX, *Q, *Q], {}),
    "qlinear_mul": ([MATRIX, *Q, MATRIX, *Q, *Q], {}),
    "qlinear_sigmoid": ([MATRIX, *Q, *Q], {}),
    "qlinear_softmax": ([MATRIX, *Q, *Q], {}),
    "qlinear_where": ([MATRIX, MATRIX, *Q, MATRIX, *Q, *Q], {}),
    "quantized_attention": ([TOKENS, (8, 12), (12,), 0.5, 0.5], {"num_heads": 2}),
    "quantized_matmul": ([(1, 64), *PACKED], {}),
    "random_normal": ([], {"shape": [2]}),
    "random_normal_like": ([MATRIX], {"dtype": "float32"}),
    "random_uniform_like": ([MATRIX], {"dtype": "float32"}),
    "random_uniform": ([], {"shape": [2]}),
    "reshape": ([MATRIX], {"shape": [-1]}),
    "resize": ([IMAGE], {"sizes": [1, 2, 3, 6], "mode": "linear"}),
    "reverse_sequence": ([MATRIX, [1, 2, 3, 3]], {}),
    "rms_norm": ([MATRIX, (4,)], {}),
    "rnn": ([(3, 1, 4), (1, 2, 4), (1, 2, 2), (1, 4)], {"hidden_size": 2}),
    "roi_align": ([IMAGE, [[0.6, 0.7, 3.1, 3.3]], [0]], {"sampling_ratio": 2}),
    "rotary_embedding": ([HEADS, (3, 2), (3, 2), [[0, 2, 1]]], {}),
    "scatter_elements": ([MATRIX, [[2, 0, 1, 1]], (1, 4)], {}),
    "scatter_nd": ([MATRIX, [[2, 0], [1, 1]], (2,)], {}),
    "skip_layer_norm": ([TOKENS, TOKENS, (8,), (8,)], {}),
    "skip_rms_norm": ([TOKENS, TOKENS, (8,)], {}),
    "slice": ([MATRIX], {"starts": [-1, 1], "ends": [0, 4], "steps": [-1, 2]}),
    "space_to_depth": ([IMAGE], {"blocksize": 2}),
    "split": ([MATRIX], {"split": [3]}),
    "stft": ([(1, 8, 1)], {"frame_step": 2, "frame_length": 4}),
    "tensor_scatter": ([(1, 3, 4), (1, 1, 4), [1]], {}),
    "tile": ([MATRIX], {"repeats": [2, 1]}),
    "topk": ([MATRIX], {"k": 2}),
    "unpack": ([(1,)], {"count": 1, "bits": 4}),
    "unpack_weights": (PACKED, {}),
    "unsqueeze": ([MATRIX], {"axes": [0]}),
    "zeros": ([], {"shape": [2]}),
}


def example(op, dtypes=None, seed=0, examples=EXAMPLES):
    """Inputs and a step. `dtypes` has a dtype for some of the groups that `group_of` gives."""
    needed = sum(1 + param.variadic for param in op.tensors if not param.optional)
    tensors, attrs = examples.get(op.name, ([MATRIX] * needed, {}))
    rng, inputs, sources = np.random.default_rng(seed), {}, []
    for position, tensor in enumerate(tensors):
        sources.append(None if tensor is None else f"x{position}")
        if tensor is not None:
            param = op.param_at(position)
            usual = next(
                name for name in ("float32", "int64", *param.dtypes) if name in param.dtypes
            )
            inputs[sources[-1]] = _fill(tensor, (dtypes or {}).get(group_of(param), usual), rng)
    return inputs, {"op": op.name, "inputs": sources, "attrs": attrs}


def first_tensor(result):
    """Of a result that may be a sequence, or quantized."""
    if isinstance(result, list):
        return result[0]
    return result.values if isinstance(result, Quantized) else result


def group_of(param):
    """Parameters of one group must have the same dtype."""
    return param.takes if param.tied else param.name


def _fill(tensor, dtype, rng):
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if isinstance(tensor, tuple):
        # Distinct and positive: inside most ops' domains, and clear of ties.
        count = int(np.prod(tensor))
        ranks = rng.permutation(count).reshape(tensor)
        tensor = (
            0.1 + 0.8 * (ranks + rng.uniform(0.2, 0.8)) / count
            if dtype in FLOATS
            else 1 + ranks % 3
        )
    with np.errstate(invalid="ignore"):
        return np.asarray(tensor).astype(np.float64).astype(DTYPES[dtype])
