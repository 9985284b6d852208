import contextlib

import pytest

from ..support import triton
from ..support.installing import install


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    installation = install("triton")

    @contextlib.contextmanager
    def launched(names, models, beside=None, flags=()):
        folder = tmp_path_factory.mktemp("triton")
        with contextlib.ExitStack() as stack:
            made = [triton.Triton(installation, folder, name, models, beside, flags=flags) for name in names]
            for replica in made:
                stack.callback(replica.close)
            yield made

    return launched


@pytest.fixture(scope="module")
def _servers(launch):
    """Three with the sleepy model. A module that needs others overrides this."""
    with launch("abc", ["sleepy"]) as made:
        yield made


@pytest.fixture
def replicas(_servers):
    """The module's servers, all healthy."""
    return triton.restore(_servers)
