"""`precision` and `pad` over HTTP."""

import numpy as np

from tests.service.wire import model_file, ok, refused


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
