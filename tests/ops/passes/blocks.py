"""Layers as exporters spell them out."""

import math

import numpy as np

LOWEST = float(np.finfo(np.float32).min)


def layer_norm(x, axes=(-1,), variance_axes=None, epsilon=1e-5):
    centered = x - x.ReduceMean(axes=axes)
    variance = centered.Pow(2.0).ReduceMean(axes=variance_axes or axes)
    return centered / (variance + epsilon).Sqrt()


def gelu(x):
    return x * ((x / math.sqrt(2)).Erf() + 1.0) * 0.5


def linear(x, ins, outs):
    return x @ x.sketch.weight(ins, outs) + x.sketch.weight(outs)


def heads(x, count, size, perm=(0, 2, 1, 3)):
    return x.Reshape([0, 0, count, size]).Transpose(perm=perm)


def encoder(s, ids, mask=None, width=64, positions=512, vocabulary=100):
    """One BERT layer, from token ids."""
    length = ids.Shape(start=1)
    table = s.weight(positions, width)
    x = s.weight(vocabulary, width).Gather(ids) + table.Slice([0], length, [0])
    x = layer_norm(x, epsilon=1e-12) * s.weight(width) + s.weight(width)
    query, value = (heads(linear(x, width, width), 4, width // 4) for _ in range(2))
    scores = query @ heads(linear(x, width, width), 4, width // 4, (0, 2, 3, 1)) / 4.0
    if mask is not None:
        scores = scores + (s.constant(1.0) - mask.Unsqueeze([1, 2]).Cast(to=1)) * LOWEST
    context = (scores.Softmax() @ value).Transpose(perm=[0, 2, 1, 3]).Reshape([0, 0, width])
    x = layer_norm(linear(context, width, width) + x, epsilon=1e-12)
    return layer_norm(linear(gelu(linear(x, width, 128)), 128, width) + x, epsilon=1e-12)


def tokens(s, batch=2, length=7, masked=True):
    shape = ["batch", "length"]
    ids = s.input(np.random.default_rng(length).integers(100, size=(batch, length)), "ids", shape)
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 + 1 :] = 0
    return (ids, s.input(mask, "attention_mask", shape)) if masked else (ids,)
