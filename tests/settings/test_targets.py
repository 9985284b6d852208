"""`[targets]`: which urls it matches, and that every client follows it."""

import json

import httpx
import numpy as np
import pytest

from resilient_infer import Policy, Transport
from resilient_infer.discovery._failover import Failover
from resilient_infer.discovery._target import parse_url
from resilient_infer.openai import OpenAI
from resilient_infer.testing import Fleet

DEAD = "127.0.0.1:1"


@pytest.fixture
def targets(config):
    return lambda table: config(
        "\n".join(["[targets]", *(f"{json.dumps(k)} = {json.dumps(v)}" for k, v in table.items())])
    )


@pytest.mark.parametrize(
    ("table", "url", "same_as"),
    [
        ({"old:1": "new:2"}, " OLD:1/ ", "new:2"),
        ({" Old:1 ": " new:2 "}, ["old:1"], "new:2"),
        ({"old:1": "k8s://new.ml:http"}, "http://old:1", "k8s://new.ml:http"),
        ({"http://old:1": "new:2"}, "dns:///old:1", "new:2"),
        ({"old:80": "new:2"}, "http://old", "new:2"),
        ({"[::1]:1": "new:2"}, "[0::1]:1", "new:2"),
        ({"K8S://old.ml:http": "new:2"}, "k8s://old.ml:http/v1", "new:2/v1"),
        ({"unix:///a": "new:2"}, "unix:/a", "new:2"),
        ({"<your server>": "new:2"}, "<your server>", "new:2"),
        ({"old:1": "new:2"}, "old:11", "old:11"),
        ({"old:1": "new:2"}, "lb://old:1", "lb://old:1"),
        ({"old:1": ""}, "old:1", "old:1"),
        # Once only.
        ({"old:1": "new:2", "new:2": "old:1"}, "old:1", "new:2"),
        ({"old:1": "old:1,new:2"}, "old:1", "old:1,new:2"),
        # Lists.
        ({"b:1, a:1": "k8s://new", "a:1": "c:1"}, "a:1,b:1", "k8s://new"),
        ({"a:1": "c:1,d:1"}, "b:1,a:1/v1", "b:1,c:1,d:1/v1"),
        ({"a:1": "k8s://new", "b:1": "k8s://new"}, "a:1,b:1", "k8s://new"),
        # Paths.
        ({"old:1": "a:2,b:2"}, "http://old:1/base/", "a:2,b:2/base"),
        ({"old:1": "new:2/other"}, "old:1/base", "new:2/other"),
        ({"old:1": "a:2", "old:1/base": "b:2"}, "old:1/base", "b:2"),
        ({"old:1/base": "new:2"}, "old:1/other", "old:1/other"),
        # TLS.
        ({"old:1": "new:2"}, "https://old:1", "https://new:2"),
        ({"old": "new"}, "https://old", "https://new"),
        ({"old:1": "https://new"}, "http://old:1", "https://new"),
    ],
)
def test_what_a_url_becomes(targets, table, url, same_as):
    expected = parse_url(same_as, http=True)
    targets(table)
    assert parse_url(url, http=True) == expected


def test_each_argument_of_a_failover_is_replaced_once(targets):
    expected = parse_url(Failover("b:1", "https://c:1", "d:1"), http=False)
    targets({"a:1": "b:1", "b:1": "https://c:1"})
    assert parse_url(Failover("a:1", ["b:1"], "d:1"), http=False) == expected


def test_a_relative_path_starts_at_the_settings_file(targets, tmp_path):
    targets({"a:1": "file:replicas.txt", "b:1": "unix:triton.sock"})
    assert parse_url("a:1", http=False).target.label == f"file://{tmp_path}/replicas.txt"
    assert parse_url("b:1", http=False).target.label == f"unix:{tmp_path}/triton.sock"


@pytest.mark.parametrize(
    ("new", "url", "tls", "words"),
    [
        ("new:99999", "old:1", False, "port"),
        ("new:2/v1", "old:1", False, "gRPC cannot use"),
        ("http://new:2", "old:1", True, "while TLS is on"),
        ("http://new:2", "grpcs://old:1", False, "while TLS is on"),
        ("k8s://new", "old:1,other:1", False, "one of several"),
        ("me:secret@new:2", "old:1", False, "password"),
    ],
)
def test_an_error_names_where_the_target_came_from(targets, new, url, tls, words):
    path = targets({"old:1": new})
    with pytest.raises(ValueError, match=words) as caught:
        parse_url(url, http=False, tls=tls)
    assert str(caught.value).startswith(f"{path} [targets], the target for 'old:1': ")
    assert "secret" not in str(caught.value)


def test_the_drop_ins_follow_it_whatever_their_policy(targets, clients, fleet):
    targets({DEAD: clients.url(fleet)})
    clients.echo(clients.new(DEAD, policy=Policy(hedging=False)))
    assert sum(each.executions for each in fleet) == 1


def test_the_native_client_follows_it(targets, native, fleet):
    targets({DEAD: fleet.url})
    assert native(DEAD).infer("echo", {"X": np.int64([7])})["X"].tolist() == [7]


def test_the_transport_and_openai_follow_it(targets):
    with Fleet(1, language_models={"echo": str}) as fleet:
        targets({DEAD: fleet.http_url})
        with httpx.Client(transport=Transport(DEAD)) as http:
            assert http.get("http://models/v1/models").json()["data"][0]["id"] == "echo"
        for base_url in (f"http://{DEAD}/v1", f"{DEAD}/v1"):
            with OpenAI(base_url=base_url, api_key="none") as llm:
                assert [each.id for each in llm.models.list()] == ["echo"]
        for old in (DEAD, f"http://{DEAD}/old/v1"):
            targets({old: f"{fleet.http_url}/v1"})
            with OpenAI(base_url=f"http://{DEAD}/old/v1", api_key="none") as llm:
                listed = llm.models.with_raw_response.list()
                assert listed.parse().data[0].id == "echo" and DEAD not in listed.http_request.headers.values()


def test_openai_keeps_the_path_and_says_when_it_cannot_follow(targets, caplog):
    targets({DEAD: "https://models.test"})
    with OpenAI(base_url=f"http://{DEAD}", api_key="none") as llm:
        assert str(llm.base_url).rstrip("/") == "https://models.test"
    with OpenAI(base_url=f"http://{DEAD}", api_key="none", http_client=httpx.Client()):
        assert "does not replace the base_url" in caplog.text


def test_a_transport_keeps_the_target_that_it_was_made_with(targets):
    targets({DEAD: "127.0.0.1:2"})
    with httpx.Client(transport=(transport := Transport(DEAD)), timeout=0.1) as http:
        targets({})
        with pytest.raises(httpx.TransportError):
            http.get("https://models/")
        assert [each.address for each in transport.replicas()] == ["127.0.0.1:2"]
