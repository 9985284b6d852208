"""One blocking interface to every kind of client, so that each test covers them all."""

import asyncio
import importlib
import inspect
import itertools
import threading

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from resilient_infer import Failover, Resolver

KINDS = ["grpc", "grpc.aio", "http", "http.aio"]


class Blocking:
    """An asyncio client whose methods run on a loop in another thread."""

    def __init__(self, client, run):
        self.client, self._run = client, run

    def __getattr__(self, name):
        method = getattr(self.client, name)
        if not inspect.iscoroutinefunction(method):
            return method
        return lambda *args, **kwargs: self._run(method(*args, **kwargs))


class Clients:
    def __init__(self, kind):
        self.kind = kind
        self.module = importlib.import_module(f"resilient_infer.{kind}")
        self.stock_module = importlib.import_module(f"tritonclient.{kind}")
        self.is_async = kind.endswith(".aio")
        self.is_http = kind.startswith("http")
        self._made = []
        self._call_options = {}

    def __enter__(self):
        if self.is_async:
            started = threading.Event()

            async def serve():
                self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
                started.set()
                await self._stop.wait()

            self._thread = threading.Thread(target=asyncio.run, args=(serve(),))
            self._thread.start()
            started.wait()
        return self

    def __exit__(self, *exception):
        for client in self._made:
            client.close()
        if self.is_async:
            self.loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def url(self, replicas):
        return ",".join(replica.http_address if self.is_http else replica.address for replica in replicas)

    def new(self, replicas, deadline=None, **options):
        """`deadline` is given in whichever way this kind of client takes it."""
        if deadline is not None and self.is_http:
            names = ["conn_timeout"] if self.is_async else ["connection_timeout", "network_timeout"]
            options |= dict.fromkeys(names, deadline)
        client = self._build(self.module, replicas, options)
        self._call_options[id(client)] = {} if self.is_http else {"client_timeout": deadline}
        return client

    def infer(self, client, model, inputs, **options):
        return client.infer(model, inputs, **self._call_options.get(id(client), {}), **options)

    def stock(self, replicas, **options):
        return self._build(self.stock_module, replicas, options)

    def _build(self, module, replicas, options):
        url = replicas if isinstance(replicas, str | Resolver | Failover) else self.url(replicas)

        async def build():
            return module.InferenceServerClient(url, **options)

        client = (
            Blocking(self.run(build()), self.run) if self.is_async else module.InferenceServerClient(url, **options)
        )
        self._made.append(client)
        return client

    def inputs(self, **arrays):
        made = []
        for name, array in arrays.items():
            made.append(self.module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            made[-1].set_data_from_numpy(array)
        return made

    def echo(self, client, model="echo", **options):
        """Calls a fake replica, and checks that the answer belongs to this request."""
        sent = np.array([next(_numbers)], dtype=np.int64)
        result = self.infer(client, model, self.inputs(X=sent), **options)
        assert result.as_numpy("X").tolist() == sent.tolist(), "wrong answer"
        return result

    def sleepy_request(self, delay_ms):
        number = next(_numbers)
        data = np.array([number % (1 << 24), number >> 24], dtype=np.float32)
        return str(number), data, self.inputs(DELAY_MS=np.array([delay_ms], dtype=np.float32), DATA=data)

    def sleepy(self, client, delay_ms, model="sleepy", **options):
        """Calls real Triton, checks that the answer belongs to this request, and returns who gave it."""
        request_id, data, inputs = self.sleepy_request(delay_ms)
        result = self.infer(client, model, inputs, request_id=request_id, **options)
        assert result.as_numpy("OUT").tolist() == data.tolist(), "wrong answer"
        return result.as_numpy("REPLICA")[0].decode()


_numbers = itertools.count(1)
