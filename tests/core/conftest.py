import gc

import pytest


@pytest.fixture(autouse=True)
def seldom_collected():
    """A simulation keeps every call that it has made, so collecting as it grows finds nothing, and takes long."""
    before = gc.get_threshold()
    gc.set_threshold(500_000)
    yield
    gc.set_threshold(*before)
