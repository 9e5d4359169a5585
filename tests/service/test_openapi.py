import pytest

from opmill import openapi
from opmill.app import create_app
from opmill_ops.registry import OPS
from tests.service.wire import SPEC_FILE, assert_fits, ok, refused, spec


def test_the_checked_in_document_is_current(client):
    is_current = SPEC_FILE.read_bytes() == openapi.render(create_app())
    assert is_current, "Run: python -m opmill.openapi > openapi/openapi.json"
    assert client.get("/openapi.json").json() == spec()


def test_it_is_valid_openapi():
    pytest.importorskip("openapi_spec_validator").validate(spec())


def test_each_op_shows_its_attributes(client):
    listed = {op["name"]: op for op in ok(client.get("/v1/ops"))["ops"]}
    assert listed.keys() == OPS.keys()
    for name, op in OPS.items():
        attrs = spec()["components"]["schemas"][f"op.{name}"]
        assert attrs["properties"].keys() == op.attrs.model_fields.keys()
    assert listed["leaky_relu"]["attrs"]["properties"]["alpha"]["default"] == 0.01
    assert ok(client.get("/v1/ops/LeakyRelu")) == listed["leaky_relu"]
    assert "'leaky_relu'" in refused(client.get("/v1/ops/leaky_rleu"), 404)["detail"]


def test_every_example_fits_its_schema_and_succeeds(client):
    tried = 0
    for path, operations in spec()["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if not content or not path.startswith("/v1"):
                continue
            names = {p["name"]: p.get("example") for p in operation.get("parameters", ())}
            for example in content["examples"].values():
                assert_fits(example["value"], content["schema"])
                response = client.request(method, path.format(**names), json=example["value"])
                assert "'error'" not in str(ok(response))
                tried += 1
    assert tried >= 9
