"""Services that share the address of an ingress do not share their troubles."""

import json

import numpy as np
import pytest

from resilient_infer import Client, InferenceError, Policy
from resilient_infer._runtime import registry, session

from ..support.nginx import nginx_before
from ..support.scripted import scripted_http
from ..support.triton import restore
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

ARRAYS = {"DELAY_MS": np.float32([0]), "DATA": np.float32([1])}
ALIVE, DEAD = {"Host": "alive.test"}, {"Host": "dead.test"}
IMPATIENT = Policy(max_wait=0.2)


@pytest.fixture(scope="module")
def front(launch, tmp_path_factory):
    with launch("a", ["sleepy"]) as made, nginx_before(restore(made)[0], tmp_path_factory.mktemp("nginx")) as front:
        yield front


def fail_until_out(call, client):
    def is_out():
        with pytest.raises(InferenceError):
            call()
        return "out" in states(client)

    wait_until(is_out, "the dead service is out")


def states(client):
    return [replica.state for replica in client.replicas()]


@pytest.mark.parametrize("by_plugin", [False, True])
def test_drop_ins_keep_the_health_of_each_host_apart(front, http_clients, by_plugin):
    def caller(headers):
        client = http_clients.new([front], policy=IMPATIENT)
        if by_plugin:
            client.register_plugin(lambda request: request.headers.update(headers))
        return lambda: http_clients.sleepy(client, 0, headers=None if by_plugin else headers), client

    (call_alive, alive), dead = caller(ALIVE), caller(DEAD)
    call_alive()
    fail_until_out(*dead)
    assert states(alive) == ["up"]
    assert call_alive() == "a"
    assert alive.get_model_repository_index(headers=ALIVE)


@pytest.mark.parametrize("given", [dict, lambda headers: headers.copy], ids=["mapping", "function"])
def test_a_native_call_may_name_another_host_than_its_client(front, native, given):
    client = native(front.http_address, "v2-http", headers=given(ALIVE), policy=IMPATIENT)
    client.infer("sleepy", ARRAYS)
    fail_until_out(lambda: client.infer("sleepy", ARRAYS, headers=given({"HOST": "Dead.test"})), client)
    assert states(client) == ["up", "out"]
    assert client.infer("sleepy", ARRAYS)["OUT"] == 1


def test_grpc_authorities_are_kept_apart(front, native):
    alive, dead = (
        native(front.address, channel_options={"grpc.default_authority": each["Host"]}, policy=IMPATIENT)
        for each in (ALIVE, DEAD)
    )
    alive.infer("sleepy", ARRAYS)
    fail_until_out(lambda: dead.infer("sleepy", ARRAYS), dead)
    assert states(alive) == ["up"]


def test_base_paths_are_kept_apart(front, native):
    alive, dead = (native(front.http_address + path, "v2-http", policy=IMPATIENT) for path in ("/apart/a", "/dead"))
    alive.infer("sleepy", ARRAYS)
    fail_until_out(lambda: dead.infer("sleepy", ARRAYS), dead)
    assert states(alive) == ["up"]


def test_a_client_keeps_a_bounded_number_of_hosts(front, monkeypatch):
    def kept():
        return {each.host for each in registry.current.runtimes() if each.clients}

    monkeypatch.setattr(session, "MAX_HOSTS", 2)
    with Client(front.http_address, "v2-http") as client:
        for name in "abac":
            client.infer("sleepy", ARRAYS, headers={"Host": name})
        assert kept() == {None, "a", "c"}
    assert not kept()


def test_probes_carry_the_host_of_the_call(http_clients):
    with scripted_http(lambda request: (502, {}, b"")) as (address, seen):
        client = http_clients.new(address, policy=IMPATIENT)
        fail_until_out(lambda: http_clients.sleepy(client, 0, headers=DEAD), client)
        wait_until(lambda: any(each.path == "/v2/health/ready" for each in seen), "it has been probed")
    assert {tuple(each.headers.get_all("Host")) for each in seen} == {("dead.test",)}


def test_each_host_is_asked_what_kind_of_server_it_is(native):
    def reply(request):
        document = {"name": request.headers["Host"]} if request.path == "/v2" else {"outputs": []}
        return 200, {}, json.dumps(document).encode()

    with scripted_http(reply) as (address, seen):
        client = native(address, "v2-http")
        for host in ("triton", "mlserver") * 2:
            client.infer("m", ARRAYS, headers={"Host": host}, timeout=PATIENCE)
    is_binary = ["Inference-Header-Content-Length" in each.headers for each in seen if each.path.endswith("/infer")]
    assert is_binary == [True, False] * 2
