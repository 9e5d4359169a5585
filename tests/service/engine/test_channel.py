import os

import numpy as np
import pytest

from opmill.engine.channel import Codec
from opmill.engine.shared_memory import anonymous_file
from opmill.engine.turns import Turns
from opmill_ops.dtypes import DTYPES

ARENA = 1 << 20


@pytest.fixture
def ends():
    arenas = [anonymous_file(ARENA) for _ in range(2)]
    yield Codec(arenas), Codec(arenas[::-1])
    for arena in arenas:
        os.close(arena)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_arrays_cross_unchanged(ends, dtype):
    near, far = ends
    large = (np.arange(60_000) % 2).astype(dtype).reshape(200, 300)
    arrays = [large, large.T, large[:3, ::100], large[0, 1, ...], large[:0]]
    [(_, received)] = far.decode(near.encode([(1, arrays)]))
    for sent, got in zip(arrays, received, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (dtype, sent.shape, sent.tobytes())
        assert got.flags.c_contiguous


def test_frames_may_arrive_in_any_pieces(ends):
    near, far = ends
    data = near.encode([(1, "a"), (2, np.ones(20_000))]) + near.encode([(3, "c")])
    messages = [m for start in range(0, len(data), 7) for m in far.decode(data[start : start + 7])]
    assert [call_id for call_id, _ in messages] == [1, 2, 3]
    assert messages[1][1].sum() == 20_000


def test_blocks_are_reused_only_when_no_view_of_them_is_left(ends):
    near, far = ends

    def send(value):
        frame = near.encode([(1, np.full(ARENA // 3, value, np.uint8))])
        [(_, array)] = far.decode(frame)
        return len(frame) < 1000, array

    kept = send(1)[1].reshape(1, -1)[:, ::2].view(np.int8)
    for value in range(2, 12):
        near.decode(far.encode([]))
        shared, array = send(value)
        assert shared
        assert (array == value).all()
        del array
    assert (kept == 1).all()


def test_a_full_arena_falls_back_to_the_socket(ends):
    near, far = ends
    arrays = [np.full(ARENA // 3, value, np.uint8) for value in range(5)]
    arrays.append(np.arange(ARENA // 3).astype(np.uint8)[::-1])
    [(_, received)] = far.decode(near.encode([(1, arrays)]))
    np.testing.assert_array_equal(received, arrays)


def test_lanes_and_kinds_take_turns():
    queue = Turns()
    for item in ("a1", "a2", "a3", "a4", "A1", "b1", "b2", "b3"):
        queue.put(item, lane=item[0].lower(), kind=item[0])
    queue.discard("b2")
    turns = [queue.take(lambda oldest, waiting: 2) for _ in range(5)]
    assert turns == [["a1", "a2"], ["b1", "b3"], ["A1"], ["a3", "a4"], []]
