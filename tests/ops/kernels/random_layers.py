"""Seeded random nodes for each neural-network op, at each version of it."""

import numpy as np

from tests.ops.kernels.layer import Draw, Fixed, Layer

MAKERS = {}


def maker(function):
    MAKERS[function.__name__] = lambda seed: function(Draw(seed))


@maker
def matmul(d):
    k, batch = d.int(1, 5), d.ints(1, 3, 2)
    a = d.one([k], [3, k], [*batch, 2, k], [1, 2, k])
    b = d.one([k], [k, 4], [*batch, k, 3], [batch[1], k, 1])
    return Layer("MatMul", [d.normal(*a), d.normal(*b)], opset=d.one(7, 13))


@maker
def gemm(d):
    m, k, n = d.ints(1, 5, 3)
    attrs = {"transA": d.flag(), "transB": d.flag()}
    attrs |= {"alpha": d.one(1.0, 1.0, 0.5), "beta": d.one(1.0, 1.0, 0.0, -2.0)}
    a, b = (
        d.normal(*[m, k][:: 1 - 2 * attrs["transA"]]),
        d.normal(*[k, n][:: 1 - 2 * attrs["transB"]]),
    )
    c = d.normal(*d.one([1], [n], [m, 1], [m, n]))
    return Layer("Gemm", [a, b, c], attrs, d.one(7, 11, 13))


@maker
def fused_matmul(d):
    attrs = {name: d.flag() for name in ("transA", "transB", "transBatchA", "transBatchB")}
    tensors = [d.normal(3, 3, 3, 3), d.normal(3, 3, 3, 3)]
    return Layer("com.microsoft.FusedMatMul", tensors, attrs | {"alpha": 0.25})


@maker
def einsum(d):
    sizes = dict(zip("abcde", d.ints(1, 4, 5), strict=True))
    terms = ["".join(d.rng.choice([*sizes], d.int(1, 3))) for _ in range(d.int(1, 3))]
    used = d.rng.permutation(sorted(set("".join(terms))))
    dots = d.one("", "...")
    output = d.one("", "->" + dots + "".join(used[: d.int(0, len(used))]))
    tensors = [d.normal(*[d.one(1, 2)] * bool(dots), *map(sizes.get, term)) for term in terms]
    return Layer("Einsum", tensors, {"equation": ",".join(dots + term for term in terms) + output})


@maker
def det(d):
    return Layer("Det", [d.normal(*d.ints(1, 3, d.int(0, 2)), *[d.int(1, 5)] * 2)])


def _conv_attrs(d, rank):
    attrs = {"strides": d.ints(1, 3, rank), "group": d.one(1, 1, 2, 4)}
    if d.int(0, 3):
        return attrs | {"pads": d.ints(0, 2, 2 * rank), "dilations": d.ints(1, 2, rank)}
    return attrs | {"auto_pad": d.one("SAME_UPPER", "SAME_LOWER", "VALID")}


@maker
def conv(d):
    rank, (ins, outs) = d.int(1, 3), d.one([1, 1], d.ints(1, 3, 2))
    attrs = _conv_attrs(d, rank)
    group, kernel = attrs["group"], d.one([1] * rank, d.ints(1, 3, rank), d.ints(2, 3, rank))
    tensors = [d.image(rank, ins * group, 5), d.normal(outs * group, ins, *kernel)]
    return Layer("Conv", [*tensors, d.maybe(outs * group)], attrs, d.one(7, 11, 22))


@maker
def conv_transpose(d):
    rank, (ins, outs) = d.int(1, 3), d.ints(1, 2, 2)
    attrs = _conv_attrs(d, rank)
    least = 3 if "auto_pad" in attrs else 1
    x, kernel = d.image(rank, ins * attrs["group"], 5), d.ints(least, 4, rank)
    if "pads" in attrs and d.flag():
        attrs["output_padding"] = [d.int(0, stride - 1) for stride in attrs["strides"]]
    elif d.flag():
        sizes = zip(x.shape[2:], attrs["strides"], kernel, strict=True)
        attrs["output_shape"] = [(n - 1) * s + k - d.int(0, 3) for n, s, k in sizes]
    tensors = [x, d.normal(x.shape[1], outs, *kernel), d.maybe(outs * attrs["group"])]
    return Layer("ConvTranspose", tensors, attrs, d.one(7, 11, 22))


def _blocks(d, rank):
    sizes, kernel = d.ints(5, 7, rank), d.ints(1, 3, rank)
    strides, dilations, pads = d.ints(1, 2, rank), d.ints(1, 2, rank), d.ints(0, 2, 2 * rank)
    stops = [
        (sizes[i] + pads[i] + pads[rank + i] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in range(rank)
    ]
    return sizes, kernel, stops, {"strides": strides, "dilations": dilations, "pads": pads}


@maker
def deform_conv(d):
    sizes, kernel, stops, attrs = _blocks(d, 2)
    group, offset_group = d.one(1, 2), d.one(1, 2, 4)
    taps = offset_group * np.prod(kernel)
    tensors = [d.normal(2, 4, *sizes), d.normal(6, 4 // group, *kernel)]
    tensors += [d.normal(2, 2 * taps, *stops) * 2, d.maybe(6), d.maybe(2, taps, *stops)]
    return Layer("DeformConv", tensors, attrs | {"group": group, "offset_group": offset_group})


@maker
def col2im(d):
    sizes, kernel, stops, attrs = _blocks(d, 2)
    columns = d.normal(2, 2 * np.prod(kernel), np.prod(stops))
    return Layer("Col2Im", [columns, Fixed(np.array(sizes)), Fixed(np.array(kernel))], attrs)


def _pool(d, op_type, opset, ceil_since, dilations_since, **attrs):
    rank = d.int(1, 3)
    kernel = d.ints(1, (13, 7, 3)[rank - 1], rank)
    attrs |= {"kernel_shape": kernel, "strides": d.ints(1, 4, rank)}
    if d.int(0, 3):
        attrs["pads"] = [d.int(0, k // 2) for k in kernel * 2]
        attrs |= {"ceil_mode": d.flag()} if opset >= ceil_since else {}
        attrs |= {"dilations": d.ints(1, 3, rank)} if opset >= dilations_since and d.flag() else {}
    else:
        attrs["auto_pad"] = d.one("SAME_UPPER", "SAME_LOWER", "VALID")
        attrs["strides"] = np.minimum(attrs["strides"], kernel).tolist()
    x = d.normal(d.int(1, 2), d.int(1, 3), *(3 * k + d.int(0, 5) for k in kernel))
    return Layer(op_type, [x], attrs, opset)


@maker
def max_pool(d):
    layer = _pool(d, "MaxPool", d.one(7, 8, 10, 12, 22), 10, 10)
    if layer.opset > 7 and d.flag():
        layer.results, layer.attrs["storage_order"] = 2, d.flag()
    return layer


@maker
def average_pool(d):
    return _pool(d, "AveragePool", d.one(7, 10, 19, 22), 10, 19, count_include_pad=d.flag())


@maker
def lp_pool(d):
    return _pool(d, "LpPool", d.one(7, 11, 18, 22), 18, 18, p=d.int(1, 3))


@maker
def global_pool(d):
    op_type = d.one("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    attrs = {"p": d.int(1, 3)} if op_type == "GlobalLpPool" else {}
    return Layer(op_type, [d.image(d.int(1, 3))], attrs, 13)


@maker
def max_unpool(d):
    x = d.image(2)
    indices = d.rng.permutation(4 * x.size)[: x.size].reshape(x.shape)
    attrs = {"kernel_shape": [2, 2], "strides": [2, 2]}
    return Layer("MaxUnpool", [x, indices], attrs, d.one(9, 11))


def _boxes(d, count):
    corners = d.uniform(-3, 9, count, 2)
    return np.hstack([corners, corners + d.uniform(0.1, 9, count, 2)])


@maker
def roi_align(d):
    attrs = {"output_height": d.int(1, 3), "output_width": d.int(1, 3), "mode": d.one("avg", "max")}
    attrs |= {"sampling_ratio": d.int(0, 2), "spatial_scale": d.one(1.0, 0.5)}
    tensors = [d.normal(2, 3, 8, 7), _boxes(d, 5), np.array(d.ints(0, 1, 5))]
    return Layer("RoiAlign", tensors, attrs, d.one(10, 16))


@maker
def max_roi_pool(d):
    rois = np.hstack([np.float32(d.ints(0, 1, 4))[:, None], _boxes(d, 4)])
    attrs = {"pooled_shape": d.ints(1, 3, 2), "spatial_scale": d.one(1.0, 0.5)}
    return Layer("MaxRoiPool", [d.normal(2, 3, 8, 7), rois], attrs, 13)


@maker
def batch_norm(d):
    x, opset = d.normal(3, 2, *d.ints(2, 4, d.int(0, 3))), d.one(7, 9, 14, 15)
    attrs = {"epsilon": 0.01} | ({"spatial": d.flag()} if opset == 7 else {})
    shape = x.shape[1:2] if attrs.get("spatial", 1) else x.shape[1:]
    tensors = [x, *d.normal(3, *shape), d.uniform(0.1, 2, *shape)]
    if opset >= 14 and d.flag():
        return Layer("BatchNormalization", tensors, attrs | {"training_mode": 1}, opset, 3)
    return Layer("BatchNormalization", tensors, attrs, opset)


@maker
def instance_norm(d):
    x = d.image(d.int(1, 3), least=4)
    return Layer("InstanceNormalization", [x, *d.normal(2, x.shape[1])], opset=d.one(7, 22))


@maker
def group_norm(d):
    groups = d.one(1, 2, 3, 6)
    tensors = [d.image(d.int(1, 2), 6, 4), *d.normal(2, 6)]
    return Layer("GroupNormalization", tensors, {"num_groups": groups}, 21)


@maker
def layer_norm(d):
    x = d.normal(*d.ints(3, 5, d.int(1, 4)))
    axis = d.int(-x.ndim, x.ndim - 1)
    tensors = [x, d.normal(*x.shape[axis:]), d.maybe(*x.shape[axis:])]
    return Layer("LayerNormalization", tensors, {"axis": axis}, 17, d.one(1, 1, 3))


@maker
def rms_norm(d):
    x = d.normal(*d.ints(3, 5, d.int(1, 4)))
    axis = d.int(-x.ndim, x.ndim - 1)
    return Layer("RMSNormalization", [x, d.normal(*x.shape[axis:])], {"axis": axis}, 23)


@maker
def normalize(d):
    attrs = {"axis": d.int(-3, 2), "p": d.int(1, 2)}
    return Layer("LpNormalization", [d.image(1)], attrs, 13)


@maker
def mean_variance_norm(d):
    attrs = d.one({}, {"axes": [2, 3]}, {"axes": [1, 2, 3]})
    return Layer("MeanVarianceNormalization", [d.image(2, least=4)], attrs, d.one(9, 13))


@maker
def lrn(d):
    attrs = {"size": d.one(1, 3, 5, 9), "alpha": 0.3, "beta": d.one(0.75, 0.6), "bias": 1.5}
    return Layer("LRN", [d.image(2, d.int(1, 7))], attrs, d.one(7, 13))


@maker
def resize(d):
    x, mode = d.image(2, least=4), d.one("nearest", "linear", "cubic")
    transformation = d.one(
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    )
    attrs = {"mode": mode, "coordinate_transformation_mode": transformation, "axes": [2, 3]}
    if mode == "nearest":
        attrs["nearest_mode"] = d.one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif "half_pixel" in transformation:
        attrs["antialias"] = d.flag()
    if mode == "cubic":
        attrs |= {"exclude_outside": d.flag(), "cubic_coeff_a": d.one(-0.5, -0.75)}
    roi = None
    if transformation == "tf_crop_and_resize":
        roi = Fixed(np.hstack([d.uniform(-0.2, 0.4, 2), d.uniform(0.6, 1.2, 2)]))
        attrs["extrapolation_value"] = 7.0
    elif d.flag():
        scales = Fixed(np.float32([d.one(0.3, 0.5, 0.6, 1.5, 2, 3.3) for _ in range(2)]))
        return Layer("Resize", [x, roi, scales], attrs, 19)
    else:
        attrs["keep_aspect_ratio_policy"] = d.one("stretch", "stretch", "not_smaller")
    sizes = [size + d.one(-3, -2, 1, 3, size) for size in x.shape[2:]]
    return Layer("Resize", [x, roi, None, Fixed(np.array(sizes))], attrs, 19)


@maker
def old_resize(d):
    x, attrs, opset = d.image(2, least=4), {"mode": d.one("nearest", "linear")}, d.int(8, 11)
    scales = [1.0, 1.0] + [d.one(1.5, 2.0, 3.0, 0.6 if opset > 9 else 1.0) for _ in range(2)]
    if opset == 8:
        return Layer("Upsample", [x], attrs | {"scales": scales}, opset)
    if opset < 11:
        return Layer(
            ["Upsample", "Resize"][opset - 9], [x, Fixed(np.float32(scales))], attrs, opset
        )
    attrs["coordinate_transformation_mode"] = "tf_half_pixel_for_nn"
    return Layer("Resize", [x, Fixed(np.float32([])), Fixed(np.float32(scales))], attrs, opset)


@maker
def grid_sample(d):
    opset, mode = d.one(16, 20), d.one("linear", "nearest", "cubic")
    rank = 2 if opset == 16 or mode == "cubic" else d.int(2, 3)
    attrs = {"mode": "bi" * (opset == 16 and mode != "nearest") + mode, "align_corners": d.flag()}
    attrs["padding_mode"] = d.one("zeros", "border", "reflection")
    x = d.image(rank)
    grid = d.normal(len(x), *d.ints(1, 4, rank), rank) * d.one(1, 4)
    return Layer("GridSample", [x, grid], attrs, opset)


@maker
def affine_grid(d):
    rank = d.int(2, 3)
    tensors = [d.normal(2, rank, rank + 1), Fixed(np.array([2, 3, *d.ints(2, 5, rank)]))]
    return Layer("AffineGrid", tensors, {"align_corners": d.flag()}, 20)


def _recurrent(d, op_type, gates, roles, states, **attrs):
    direction = d.one("forward", "reverse", "bidirectional")
    steps, (batch, ins, hidden) = d.one(1, 2, 3, 5, 5, 70), d.ints(1, 4, 3)
    ways, width = 1 + (direction == "bidirectional"), gates * hidden
    attrs |= {"direction": direction, "hidden_size": hidden}
    if d.flag():
        names = [d.one("Tanh", "Sigmoid", "Softsign", "HardSigmoid") for _ in range(ways * roles)]
        count = ways * roles
        attrs["activations"] = names
        attrs |= {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
    attrs |= d.one({}, {"clip": 0.7})
    tensors = [d.normal(steps, batch, ins), d.normal(ways, width, ins)]
    tensors += [d.normal(ways, width, hidden) / 4, d.maybe(ways, 2 * width)]
    tensors += [d.one(None, np.int32(d.ints(0, steps, batch)))]
    tensors += [d.maybe(ways, batch, hidden) for _ in range(states)]
    tensors += [d.one(None, d.normal(ways, 3 * hidden) / 4)] * (op_type == "LSTM")
    return Layer(op_type, tensors, attrs, d.one(7, 14), 1 + states)


@maker
def rnn(d):
    return _recurrent(d, "RNN", 1, 1, 1)


@maker
def gru(d):
    return _recurrent(d, "GRU", 3, 2, 1, linear_before_reset=d.flag())


@maker
def lstm(d):
    return _recurrent(d, "LSTM", 4, 3, 2, input_forget=d.flag())


@maker
def dft(d):
    inverse, onesided, opset = d.flag(), d.flag(), d.one(17, 20)
    x = d.normal(2, *d.ints(2, 9, 2), 1 + inverse if onesided else d.int(1, 2))
    axis, length = d.int(1, 2), d.one(None, Fixed(np.array(d.int(2, 12))))
    # ONNX Runtime differs from NumPy where a one-sided inverse is given a length.
    length = None if inverse and onesided else length
    attrs = {"inverse": inverse, "onesided": onesided}
    if opset == 17:
        return Layer("DFT", [x, length], attrs | {"axis": axis}, opset)
    return Layer("DFT", [x, length, Fixed(np.array(axis))], attrs, opset)


@maker
def stft(d):
    length, step = d.one(4, 7, 16), Fixed(np.array(d.int(1, 9)))
    tensors = [d.normal(2, d.int(16, 40), 1), step, d.maybe(length), Fixed(np.array(length))]
    return Layer("STFT", tensors, {"onesided": d.flag()}, 17)


@maker
def window(d):
    op_type, size = d.one("Hann", "Hamming", "Blackman") + "Window", Fixed(np.array(d.int(2, 30)))
    return Layer(op_type, [size], {"periodic": d.flag()}, 17)


@maker
def mel_weight_matrix(d):
    counts = [np.array(n) for n in (d.int(2, 40), d.one(64, 400), 16000)]
    edges = [d.uniform(0, 300), d.uniform(3000, 8000)]
    return Layer("MelWeightMatrix", [*map(Fixed, counts + edges)], opset=17)


@maker
def loss(d):
    op_type = d.one("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    scores = d.normal(9, 4, *d.ints(1, 3, d.int(0, 2)))
    target = d.rng.integers(0, 4, scores[:, 0].shape)
    attrs = {"reduction": d.one("none", "sum", "mean")} | d.one({}, {"ignore_index": 2})
    return Layer(op_type, [scores, target, d.one(None, d.uniform(0.5, 2, 4))], attrs, 13)
