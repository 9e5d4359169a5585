"""ONNX's node tests, each uncompiled, compiled and in a batch."""

import random
import shutil

import pytest

from opmill_ops import conformance, fusion, plan
from opmill_ops.runner import Runner
from tests.conformance.cases import cases, passing_cases, shard_of
from tests.metal import MetalCheck
from tests.support import DEVICE, LIMITS

SHARDS = 96


@pytest.mark.parametrize("shard", range(SHARDS))
def test_exactly_the_listed_cases_fail(shard):
    runner, listed = Runner(LIMITS), conformance.known_failures()
    uncertain, wrong = conformance.possible_failures(DEVICE), {}
    for case in shard_of(cases(), shard, SHARDS):
        failure = conformance.check_case(case, runner, DEVICE)
        if (failure is None) == (case.name in listed) and case.name not in uncertain:
            wrong[case.name] = failure or "passes, but is listed"
    assert not wrong, "\n".join(f"{name}: {reason}" for name, reason in wrong.items())


def test_the_list_names_real_cases_with_reasons_and_leaves_the_target_met():
    listed = conformance.known_failures()
    assert listed.keys() | conformance.possible_failures("gpu") <= {case.name for case in cases()}
    assert all(listed.values())
    assert len(cases()) - len(listed) >= 2100


@pytest.mark.skipif(DEVICE == "gpu", reason="a GPU fuses the kernels of every case")
@pytest.mark.skipif(not shutil.which("g++"), reason="MLX fuses CPU kernels with g++")
def test_a_sample_passes_with_fused_kernels(monkeypatch):
    monkeypatch.setattr(plan, "fusing", lambda enabled: fusion.fusing(True))
    chains = [case for case in passing_cases() if 2 < len(case.model.graph.node) < 16]
    runner = Runner(LIMITS)
    for case in random.Random(0).sample(chains, 8):
        assert conformance.check_case(case, runner, "cpu") is None, case.name


@pytest.mark.skipif(DEVICE == "gpu", reason="it stands in for a GPU")
@pytest.mark.parametrize("shard", range(4))
def test_no_plan_has_work_that_metal_refuses(shard, monkeypatch):
    check = MetalCheck(monkeypatch)
    for case in passing_cases()[shard::4]:
        assert conformance.check_case(case, check.runner, "gpu") is None, case.name
        assert not check.refusals, case.name
    assert check.primitives > 1000
