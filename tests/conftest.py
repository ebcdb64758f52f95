"""One running Strop for the whole session. Tests share it, and keep apart by giving each agent a name of its own."""

import gc
import signal
import uuid

import pytest
from temporalio.client import Client

from strop.client.api import Api
from tests.helpers.agents import Agent, router
from tests.helpers.services import Services
from tests.helpers.stack import Stack

# A shell starts a background job with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # Collecting the tests makes many objects and little garbage.


def pytest_collection_finish():
    """What is loaded by now lives for good, so it need not be searched for garbage."""
    gc.freeze()


@pytest.fixture(scope="session")
def services():
    with Services() as running:
        yield running


@pytest.fixture(scope="session")
def stack(tmp_path_factory, services):
    with Stack(tmp_path_factory.mktemp("home"), services.variables) as running:
        yield running


@pytest.fixture
def new_database(stack):
    """Makes an empty database on the stack's PostgreSQL, and gives its address."""
    made = []

    def make():
        made.append(f"test_{uuid.uuid4().hex}")
        stack.sql(f"create database {made[-1]}")
        return stack.database_url.replace("/postgres?", f"/{made[-1]}?")

    yield make
    for name in made:
        stack.sql(f"drop database {name} with (force)")


@pytest.fixture
def api(stack):
    with Api(stack.url, stack.token) as client:
        yield client


@pytest.fixture
async def temporal(stack):
    """A client as any Temporal user would make it, with the default data converter."""
    return await Client.connect(stack.temporal_address)


@pytest.fixture
def register(api):
    """Register a new router. Takes the arguments of `tests.helpers.agents.router`."""
    return lambda *files, **manifest: Agent.register(api, router(*files, **manifest))
