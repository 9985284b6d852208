"""The user's own source of addresses."""

from dataclasses import dataclass
from functools import partial

import pytest

from resilient_infer import InferenceError, Policy, Resolver
from resilient_infer._runtime import registry
from resilient_infer.discovery._target import parse_url

from ..support.load import Load
from ..support.waiting import wait_until


@dataclass  # so it is unhashable, and equal to others
class Catalogue(Resolver):
    answer: object
    interval: float = 0.05
    authority: str | None = None

    def resolve(self):
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def test_calls_follow_the_resolver_through_an_empty_answer(clients, fleet):
    resolver = Catalogue([clients.url([fleet[0]])])
    client = clients.new(resolver)
    with Load(partial(clients.echo, client), callers=1) as load:
        load.wait_for(1)
        resolver.answer = []
        wait_until(lambda: not client.replicas(), "the replica is dropped, though it works")
        resolver.answer = {f" HTTP://{clients.url([fleet[1]])}/"}
        wait_until(lambda: fleet[1].executions, "the new replica is used")


@pytest.mark.parametrize("clients", ["grpc"], indirect=True)
def test_the_last_answer_stands_when_it_raises_or_returns_rubbish(clients, fleet, caplog):
    resolver = Catalogue([fleet[0].address])
    client = clients.new(resolver)
    with Load(partial(clients.echo, client), callers=1) as load:
        load.wait_for(1)
        for resolver.answer, words in [
            (KeyError("consul"), "KeyError('consul')"),
            (None, "must return a list of host:port strings, not NoneType"),
            ("a:1", "must return a list of host:port strings, not str"),
            ([("a", 1)], "must be a host:port string, not tuple"),
            (["a:1", "b:x"], "the port of 'b:x'"),
        ]:
            wait_until(lambda words=words: words in caplog.text, "the problem is logged")
            load.wait_for(3)
            assert [each.address for each in client.replicas()] == [fleet[0].address]


@pytest.mark.parametrize(("answer", "words"), [(KeyError("consul"), "consul"), ([], "returned no address")])
def test_a_call_without_a_replica_is_told_why(clients, answer, words):
    with pytest.raises(InferenceError, match=words):
        clients.echo(clients.new(Catalogue(answer), policy=Policy(max_wait=0.1)))


@pytest.mark.parametrize("clients", ["grpc"], indirect=True)
def test_clients_share_a_fleet_only_if_they_share_the_object(clients):
    one = Catalogue([])
    for resolver in (one, one, Catalogue([])):
        clients.new(resolver)
    assert [len(runtime.clients) for runtime in registry.current.runtimes()] == [2, 1]


class Awaited(Resolver):
    async def resolve(self):
        return []


@pytest.mark.parametrize(
    ("resolver", "words"),
    [
        (Catalogue([], interval=0), "Catalogue.interval must be"),
        (Catalogue([], interval="5"), "Catalogue.interval must be"),
        (Catalogue([], authority="https://a"), "Catalogue.authority must be"),
        (Catalogue([], authority=1), "Catalogue.authority must be"),
        (Awaited(), "must not be async"),
    ],
)
def test_a_bad_resolver_is_refused_in_the_constructor(resolver, words):
    with pytest.raises((TypeError, ValueError), match=words):
        parse_url(resolver, http=False)
