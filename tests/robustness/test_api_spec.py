"""schemathesis: requests made from the OpenAPI document, within its schemas and outside them."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from tests.robustness import scale
from tests.service.wire import SAVED_RELU, spec

pytestmark = scale.unhurried

# A request may fit the schema and still be wrong, so a refusal is never a failure.
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
SCHEMA = schemathesis.openapi.from_dict(spec())
OPERATIONS = [result.ok() for result in SCHEMA.get_all_operations()]
# Calls with a body have far more to explore.
SHARES = {operation.label: 8 if operation.body else 1 for operation in OPERATIONS}


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
def test_no_request_gets_a_500_or_an_undocumented_reply(service, operation):
    statuses = Counter()
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    count = -(-scale.API_CALLS * SHARES[operation.label] // sum(SHARES.values()))
    service.send("PUT", "/v1/models/stored", SAVED_RELU)

    @seed(scale.SEED)
    @settings(max_examples=count)
    @given(st.one_of(modes), st.booleans())
    def each(case, is_stored):
        if is_stored and "/models/{name}" in operation.path:
            case.path_parameters["name"] = "stored"
        response = case.call(base_url=service.server.url, proxies={"all": None, "http": None})
        statuses[response.status_code] += 1
        is_own_timeout = response.status_code == 504 and "its timeout" in response.text
        assert response.status_code < 500 or is_own_timeout, response.text
        case.validate_response(response, checks=CHECKS)

    each()
    print(f"\n{statuses.total()} calls of {operation.label}: {dict(statuses)}")
