import pytest

from tests.robustness.service import capped_service


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Limits so small that hostile sizes meet them long before they meet the cap on memory."""
    with capped_service(
        tmp_path_factory.mktemp("capped"),
        max_run_bytes="16MiB",
        max_run_seconds=3,
        max_load_seconds=20,
        max_nodes=5000,
        max_plans=64,
        max_reply_bytes="32MiB",
    ) as started:
        yield started
