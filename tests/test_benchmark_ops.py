import pytest

from benchmarks import ops, ops_cases, ops_peers, ops_timing
from benchmarks.library import Library
from benchmarks.timing import WrongAnswer
from opmill_ops.registry import OPS


@pytest.fixture
def library(monkeypatch):
    # Its settings are for a whole process, which other tests share.
    monkeypatch.setattr("opmill_ops.device.configure", lambda folder: None)
    return Library("test", "cpu")


def test_every_op_agrees_with_its_peer_and_is_timed(library):
    results = [ops_timing.measure(library, name, "small", seconds=0) for name in ops.op_names()]
    assert len(results) == len(OPS)
    assert sum("ratio" in figures for figures in results) > 0.9 * len(OPS)


def test_every_op_with_a_size_has_a_large_case():
    assert ops_cases.LARGE.keys() | ops_peers.PLAIN_MLX.keys() <= OPS.keys()
    for op in OPS.values():
        if op.tensors and op.name not in ops_cases.LARGE:
            shapes = [x for x in ops_cases.grown(op)[0] if isinstance(x, tuple)]
            assert set(shapes) & set(ops_cases.GROWN.values()), op


def test_a_wrong_op_is_not_timed(library, monkeypatch):
    monkeypatch.setitem(ops_peers.PLAIN_MLX, "relu", lambda x: -x)
    with pytest.raises(WrongAnswer):
        ops_timing.measure(library, "relu", "small", seconds=0)
