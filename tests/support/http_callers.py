"""One way to call through each client that speaks HTTP: both drop-ins, and the native client, sync and asyncio."""

import contextlib
import ssl

import numpy as np
import pytest

from resilient_infer import AsyncClient, Client, Policy

from .certificates import tls_options
from .clients import Blocking, Clients
from .native_clients import background_loop
from .waiting import PATIENCE

HTTP_KINDS = ["http", "http.aio", "native", "native.aio"]
ONCE = Policy(idempotent=False)


class HttpCallers(contextlib.ExitStack):
    """Makes clients of one kind, and closes them."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.is_native = kind, kind.startswith("native")

    def __enter__(self):
        super().__enter__()
        if not self.is_native:
            self._drop_ins = self.enter_context(Clients(self.kind))
        elif self.kind.endswith(".aio"):
            self._run = self.enter_context(background_loop())
        return self

    def new(self, url, trusted=None, deadline=PATIENCE, **options):
        """A function of a model and its inputs that returns a function from an output's name to its array.

        `trusted` is the file of an authority, and turns TLS on.
        """
        if not self.is_native:
            tls = {"ssl": True, **tls_options(self._drop_ins, trusted)} if trusted else {}
            return self._through(self._drop_ins.new(url, deadline, **tls, **options))
        options["tls"] = ssl.create_default_context(cafile=trusted) if trusted else False
        if self.kind.endswith(".aio"):
            client = Blocking(AsyncClient(url, "v2-http", **options), self._run)
        else:
            client = Client(url, "v2-http", **options)
        self.callback(client.close)
        return lambda model, inputs, **more: client.infer(model, inputs, timeout=deadline, **more).get

    def stock(self, url):
        return self._through(self._drop_ins.stock(url))

    def _through(self, client):
        return lambda model, inputs, **more: client.infer(model, self._drop_ins.inputs(**inputs), **more).as_numpy


def megabytes(count):
    return {"X": np.zeros(count << 20, np.uint8)}


@pytest.fixture(params=HTTP_KINDS)
def http_callers(request):
    with HttpCallers(request.param) as made:
        yield made
