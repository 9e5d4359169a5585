from contextlib import ExitStack

import pytest

from tests.service.server import running_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings for all tests: give your models names of their own."""
    with running_server(tmp_path_factory.mktemp("server")) as started:
        yield started


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """`start_server(**settings)` gives a server of your own, which stops with the test module."""
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(
            running_server(tmp_path_factory.mktemp("server"), **settings)
        )
