import gc
import os

import pytest

from resilient_infer import events as event_stream
from resilient_infer.testing import Fleet

from .support.clients import KINDS, Clients
from .support.http_callers import http_callers  # noqa: F401
from .support.httpx_clients import http  # noqa: F401
from .support.native_clients import native  # noqa: F401
from .support.registries import own_registry
from .support.telemetry import sdk  # noqa: F401

# A developer's own settings must reach neither the tests nor the processes that they start.
for _name in [name for name in os.environ if name.lstrip("_").startswith("RESILIENT_INFER_")]:
    del os.environ[_name]


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):  # which keeps a test's patches in force until its monitors have stopped
    """Ports are reused, and no test should start with what another has learnt."""
    with own_registry():
        yield


@pytest.fixture
def events():
    seen = []
    unsubscribe = event_stream.subscribe(seen.append)
    yield seen
    unsubscribe()


@pytest.fixture(params=["grpc", "grpc.aio"])
def grpc_clients(request):
    with Clients(request.param) as made:
        yield made


@pytest.fixture(params=["http", "http.aio"])
def http_clients(request):
    with Clients(request.param) as made:
        yield made


@pytest.fixture
def fleet():
    with Fleet() as made:
        yield made


@pytest.fixture(params=KINDS)
def clients(request):
    """Makes clients of one kind, each with a blocking interface, and closes them."""
    with Clients(request.param) as made:
        yield made


def pytest_collection_finish():
    gc.freeze()  # or each full collection, which many tests ask for, would walk every test and module
