"""Metrics, request ids and logs."""

import asyncio
import json
import logging

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from opmill.engine.messages import Statistics
from opmill.logs import TextFormatter
from opmill.metrics import MAX_MODEL_LABELS, Metrics
from tests.service.server import wait_until
from tests.service.wire import RELU, SAVED_RELU, ok, refused

NO_STATISTICS = Statistics(*[0] * len(Statistics._fields))


@pytest.fixture(scope="module")
def pair(start_server):
    return start_server(workers=2, access_log=True, log_format="json")


def samples(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"opmill_{name}" and sample.labels.items() >= labels.items()
    ]


def total(text, name, **labels):
    return sum(sample.value for sample in samples(text, name, **labels))


def test_metrics_add_up_over_front_ends_and_never_fall(pair):
    ok(pair.client.put("/v1/models/counted", json=SAVED_RELU))
    seen = []

    def scrape():
        text = client.get("/metrics").text
        seen.append(total(text, "phase_duration_seconds_count", model="counted", phase="execute"))
        return text

    # Each request takes a new connection, which either front end may accept.
    with httpx.Client(base_url=pair.url, headers={"Connection": "close"}) as client:
        for _ in range(20):
            ok(client.post("/v1/models/counted/run", json={"inputs": {"x": 1}}))
            scrape()
        wait_until(lambda: scrape() and seen[-1] == 20)
        text = scrape()
    assert seen == sorted(seen)
    assert total(text, "batch_size_bucket", model="counted", le="1.0") == 20
    assert total(text, "engine_runs_total") >= 20
    assert total(text, "plan_cache_hits_total") > 0
    assert [sample.value for sample in samples(text, "engine_restarts_total")] == [0]


def test_front_ends_share_one_folder(tmp_path):
    async def share_once(metrics):
        sharing = asyncio.create_task(metrics.share(tmp_path))
        await asyncio.sleep(0)
        sharing.cancel()

    front_ends = Metrics(), Metrics()
    for metrics, ms in zip(front_ends, (1, 3000), strict=True):
        metrics.observe_run("m", {"queue_ms": ms}, 1)
        asyncio.run(share_once(metrics))
    for metrics in front_ends:
        text = metrics.render(NO_STATISTICS, ready=True).decode()
        assert total(text, "phase_duration_seconds_sum", phase="queue") == 3.001
        assert total(text, "phase_duration_seconds_bucket", le="0.001") == 1
        assert total(text, "phase_duration_seconds_bucket", le="5.0") == 2


def test_clients_can_not_invent_labels(client):
    client.get("/invented")
    client.post("/v1/models/invented/run", json={})
    client.request("PATCH", "/v1/run")
    text = client.get("/metrics").text
    assert "invented" not in text
    assert "PATCH" not in text
    route = "/v1/models/{name}/run"
    assert total(text, "request_duration_seconds_count", route=route, status="404") >= 1


def test_model_labels_are_bounded():
    metrics = Metrics()
    for number in range(MAX_MODEL_LABELS + 5):
        metrics.observe_run(f"m{number}", {}, 1)
    text = metrics.render(NO_STATISTICS, ready=True).decode()
    assert len(samples(text, "batch_size_count")) == MAX_MODEL_LABELS + 1
    assert total(text, "batch_size_count", model="(other)") == 5


def test_request_ids_are_kept_if_plain_and_otherwise_made(client):
    def id_for(sent):
        reply = client.post("/v1/run", json=RELU, headers={"X-Request-ID": sent})
        return reply.headers["x-request-id"]

    assert id_for("job-7") == "job-7"
    made = {id_for(sent) for sent in ("", "<b> c", "x" * 200)}
    assert len(made) == 3
    assert all(request_id.isalnum() and len(request_id) < 40 for request_id in made)


def test_the_json_log_has_a_line_for_each_request(pair):
    response = pair.client.get("/v1/ops/a%0Ab", headers={"X-Request-ID": "logged"})
    refused(response, 404)
    wait_until(lambda: "logged" in pair.log.read_text())
    lines = [json.loads(line) for line in pair.log.read_text().splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == "logged"]
    assert (line["method"], line["path"], line["status"]) == ("GET", "/v1/ops/a\nb", 404)


def test_a_client_can_not_forge_a_line_of_the_text_log():
    record = logging.makeLogRecord({"msg": "a\nb", "fields": {"path": "/x status=200\n"}})
    assert TextFormatter().format(record).endswith(r'"a\nb" path="/x status=200\n"')


def test_wrong_paths_and_methods_are_problems_too(client):
    assert "'/v1/models'" in client.get("/v1/model").json()["detail"]
    response = client.post("/v1/models/m")
    assert (response.status_code, response.headers["allow"]) == (405, "DELETE, GET, PUT")
    assert response.headers["content-type"] == "application/problem+json"
    assert list(client.get("/v2/nothing").json()) == ["error"]
