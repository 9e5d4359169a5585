"""Both clients against a scripted transport, with no socket and no real waiting."""

import asyncio
import json
import time
from email.utils import formatdate

import httpx
import numpy as np
import pytest

from opmill import client as opmill

URL = "http://scripted.invalid"
RESULT = {"outputs": {"y": {"dtype": "int8", "data": [1]}}, "timing": {}, "device": "cpu"}
OK = httpx.Response(200, json=RESULT)


def busy(status, retry_after):
    problem = {"status": status, "code": "busy", "detail": "Not now."}
    return httpx.Response(status, json=problem, headers={"Retry-After": retry_after})


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.extend([seconds] if seconds else [])

    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return taken


@pytest.fixture
def scripted(any_client, pauses):
    """A client whose requests meet these replies and errors in turn, and the requests."""

    def make(*script, url=URL, **options):
        requests = []

        def answer(request):
            requests.append(request)
            if isinstance(reply := script[len(requests) - 1], Exception):
                raise reply
            return httpx.Response(reply.status_code, headers=reply.headers, content=reply.content)

        return any_client(url, transport=httpx.MockTransport(answer), **options), requests

    return make


def test_it_waits_as_long_as_it_is_asked_to(scripted, pauses):
    date = formatdate(time.time() + 30, usegmt=True)
    api, requests = scripted(busy(429, "2"), busy(503, date), busy(503, "soon"), OK)
    assert api.run("m", {"x": np.zeros(1)})["y"].tolist() == [1]
    assert 2 < pauses[0] <= 2.1
    assert 25 < pauses[1] <= 30.2
    assert 0.2 <= pauses[2] <= 0.4
    assert len({request.content for request in requests}) == 1
    assert "base64" in json.loads(requests[0].content)["inputs"]["x"]


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ([busy(429, "1")] * 3, opmill.Overloaded),
        ([busy(503, "3600")], opmill.Unavailable),
        ([busy(504, "1")], opmill.DeadlineExceeded),
        ([busy(500, "1")], opmill.OpmillError),
        ([busy(401, "1")], opmill.Unauthorized),
        ([httpx.Response(413, text="<html>from a proxy</html>")], opmill.LimitExceeded),
        ([httpx.Response(302)], opmill.OpmillError),
        ([httpx.Response(200, text="<html>")], opmill.Unreadable),
        ([httpx.ConnectError("refused")] * 3, opmill.Unreachable),
        ([httpx.ReadTimeout("")], opmill.Unreachable),
    ],
)
def test_when_it_gives_up(scripted, script, error):
    api, requests = scripted(*script, retries=2)
    with pytest.raises(opmill.OpmillError) as caught:
        api.run("m")
    assert type(caught.value) is error
    assert len(requests) == len(script)


def test_a_dropped_run_is_sent_again_but_not_a_dropped_change(scripted, tmp_path):
    dropped = [httpx.RemoteProtocolError("closed"), httpx.ReadError("reset")]
    dropped += [httpx.Response(500, text="A replica died."), httpx.Response(502)]
    assert scripted(*dropped, OK)[0].run("m").device == "cpu"
    assert (
        len(list(scripted(*dropped, httpx.Response(200, text=f"{OK.text}\n"))[0].stream([]))) == 1
    )
    (file := tmp_path / "m.onnx").write_bytes(b"weights")
    with pytest.raises(opmill.Unreachable):
        scripted(*dropped)[0].push("m", file)
    with pytest.raises(opmill.OpmillError, match="502 Bad Gateway"):
        scripted(httpx.Response(502))[0].delete("m")
    api, requests = scripted(httpx.ConnectError("refused"), busy(503, "1"), OK)
    api.push("m", file, precision="int8")
    assert [(r.content, r.url.query) for r in requests] == [(b"weights", b"precision=int8")] * 3


def test_the_url_and_key_as_people_set_them(scripted, monkeypatch):
    monkeypatch.setenv("OPMILL_URL", " scripted.invalid:81/behind/ ")
    monkeypatch.setenv("OPMILL_API_KEY", "clé\n")
    api, requests = scripted(OK, url=None)
    api.run("m")
    assert requests[0].url == "http://scripted.invalid:81/behind/v1/models/m/run"
    assert requests[0].headers["authorization"] == "Bearer clé"
    for url in ("ftp://scripted.invalid", "http://", "scripted.invalid:99999", "a:b"):
        with pytest.raises(opmill.Invalid, match="not a server's URL"):
            scripted(url=url)
