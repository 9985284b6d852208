"""Lets a test skip a long wait, by putting the package's clock forward."""

import sys
import time

from .waiting import wait_until

READINGS = 50  # enough for the background work to have looked at every call several times


class SkippingClock:
    def __init__(self, monkeypatch):
        self._skipped, self._readings = 0.0, 0
        for name, module in list(sys.modules.items()):
            if name.startswith("resilient_infer.") and vars(module).get("monotonic") is time.monotonic:
                monkeypatch.setattr(module, "monotonic", self._read)

    def _read(self):
        self._readings += 1
        return time.monotonic() + self._skipped

    def skip(self, seconds, call):
        """Returns once the client has acted on the new time, or `call`, a future, has ended."""
        self._skipped += seconds
        enough = self._readings + READINGS
        wait_until(lambda: call.done() or self._readings >= enough, "the client has seen the new time")
