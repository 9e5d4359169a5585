import httpx
import pytest
from starlette.responses import Response

from opmill.settings import Settings
from opmill.web.security import Guard
from tests.service.wire import RELU, SAVED_RELU, ok, refused, spec

FRIEND = "https://friend.example"
PUBLIC = ["/health/live", "/health/ready", "/docs", "/docs/swagger-ui.css", "/openapi.json"]


@pytest.fixture(scope="module")
def keyed(start_server):
    return start_server(
        api_key="full-secret",
        run_key="run-secret",
        cors_origins=FRIEND,
        access_log=True,
        log_level="debug",
    )


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def guarded_endpoints():
    return [
        (method, path.replace("{name}", "m"))
        for path, operations in spec()["paths"].items()
        for method in operations
        if path.startswith(("/v1", "/metrics"))
    ]


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer full-secre", "Basic full-secret"])
def test_all_but_health_and_docs_need_the_key(keyed, authorization):
    headers = {"Authorization": authorization}
    for method, path in guarded_endpoints():
        refused(keyed.client.request(method, path, headers=headers), 401)
    for path in PUBLIC:
        assert keyed.client.get(path, headers=headers).status_code == 200
    for path in ("/docs/..%2Fv1%2Fmodels", "/health/live/%2E%2E/%2E%2E/metrics", "/v2/models/m"):
        assert keyed.client.get(path, headers=headers).status_code == 401


def test_the_run_key_runs_models_but_does_not_change_them(keyed):
    client, runner = keyed.client, bearer("run-secret")
    ok(client.put("/v1/models/m", json=SAVED_RELU))
    refused(client.put("/v1/models/m", json=SAVED_RELU, headers=runner), 403, "read_only_key")
    refused(client.delete("/v1/models/m", headers=runner), 403, "read_only_key")
    load = client.post("/v2/repository/models/m/load", headers=runner)
    assert (load.status_code, list(load.json())) == (403, ["error"])
    assert ok(client.get("/v1/models/m", headers=runner))["versions"] == [1]
    ok(client.post("/v1/models/m/run", json={"inputs": {"x": 1}}, headers=runner))


def test_keys_stay_out_of_logs_and_replies(keyed):
    replies = [
        keyed.client.get("/v1/device"),
        keyed.client.get("/v1/ops?key=full-secret", headers=bearer("wrong-secret")),
        keyed.client.get("/metrics"),
    ]
    assert "/v1/ops" in keyed.log.read_text()
    assert "secret" not in keyed.log.read_text() + "".join(reply.text for reply in replies)


def test_cors_lets_in_only_the_listed_origins(keyed):
    def preflight(origin):
        asks = {"Origin": origin, "Access-Control-Request-Method": "PUT", "Authorization": ""}
        return keyed.client.options("/v1/models/m", headers=asks).headers

    assert preflight(FRIEND)["access-control-allow-origin"] == FRIEND
    assert "access-control-allow-origin" not in preflight("https://stranger.example")
    denied = keyed.client.post("/v1/run", json=RELU, headers={"Origin": FRIEND} | bearer("no"))
    assert denied.headers["access-control-allow-origin"] == FRIEND


def test_with_no_key_a_web_page_can_call_nothing(server):
    client = server.client
    for method, path in guarded_endpoints():
        refused(client.request(method, path, headers={"Origin": FRIEND}), 403, "foreign_origin")
        refused(client.request(method, path, headers={"Host": "a.example"}), 403, "foreign_host")
    ok(client.post("/v1/run", json=RELU, headers={"Origin": server.url}))


OPEN = {"host": "0.0.0.0", "allow_no_key": True}


@pytest.mark.parametrize(
    ("settings", "host", "origin", "status"),
    [
        ({}, "LocalHost:8000", None, 200),
        ({}, "[::1]:8000", "http://[::1]:8000", 200),
        ({}, "localhost:8000", "http://localhost:3000", 403),
        ({}, "localhost", "null", 403),
        ({}, "localhost.a.example", None, 403),
        ({}, "127.0.0.1.a.example", None, 403),
        ({}, "a.example", "http://a.example", 403),
        ({}, "192.0.2.1", None, 403),
        (OPEN, "192.0.2.1:8000", None, 200),
        (OPEN, "a.example", None, 403),
        ({"allowed_hosts": "A.example"}, "a.example:80", None, 200),
        ({"allowed_hosts": "*"}, "a.example", FRIEND, 403),
        ({"cors_origins": FRIEND + "/"}, "localhost", FRIEND, 200),
    ],
)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_which_sites_are_foreign(anyio_backend, settings, host, origin, status):
    guard = httpx.ASGITransport(Guard(Response(), Settings(**settings)))
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    async with httpx.AsyncClient(transport=guard) as client:
        assert (await client.get("http://localhost/v1/ops", headers=headers)).status_code == status
