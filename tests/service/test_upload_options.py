"""What docs/models.md shows is what a server does."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.models.samples import SENTENCES, tokenizer
from tests.models.zoo import ZOO
from tests.service.wire import model_file, ok, refused

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
_, PIPELINE = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)


def reference_vectors(sentences):
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("The reference model needs a download.")
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model.encode(sentences)


def test_the_saved_pipeline_gives_sentence_transformers_vectors(client):
    sentences, path = list(SENTENCES[:4]), ZOO["minilm"].path
    wanted = reference_vectors(sentences)
    ok(client.put("/v1/models/minilm", content=path.read_bytes(), timeout=120))
    saved = ok(client.put("/v1/models/embed?pad=tokens", content=PIPELINE, timeout=120))
    assert saved["pad"]["buckets"][-1] == 512
    splitter = tokenizer(path.parent)
    splitter.enable_padding()
    encoded = splitter.encode_batch(sentences)
    inputs = {
        "input_ids": [each.ids for each in encoded],
        "attention_mask": [each.attention_mask for each in encoded],
        "token_type_ids": [each.type_ids for each in encoded],
    }
    reply = ok(client.post("/v1/models/embed/run", json={"inputs": inputs}))
    np.testing.assert_allclose(reply["outputs"]["embedding"]["data"], wanted, atol=1e-5)


def test_options_apply_to_runs_and_show_in_the_description(client):
    graph = "(float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {0.1, 1}> { y = MatMul(x, w) }"
    url = "/v1/models/halved"
    described = ok(client.put(f"{url}?precision=float16&pad=n", content=model_file(graph)))
    assert described["precision"]["layers"] == 1
    assert described["pad"]["trimmed_axes"] == {"y": [0]}
    y = ok(client.post(f"{url}/run", json={"inputs": {"x": [[1, 0], [0, 3]]}}))["outputs"]["y"]
    assert y["dtype"] == "float32"
    assert np.float32(y["data"]).tolist() == [[np.float16(0.1)], [3]]


def test_a_refused_option_stores_nothing(client):
    graph = "(float[n] x) => (float[n] y) { y = Softmax(x) }"
    response = client.put("/v1/models/unpadded?pad=n", content=model_file(graph))
    assert "changes output 'y'" in refused(response, 422, "invalid_option")["detail"]
    refused(client.get("/v1/models/unpadded"), 404)
