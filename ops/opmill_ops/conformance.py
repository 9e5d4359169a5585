"""ONNX's own node tests, through the path that an upload takes."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner as OnnxRunner

from opmill_ops.device import Device
from opmill_ops.errors import OpmillError
from opmill_ops.model import prepare
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.options import ModelOptions
from opmill_ops.runner import Job, Runner

Way = Literal["uncompiled", "compiled", "batched"]

KNOWN_FAILURES = Path(__file__).with_name("conformance_failures.txt")
_GPU_ONLY = "A GPU may fail"
# A key is compiled when it comes a second time, and batched from then on.
_WAYS: dict[Way, int] = {"uncompiled": 1, "compiled": 1, "batched": 3}


def load_cases() -> list[TestCase]:
    # The expected values are computed here, with overflows on purpose.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return load_model_tests(kind="node")


def known_failures() -> dict[str, str]:
    """The reason for each case that passes on no device."""
    return {name: why for name, why in _listed().items() if not why.startswith(_GPU_ONLY)}


def possible_failures(device: Device) -> set[str]:
    """The cases that a GPU passes or fails by how it rounds."""
    return _listed().keys() - known_failures().keys() if device == "gpu" else set()


@cache
def _listed() -> dict[str, str]:
    """In the file, a reason heads its cases."""
    reasons, reason = {}, ""
    for line in KNOWN_FAILURES.read_text().splitlines():
        if line.startswith("# "):
            reason = line[2:]
        elif line:
            reasons[line] = reason
    return reasons


def check_case(case: TestCase, runner: Runner, device: Device) -> str | None:
    """Why the case fails, uncompiled, compiled or in a batch; None if it passes in all three."""
    try:
        for way, actual, expected in run_case(case, runner, device):
            try:
                OnnxRunner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
            except (AssertionError, TypeError, ValueError) as mismatch:
                return f"{way}: {' '.join(str(mismatch).split())[:400]}"
    except OpmillError as error:
        return error.detail
    return None


def run_case(case: TestCase, runner: Runner, device: Device) -> Iterator[tuple[Way, Any, Any]]:
    """Each way of running the case, with its actual and expected outputs."""
    assert case.model is not None and case.data_sets is not None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(case.model.SerializeToString())
        graph = prepare(import_onnx(path, runner.limits), ModelOptions(), runner).graph
    names = [port.name for port in graph.inputs]
    for given, wanted in case.data_sets:
        inputs = dict(zip(names, map(host_value, given), strict=False))
        expected = [host_value(value) for value in wanted]
        for way, count in _WAYS.items():
            for result in runner.launch(
                [Job(graph, inputs, device) for _ in range(count)]
            ).finish():
                if isinstance(result, OpmillError):
                    raise result
                yield way, [result.outputs[port.name] for port in graph.outputs], expected


def host_value(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [host_value(item) for item in value]
    return None if value is None else np.asarray(value)
