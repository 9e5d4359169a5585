import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from opmill.engine.facade import Engine
from opmill.engine.supervisor import Supervisor
from opmill.settings import Settings


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def supervise(tmp_path_factory):
    """Starts an engine (see faulty.py) on a fresh store; gives its settings and address."""

    @contextmanager
    def start(**overrides):
        settings = Settings(**{"models_dir": tmp_path_factory.mktemp("store"), **overrides})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
            with Supervisor(settings, "tests.service.engine.faulty:main") as supervisor:
                yield settings, supervisor.address

    return start


@pytest.fixture(scope="module")
def running(supervise):
    with supervise() as settings_and_address:
        yield settings_and_address


@pytest.fixture
def front_end(running):
    """Makes front ends, perhaps with limits of their own, for the module's engine."""
    settings, address = running
    yield lambda **overrides: Engine(settings.model_copy(update=overrides), address)
    for model in settings.models_dir.iterdir():
        shutil.rmtree(model)


@pytest.fixture
async def engine(front_end):
    async with front_end() as engine:
        yield engine
