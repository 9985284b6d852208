import contextlib
import time

import pytest

from resilient_infer._runtime import registry


@contextlib.contextmanager
def own_registry():
    """Clients made in here start with nothing learnt, and leave nothing behind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "current", fresh := registry.Registry())
        try:
            yield
        finally:
            for runtime in fresh.runtimes():  # or its last probes would show up among later events
                runtime.stop(time.monotonic() + 10)
