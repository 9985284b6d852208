"""Runs the manual's own KServe model, the file QUICK_START, on loopback and beside the others that tests need."""

import os
import runpy

import kserve
from kserve_echo import Async, Blocking, listen_on_loopback_only


class Iris(kserve.Model):
    def predict(self, payload, headers=None):
        return {"predictions": [1 for _ in payload["instances"]]}

    async def explain(self, payload, headers=None):
        return {"explanations": payload["instances"]}


if __name__ == "__main__":
    listen_on_loopback_only()
    others = [Iris("iris"), Async("async"), Blocking("blocking")]
    for model in others:
        model.ready = True
    start = kserve.ModelServer.start
    kserve.ModelServer.start = lambda server, models: start(server, [*models, *others])
    runpy.run_path(os.environ["QUICK_START"], run_name="__main__")
