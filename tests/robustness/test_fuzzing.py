"""Random pipelines and mutated ONNX files, through a real server."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.robustness import oracles, scale
from tests.robustness.answers import Refusal
from tests.robustness.corpus import random_sample
from tests.robustness.draw import Draw
from tests.robustness.mutations import mutated_file
from tests.robustness.pipelines import STEP_OPS, random_pipeline
from tests.robustness.ways import check_pipeline, run_in_every_way

pytestmark = [scale.unhurried, pytest.mark.parametrize("part", range(scale.PARTS))]

PRECISIONS = ("float16", "bfloat16", "int8", "int4")
# Cases in which rounding alone decides the answer, so that two right ways to run them differ.
ILL_CONDITIONED = {11505883747158261652: "the square root of the mean of centered values"}


def fuzz(check, count, part):
    """Count what `check(draw)` returns. A failure doesn't end the run, and names its seed."""
    outcomes, failures = Counter(), []

    @seed(scale.SEED * scale.PARTS + part)
    @settings(max_examples=count)
    @given(st.binary(min_size=8, max_size=8).map(int.from_bytes))
    def each(key):
        try:
            outcomes["ill-conditioned" if key in ILL_CONDITIONED else check(Draw(key))] += 1
        except Exception as error:
            failures.append(f"Draw({key}): {type(error).__name__}: {error}")
            print(failures[-1], flush=True)
        if (done := outcomes.total() + len(failures)) % 1000 == 0:
            print(f"{done} so far: {dict(outcomes)}", flush=True)

    with np.printoptions(threshold=50):
        each()
    print(f"\n{outcomes.total() + len(failures)} cases: {dict(outcomes)}")
    assert not failures, "\n".join(failures)
    return outcomes


def test_random_pipelines(service, part):
    def check(draw):
        answer = check_pipeline(service, draw, random_pipeline(draw, draw.choice(STEP_OPS)))
        return answer.status if isinstance(answer, Refusal) else "answered"

    outcomes = fuzz(check, scale.PIPELINES, part)
    print(dict(service.statuses))
    assert outcomes["answered"] > scale.PIPELINES * 0.4
    assert service.statuses["batched"] > outcomes["answered"]


def test_mutated_onnx_files(service, part):
    def check(draw):
        sample = random_sample(draw)
        content = mutated_file(draw, sample)
        options = {"precision": draw.choice(PRECISIONS)} if draw.chance(0.1) else {}
        with service.uploaded(content, **options) as model:
            if isinstance(model, Refusal):
                return "refused at upload"
            answer = run_in_every_way(service, draw, model | {"seed": 1}, sample.inputs)
        if isinstance(answer, Refusal):
            return "refused at run"
        if options or draw.was_extreme or any(word in content for word in oracles.RANDOM_OPS):
            return "answered"
        return judge.verdict(content, sample.inputs, answer)

    with closing(oracles.Oracles()) as judge:
        outcomes = fuzz(check, scale.ONNX_FILES, part)
    print(dict(service.statuses))
    # That the mutations leave something to compare: a quarter on average, ±4% in a quick run.
    assert outcomes["as ONNX Runtime"] > scale.ONNX_FILES * 0.12
