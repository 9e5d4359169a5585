"""Quantized tensors over HTTP, by way of the examples in their manual."""

import json
import re
from pathlib import Path

import pytest

from tests.service.wire import ok

PAGE = (Path(__file__).parents[2] / "docs" / "quantization.md").read_text()
QUANTIZE, PACK = map(json.loads, re.findall(r"-d '(.*?)'", PAGE, re.DOTALL))
(SHOWN,) = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))


def output(client, request):
    return ok(client.post("/v1/run", json=request))["outputs"]["output"]


def test_a_quantized_tensor_goes_out_and_comes_back(client):
    assert output(client, QUANTIZE) == SHOWN
    restored = output(client, {"inputs": {"q": SHOWN}, "steps": ["transpose", "dequantize"]})
    assert restored["data"] == QUANTIZE["inputs"]["x"]


def test_packed_weights_multiply(client):
    assert output(client, PACK)["data"] == [pytest.approx([64, 64])]
