"""`k8s://` targets from end to end: a real API server, real Triton replicas, and the drop-ins."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import yaml

from resilient_infer import InferenceError, Policy, cli

from ..support import kube, triton
from ..support.clients import KINDS, Clients
from ..support.kube import Follower, Namespace, endpoint
from ..support.load import Load
from ..support.waiting import our_threads, wait_until
from ..triton import conftest as triton_fixtures

pytestmark = [pytest.mark.infrastructure, pytest.mark.triton]
api_server, namespace, launch = kube.api_server, kube.namespace, triton_fixtures.launch

MANUAL = Path(__file__).parents[2] / "docs" / "kubernetes.md"
DRAINING = {"ready": False, "serving": True, "terminating": True}


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["sleepy"]) as made:
        yield made


@pytest.fixture
def pods(_servers, api_server):  # so that the API server starts beside them
    return triton.restore(_servers)


def put(namespace, pod, **conditions):
    """Only a slice of names may hold a loopback address. Ports belong to a slice, so each pod has its own."""
    ports = [("http", pod.http_port), ("grpc", pod.grpc_port)]
    namespace.put_slice(pod.name, endpoint("127.0.0.1", pod.name, **conditions), ports=ports, family="FQDN")


def connect(clients, namespace, **options):
    return clients.new(f"k8s://triton.{namespace.name}:{'http' if clients.is_http else 'grpc'}", **options)


@contextlib.contextmanager
def loads_of_every_kind(namespace):
    with contextlib.ExitStack() as stack:
        kinds = [stack.enter_context(Clients(kind)) for kind in KINDS]
        calls = [partial(clients.sleepy, connect(clients, namespace), 10) for clients in kinds]
        yield [stack.enter_context(Load(call, callers=2)) for call in calls]


def wait_until_only(pod, loads):
    def has_moved(load):
        return [name for _, _, name in load.answers[-30:]] == [pod.name] * 30

    wait_until(lambda: all(map(has_moved, loads)), f"only {pod.name} answers")


def test_traffic_follows_the_slices_from_zero_and_through_zero(pods, namespace, record_property):
    a, b = pods
    namespace.use_kubeconfig()
    with loads_of_every_kind(namespace) as loads:
        put(namespace, a)
        wait_until_only(a, loads)

        written = time.monotonic()
        put(namespace, b)
        arrivals = [load.first_answer_from(b.name, since=written) - written for load in loads]

        written = time.monotonic()
        namespace.delete_slice(a.name)
        wait_until_only(b, loads)
        last = max(began for load in loads for began, _, name in load.answers[:] if name == a.name)

        namespace.delete_slice(b.name)
        put(namespace, a)
        wait_until_only(a, loads)
    record_property("seconds until a new pod has answered", max(arrivals))
    record_property("seconds until a removed pod gets no call", last - written)


def test_the_doctor_sees_the_pods_and_a_missing_role(pods, namespace, capsys):
    def doctor():
        status = cli.main(["doctor", f"k8s://triton.{namespace.name}:grpc", "--json", "--timeout", "20"])
        return status, json.loads(capsys.readouterr().out)

    a, b = pods
    user, token = namespace.account("client")
    namespace.use_pod(token)
    put(namespace, a)
    put(namespace, b, **DRAINING)
    status, report = doctor()
    assert status == 3 and "endpointslices" in report["advice"][0]["text"].lower()
    namespace.grant(user)
    status, report = doctor()
    assert (status, [each["code"] for each in report["advice"]]) == (0, ["cancel-unsafe"])
    assert {each["address"]: each["state"] for each in report["replicas"]} == {a.address: "ready", b.address: "leaving"}


def test_a_restart_of_the_api_server_fails_no_call(pods, namespace, record_property):
    a, b = pods
    user, token = namespace.account("client")
    namespace.grant(user)
    namespace.use_pod(token)
    put(namespace, a)
    with loads_of_every_kind(namespace) as loads:
        wait_until_only(a, loads)
        namespace.server.stop()
        for load in loads:
            load.wait_for(30)
        namespace.server.ensure_running()
        back = time.monotonic()
        put(namespace, b)
        delays = [load.first_answer_from(b.name, since=back) - back for load in loads]
    record_property("calls", sum(len(load.answers) for load in loads))
    record_property("seconds until it follows again", max(delays))


@pytest.mark.parametrize("clients", ["grpc", "http.aio"], indirect=True)
def test_a_terminating_pod_finishes_its_calls_and_takes_new_ones_only_if_it_is_the_last(pods, namespace, clients):
    a, b = pods
    namespace.use_kubeconfig()
    put(namespace, a)
    client = connect(clients, namespace, policy=Policy(idempotent=False))  # so that no copy can stand in for the call

    def serves_alone(pod):
        return all(clients.sleepy(client, 0) == pod.name for _ in range(20))

    with ThreadPoolExecutor() as pool:
        assert serves_alone(a)
        a.forget()
        running = pool.submit(clients.sleepy, client, 1500)
        wait_until(lambda: a.seen("started"), "the call runs")
        put(namespace, a, **DRAINING)
        put(namespace, b)
        wait_until(lambda: any(b.owns(each.address) for each in client.replicas()), "the client has both changes")
        assert serves_alone(b)
        assert running.result() == a.name
    assert len(a.seen("started")) == 1
    namespace.delete_slice(b.name)
    wait_until(lambda: serves_alone(a), "the terminating pod is used again")


def test_a_missing_role_fails_calls_at_once_and_granting_it_heals_the_client(pods, namespace):
    user, token = namespace.account("client")
    namespace.use_pod(token)
    put(namespace, pods[0])
    with Clients("grpc") as grpc, Clients("http") as http:
        # A wait for this deadline would outlast the test's time limit.
        calls = [partial(clients.sleepy, connect(clients, namespace, deadline=3600), 0) for clients in (grpc, http)]
        for call in calls:
            with pytest.raises(InferenceError, match=r"(?s)403.*kind: Role\n.*verbs: \[list, watch\]"):
                call()
        namespace.grant(user)
        for call in calls:
            with Load(call, callers=1, may_fail=True) as load:
                load.first_answer_from(pods[0].name, since=0)


def test_a_wait_for_a_misspelt_service_names_it_and_closing_ends_the_watch(namespace, monkeypatch):
    monkeypatch.setattr("resilient_infer._core.endpoints.IDLE_AFTER", 0.1)
    namespace.use_kubeconfig()
    before = our_threads()
    with Clients("grpc") as clients:
        client = clients.new("k8s://tirton:grpc", deadline=0.2)

        def is_explained():
            with pytest.raises(InferenceError) as caught:
                clients.sleepy(client, 0)
            return f"'tirton' in namespace '{namespace.name}' has no EndpointSlices" in str(caught.value)

        wait_until(is_explained, "the error names the service")
        (lookup,) = [thread for thread in our_threads() - before if "lookup" in thread.name]
    wait_until(lambda: not lookup.is_alive(), "the watch ends")


def test_the_manifests_of_the_manual_are_valid_and_suffice(namespace, tmp_path, monkeypatch):
    server = namespace.server
    ml, apps = (Namespace(server, tmp_path, monkeypatch, name) for name in ("ml", "apps"))
    blocks = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    made = {each["kind"]: server.apply(each) for block in blocks for each in yaml.safe_load_all(block)}
    assert set(made) == {"Service", "ServiceAccount", "Role", "RoleBinding"}
    assert made["Service"]["spec"]["clusterIP"] == "None"
    with pytest.raises(AssertionError, match=r"\.rule: field not declared"):
        server.apply({**made["Role"], "metadata": {"name": "misspelt"}, "rule": []}, ml.name)

    apps.use_pod(apps.token_of("scorer"))
    ml.wait_until_allowed("system:serviceaccount:apps:scorer")
    monkeypatch.setattr("resilient_infer.discovery._kube.watch.POLL_EVERY", 3600)  # so only a watch sees the change
    with Follower("ml") as follower:
        assert follower.next().addresses == ()
        ml.put_slice("one", "192.0.2.1")
        assert follower.next().addresses == ("192.0.2.1:8001",)
