"""The docs page in a real browser, with nothing but the server to load from."""

import shutil

import onnx
import pytest

from tests.service.engine.support import adder
from tests.service.wire import spec

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def page(server):
    faults = []

    def keep_offline(route):
        if route.request.url.startswith(server.url):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1200, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(90_000)
        page.route("**/*", keep_offline)
        page.on("pageerror", faults.append)
        page.goto(server.url)
        page.wait_for_selector(".opblock")
        yield page
        browser.close()
    assert not faults


@pytest.fixture
def example_file(client):
    content = client.get("/docs/example.onnx").content
    return {"name": "example.onnx", "mimeType": "application/octet-stream", "buffer": content}


def press(button):
    """`click` scrolls and waits for frames, and Swagger UI is slow to draw them."""
    button.dispatch_event("click")


def try_it_out(page, operation_id, file=None, media_type=None, data_file=None):
    """The status that the page shows."""
    block = page.locator(f".opblock[id$='-{operation_id}']")
    press(block.locator(".opblock-summary-control"))
    if (button := block.locator(".try-out__btn").first).inner_text() != "Cancel":
        press(button)
    if media_type:
        block.locator(".body-param-content-type select").select_option(media_type)
    if file:
        block.locator("input[type=file]").first.set_input_files(file)
    if data_file:
        block.locator(".json-schema-form-item-add").click()
        block.locator("input[type=file]").nth(1).set_input_files(data_file)
    with page.expect_response(lambda _: True) as reply:
        press(block.locator("button.execute"))
    shown = block.locator(".live-responses-table tbody .response-col_status")
    playwright.expect(shown).to_have_text(str(reply.value.status), timeout=60_000)
    press(block.locator(".opblock-summary-control"))
    return reply.value.status


def test_every_endpoint_succeeds_as_its_example_stands(page, example_file):
    blocks = page.locator(".opblock").evaluate_all("blocks => blocks.map(block => block.id)")
    from_the_top = [block.rpartition("-")[2] for block in blocks]
    assert len(from_the_top) == sum(map(len, spec()["paths"].values()))
    statuses = {
        name: try_it_out(page, name, example_file if name == "check_model" else None)
        for name in from_the_top
    }
    assert {name: status for name, status in statuses.items() if status >= 300} == {}


@pytest.mark.parametrize("media_type", ["application/octet-stream", "multipart/form-data"])
def test_an_upload_from_the_file_picker(page, client, example_file, media_type):
    assert try_it_out(page, "put_model", example_file, media_type) == 201
    assert client.get("/v1/models/classifier").json()["kind"] == "onnx"


def test_external_data_has_a_picker_too(page, client, tmp_path):
    model, data = tmp_path / "adder.onnx", tmp_path / "adder.onnx.data"
    options = {"save_as_external_data": True, "location": data.name, "size_threshold": 0}
    onnx.save(onnx.load_from_string(adder(4)), model, **options)
    assert try_it_out(page, "put_model", model, "multipart/form-data", data) == 201
    reply = client.post("/v1/models/classifier/run", json={"inputs": {"x": [1]}}).json()
    assert [output["data"] for output in reply["outputs"].values()] == [[5]]


def test_the_ops_are_listed_with_their_attributes(page):
    page.locator(".opblock[id$='-list_ops'] .opblock-summary-control").click()
    row = page.locator("tr", has=page.locator("strong:text-is('leaky_relu')"))
    assert "alpha=0.01" in row.inner_text()
