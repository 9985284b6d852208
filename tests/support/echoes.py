"""Native clients of the real servers' echo models, sync and asyncio side by side, so that both meet the same event."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from resilient_infer import AsyncClient, AsyncTransport, Client, Transport

from .clients import Blocking
from .httpx_clients import Bridge
from .native_clients import background_loop
from .plain import Plain
from .servers import url
from .waiting import PATIENCE

_numbers = itertools.count(1)


class Echo:
    def __init__(self, client, protocol):
        self.client, self.protocol = client, protocol

    def __call__(self, model, timeout=PATIENCE * 2, **options):
        """Checks that the answer belongs to this request, and returns who gave it. `options` are the model's."""
        number = next(_numbers)
        options = {"tag": number, **options}
        if self.protocol.startswith("v2"):
            parameters = {name: str(value) for name, value in options.items()}
            got = self.client.infer(model, {"INPUT0": np.array([number])}, parameters=parameters, timeout=timeout)
            echoed, replica = got["OUTPUT0"].item(), got["REPLICA"].item().decode()
        elif self.protocol == "kserve-v1":
            got = self.client.predict(model, {"instances": [number], **options}, timeout=timeout).json()
            [echoed], replica = got["predictions"], got["replica"]
        else:
            got = self.client.predict(model, {"echo": number, **options}, timeout=timeout).json()
            echoed, replica = got["echo"], got["replica"]
        assert echoed == number, "wrong answer"
        return replica

    def is_refused(self):
        return all(each.state != "up" or each.models_out for each in self.client.replicas())


class HttpxEcho:
    """The same over a plain httpx client, for KServe's V1 and V2 and for TorchServe."""

    def __init__(self, client, protocol):
        self.client, self.protocol = client, protocol

    def post(self, model, number=0, **options):
        if self.protocol == "v2-http":
            tensor = {"name": "INPUT0", "shape": [1], "datatype": "INT64", "data": [number]}
            parameters = {name: str(value) for name, value in options.items()}
            return self.client.post(f"/v2/models/{model}/infer", json={"inputs": [tensor], "parameters": parameters})
        if self.protocol == "kserve-v1":
            return self.client.post(f"/v1/models/{model}:predict", json={"instances": [number], **options})
        return self.client.post(f"/predictions/{model}", json={"echo": number, **options})

    def __call__(self, model, **options):
        number = next(_numbers)
        got = self.post(model, number, tag=number, **options).raise_for_status().json()
        if self.protocol == "v2-http":
            outputs = {each["name"]: each["data"][0] for each in got["outputs"]}
            got = {"echo": outputs["OUTPUT0"], "replica": outputs["REPLICA"]}
        assert got.get("predictions", [got.get("echo")]) == [number], "wrong answer"
        return got["replica"]


class Callers(contextlib.ExitStack):
    """Makes clients and threads, and ends them."""

    def __enter__(self):
        super().__enter__()
        self.submit = self.enter_context(ThreadPoolExecutor(64)).submit
        self.run = self.enter_context(background_loop())
        return self

    def ours(self, replicas, protocols, **options):
        """A sync and an asyncio one for each protocol."""
        made = []
        for protocol in protocols:
            target = url(replicas, protocol)
            asynchronous = Blocking(AsyncClient(target, protocol, **options), self.run)
            for client in (Client(target, protocol, **options), asynchronous):
                self.callback(client.close)
                made.append(Echo(client, protocol))
        return made

    def over_httpx(self, replicas, protocols):
        """Likewise, for those of the protocols that are HTTP."""
        target = url(replicas, "http")
        return [
            HttpxEcho(self.enter_context(httpx.Client(transport=each, base_url="http://model", timeout=120)), protocol)
            for protocol in protocols
            if not protocol.endswith("grpc")
            for each in (Transport(target), Bridge(AsyncTransport(target), self.run))
        ]

    def plain(self, replica, protocol):
        return self.enter_context(Plain(protocol, replica.address_for(protocol)))


def executions(replicas, event="started"):
    return [tag for replica in replicas for tag in replica.seen(event)]
