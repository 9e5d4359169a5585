import ml_dtypes
import numpy as np
import pytest

from opmill_ops.errors import Invalid
from opmill_ops.kernels import attention_core
from tests.ops.kernels.single_node import (
    check_node,
    normal,
    onnx_reference,
    pick,
    run_node,
    seeded,
    sizes,
)
from tests.support import run_op, run_pipeline

CACHED = ("y", "key", "value")


@pytest.fixture(params=["cpu", "gpu"])
def each_way(request, monkeypatch):
    """The way that GPUs take runs on a CPU too."""
    monkeypatch.setattr(attention_core, "on_gpu", lambda: request.param == "gpu")


@seeded(20)
def test_attention(rng, each_way):
    batch, kv_heads, share, queries, keys, size, value_size, past = sizes(rng, 8)
    heads, past = kv_heads * share, pick(rng, 0, past)
    keys, total = (keys := pick(rng, keys, queries)), past + keys
    q, k = normal(rng, batch, heads, queries, size), normal(rng, batch, kv_heads, keys, size)
    v = normal(rng, batch, kv_heads, keys, value_size)
    cache = [normal(rng, batch, kv_heads, past, x.shape[3]) if past else None for x in (k, v)]
    shape = pick(rng, (), (heads,), (batch, 1), (1, heads), (batch, heads))
    bias = normal(rng, *shape, queries, pick(rng, total, max(total - 1, 1)))
    lengths = None if past else pick(rng, None, rng.integers(0, keys + 1, batch))
    attrs = {}
    if rng.integers(2):
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
        attrs = {"q_num_heads": heads, "kv_num_heads": kv_heads}
    check_node(
        "Attention",
        [q, k, v, pick(rng, None, bias, bias > -0.5), *cache, lengths],
        fed=(0, 1, 2, 4, 5, 6, pick(rng, 3, 7)),
        outputs=pick(rng, CACHED, (*CACHED, "scores")),
        oracle=onnx_reference,
        version=25,
        is_causal=pick(rng, 0, 1),
        scale=pick(rng, None, 0.3),
        softcap=pick(rng, None, None, 1.5),
        left_window_size=pick(rng, -1, -1, 1),
        qk_matmul_output_mode=pick(rng, 1, 2, 3),
        **attrs,
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-12), (np.float32, 2e-6), (np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)],
)
def test_attention_in_each_dtype_is_causal_from_the_top_left(dtype, tolerance):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 2, length, 24)).astype(dtype) for length in (3, 5, 5))
    wide_q, wide_k, wide_v = (x.astype(np.float64) for x in (q, k, v))
    weights = np.tril(np.exp(wide_q @ wide_k.swapaxes(2, 3) / np.sqrt(24)))
    y = run_op("attention", q, k, v, is_causal=True)
    assert y.dtype == dtype
    expected = weights / weights.sum(-1, keepdims=True) @ wide_v
    np.testing.assert_allclose(y.astype(np.float64), expected, atol=2 * tolerance)


@pytest.mark.parametrize("hidden", [False, np.float32(-np.inf)])
def test_a_query_with_no_keys_gives_zeros(hidden, each_way):
    x = np.ones((1, 1, 2, 64), np.float32)
    mask = np.array([[True, True], [hidden, hidden]], np.asarray(hidden).dtype)
    assert run_op("attention", x, x, x, mask)[0, 0, :, 0].tolist() == [1, 0]
    assert not run_op("attention", x, x[:, :, :0], x[:, :, :0]).any()


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 2, 3, 4), (1, 0, 3, 4), (1, 0, 3, 4)],
        [(1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 2, 4)],
        [(1, 3, 3, 4), (1, 2, 3, 4), (1, 2, 3, 4)],
        [(1, 2, 3, 0), (1, 2, 3, 0), (1, 2, 3, 4)],
        [(1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3, 4), (2, 2, 3, 3)],
        [(1, 3, 4)] * 3,
        [(3, 4)] * 3,
    ],
)
def test_attention_refuses_shapes_that_do_not_fit(shapes):
    with pytest.raises(Invalid):
        run_op("attention", *(np.ones(shape, np.float32) for shape in shapes))


@seeded(12)
def test_linear_attention(rng):
    batch, kv_heads, share, size, value_size = sizes(rng, 5, 3)
    length, rule = pick(rng, 0, 1, 5, 70), pick(rng, "linear", "gated", "delta", "gated_delta")
    q_heads, v_heads = pick(rng, (kv_heads * share, 0), (kv_heads, kv_heads * share))
    heads = v_heads or kv_heads
    widths = (q_heads * size, kv_heads * size, heads * value_size)
    tensors = [normal(rng, batch, length, width) / 3 for width in widths]
    decay = -np.abs(normal(rng, batch, length, heads * pick(rng, 1, size)))
    beta = rng.random((batch, length, pick(rng, 1, heads)), np.float32)
    state = pick(rng, None, normal(rng, batch, heads, size, value_size))
    check_node(
        "LinearAttention",
        [*tensors, state, decay if "gated" in rule else None, beta if "delta" in rule else None],
        fed=range(6),
        outputs=pick(rng, ("y", "state"), ("y", "state", "states")),
        oracle=onnx_reference,
        version=29,
        q_num_heads=q_heads,
        kv_num_heads=kv_heads,
        v_num_heads=v_heads,
        update_rule=rule,
        batches=length < 70,
    )


@seeded(12)
def test_rotary_embeddings(rng):
    batch, heads, length, pairs = sizes(rng, 4)
    size = 2 * pairs + pick(rng, 0, 2)
    x = normal(rng, *pick(rng, (batch, heads, length, size), (batch, length, heads * size)))
    tables = [normal(rng, 9, pairs) for _ in range(2)]
    positions = rng.integers(0, 9, (batch, length))
    attrs = {"interleaved": pick(rng, 0, 1), "num_heads": heads}
    if size > 2 * pairs:
        attrs["rotary_embedding_dim"] = 2 * pairs
    check_node("RotaryEmbedding", [x, *tables, positions], fed=(0, 3), **attrs)
    positions = pick(rng, positions, np.array([2]))
    check_node("com.microsoft.RotaryEmbedding", [x, positions, *tables], fed=(0, 1), **attrs)


@pytest.mark.parametrize("position", [-1, 4, 2**40])
def test_a_position_outside_the_tables_is_refused(position):
    table = np.ones((4, 2), np.float32)
    with pytest.raises(Invalid, match="out of range"):
        run_op("rotary_embedding", np.ones((1, 1, 1, 4), "f"), table, table, np.array([[position]]))


def padding_mask(rng, batch, queries, keys):
    """Each form, with at least the first key kept."""
    lengths = rng.integers(1, keys + 1, batch)
    kept = np.logical_or(rng.random((batch, queries, keys)) > 0.3, np.arange(keys) == 0)
    return pick(rng, lengths, kept[:, 0], kept).astype(np.int32)


@seeded(20)
def test_microsoft_attention(rng, each_way):
    batch, heads, length, size, width, past = sizes(rng, 6)
    past = pick(rng, 0, past)
    widths = [heads * size] * 2 + [heads * (size if past else pick(rng, size, 5))]
    bounds = np.array([past + length] * batch + [min(past, 1)] * batch, np.int32)
    mask = pick(rng, None, bounds, padding_mask(rng, batch, length, past + length))
    cache = normal(rng, 2, batch, heads, past, size) if past else None
    bias = pick(rng, None, normal(rng, pick(rng, 1, batch), heads, length, length))
    tensors = [normal(rng, batch, length, width), normal(rng, width, sum(widths))]
    check_node(
        "com.microsoft.Attention",
        [*tensors, normal(rng, sum(widths)), mask, cache, None if past else bias],
        fed=(0, 4) if mask is bounds else (0, 3, 4),
        outputs=("y", "present") if past else ("y",),
        num_heads=heads,
        qkv_hidden_sizes=widths,
        unidirectional=pick(rng, 0, 1) if mask is None else 0,
        scale=pick(rng, None, 0.2),
        mask_filter_value=pick(rng, None, -3.4e38),
    )


@seeded(20)
def test_multi_head_attention(rng):
    batch, heads, queries, keys, size, past = sizes(rng, 6)
    past, keys = pick(rng, 0, past), pick(rng, keys, queries)
    tensors = [normal(rng, batch, length, heads * size) for length in (queries, keys, keys)]
    if not past and rng.integers(2):
        tensors[1:] = [normal(rng, batch, heads, keys, size) for _ in range(2)]
    check_node(
        "com.microsoft.MultiHeadAttention",
        [
            *tensors,
            pick(rng, None, normal(rng, 3 * heads * size)),
            pick(rng, None, padding_mask(rng, batch, queries, past + keys)),
            pick(rng, None, normal(rng, batch, pick(rng, 1, heads), queries, past + keys)),
            *(normal(rng, batch, heads, past, size) if past else None for _ in range(2)),
        ],
        fed=(0, 1, 2, 5, 6, 7),
        outputs=CACHED if past else ("y",),
        num_heads=heads,
        unidirectional=pick(rng, 0, 1) if queries in (1, keys) else 0,
    )


@seeded(20)
def test_group_query_attention(rng, each_way):
    batch, kv_heads, share, length, past = sizes(rng, 5)
    heads, size, past = kv_heads * share, 16, pick(rng, 0, past, past)
    # After the prompt, ONNX Runtime takes several samples or several tokens, but not both.
    batch, length = pick(rng, (1, length), (batch, 1)) if past else (batch, length)
    total = past + length
    last = np.array([total - 1, *rng.integers(length - 1, total, batch - 1)], np.int32)
    tensors = [normal(rng, batch, length, count * size) for count in (heads, kv_heads, kv_heads)]
    tensors = pick(rng, tensors, [np.concatenate(tensors, 2), None, None])
    rotary = pick(rng, 0, 1)
    check_node(
        "com.microsoft.GroupQueryAttention",
        [
            *tensors,
            *(normal(rng, batch, kv_heads, past, size) for _ in range(2)),
            last,
            np.int32(total),
            *(normal(rng, 12, size // 2) if rotary else None for _ in range(2)),
            pick(rng, None, rng.integers(0, 12, (batch, length))) if rotary and past else None,
            pick(rng, None, normal(rng, batch, 1, length, total)),
            pick(rng, None, None, normal(rng, heads)),
        ],
        fed=range(6),
        outputs=CACHED,
        num_heads=heads,
        kv_num_heads=kv_heads,
        do_rotary=rotary,
        rotary_interleaved=pick(rng, 0, 1),
        local_window_size=pick(rng, -1, 2),
        softcap=pick(rng, 0.0, 0.0, 2.0),
        smooth_softmax=pick(rng, None, 0, 1),
    )


def decoder_step(last, total, held):
    token, cache = np.ones((1, 1, 8), np.float32), np.full((1, 1, held, 8), 3, np.float32)
    tensors = [token, token, token, cache, cache, np.int32([last]), np.int32(total)]
    options = {"fed": range(7), "outputs": CACHED, "num_heads": 1, "kv_num_heads": 1}
    return run_node("com.microsoft.GroupQueryAttention", tensors, **options)


def test_a_cache_with_room_to_spare_keeps_its_size():
    _, key, _ = decoder_step(last=2, total=3, held=5)
    assert key[0, 0, :, 0].tolist() == [3, 3, 1, 0, 0]


@pytest.mark.parametrize(("last", "total"), [(-1, 3), (3, 3), (2**31 - 1, 3), (2, 2**30), (0, 0)])
def test_lengths_that_do_not_fit_the_cache_are_refused(last, total):
    with pytest.raises(Invalid, match="total_sequence_length"):
        decoder_step(last, total, held=2)


def test_a_broadcast_query_in_halves():
    rng = np.random.default_rng(0)
    inputs = {
        name: normal(rng, batch, 2, 5, 64).astype(np.float16)
        for name, batch in (("q", 1), ("k", 3), ("v", 3))
    }
    steps = [
        {"op": "expand", "inputs": ["q"], "attrs": {"shape": [3, 2, 5, 64]}},
        {"op": "attention", "inputs": ["_", "k", "v"]},
    ]
    q, k, v = (array.astype(np.float64) for array in inputs.values())
    weights = np.exp(q @ k.swapaxes(2, 3) / 8)
    expected = weights / weights.sum(3, keepdims=True) @ v
    np.testing.assert_allclose(run_pipeline(inputs, steps)["output"], expected, atol=2e-3)
