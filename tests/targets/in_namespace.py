"""Real CoreDNS, glibc and Triton. `test_real_dns.py` runs these, in namespaces that it makes."""

import contextlib
import os
import signal
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from resilient_infer._runtime import registry

from ..support.clients import KINDS, Clients
from ..support.installing import SERVERS, install
from ..support.load import Load
from ..support.triton import Triton
from ..support.waiting import wait_until
from .fronts import nginx
from .test_real_dns import FILES


class CoreDns:
    def __init__(self, folder):
        self._folder = folder
        command = ["bash", SERVERS / "dns.sh", "serve", install("dns"), folder, "53"]
        self._process = subprocess.Popen(command, start_new_session=True)
        wait_until((folder / "ready").exists, "CoreDNS is ready")

    def publish(self, *hosts):
        records = "".join(f"triton.ml.svc 5 {'AAAA' if ':' in host else 'A'} {host}\n" for host in hosts)
        (self._folder / "new").write_text(records)
        (self._folder / "new").replace(self._folder / "records")
        wait_until(lambda: self._served() == set(hosts), "the records are served")

    def _served(self):
        with contextlib.suppress(socket.gaierror):
            return {record[4][0] for record in socket.getaddrinfo("triton.ml.svc.cluster.local.", 1)}
        return set()

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self._process.wait()


@pytest.fixture(scope="module", autouse=True)
def dns(tmp_path_factory):
    assert Path("/etc/resolv.conf").read_text() == FILES["resolv.conf"], "run test_real_dns.py instead"
    with contextlib.closing(CoreDns(tmp_path_factory.mktemp("dns"))) as server:
        yield server


def test_the_fleet_goes_1_3_0_2_and_dns_freezes_with_no_failed_call(dns, tmp_path):
    with contextlib.ExitStack() as stack:

        def triton(name, **where):
            return stack.enter_context(
                contextlib.closing(Triton(install("triton"), tmp_path, name, ["sleepy"], **where))
            )

        def all_use(*replicas):
            since = [len(load.answers) for load in loads]
            for load, start in zip(loads, since, strict=True):
                for replica in replicas:
                    wait_until(
                        lambda: replica.name in [answer for *_, answer in load.answers[start:]],  # noqa: B023
                        f"{replica.name} answers",
                    )

        a = triton("a").start()
        b, c = (triton(name, beside=a, host=host).start() for name, host in (("b", "127.0.0.2"), ("c", "127.0.0.3")))
        a.wait_ready()
        dns.publish("127.0.0.1")
        callers, loads = [], []
        for kind in KINDS:
            clients = stack.enter_context(Clients(kind))
            callers.append(clients.new(f"triton.ml:{a.http_port if clients.is_http else a.grpc_port}", deadline=120))
            loads.append(stack.enter_context(Load(partial(clients.sleepy, callers[-1], 20), callers=1)))
        all_use(a)

        b.wait_ready(), c.wait_ready()
        dns.publish("127.0.0.1", "127.0.0.2", "127.0.0.3")
        all_use(a, b, c)

        dns.publish()
        for replica in (a, b, c):
            replica.process.terminate()
        wait_until(lambda: not any(caller.replicas() for caller in callers), "no replica is left")
        for replica in (a, b, c):
            replica.stop()

        b.start(), c.start()
        b.wait_ready(), c.wait_ready()
        dns.publish("127.0.0.2", "127.0.0.3")
        all_use(b, c)
        assert [len(caller.replicas()) for caller in callers] == [2] * len(KINDS)

        dns.signal(signal.SIGSTOP)
        stack.callback(dns.signal, signal.SIGCONT)
        c.stop()  # so that the name is looked up at once
        runtimes = registry.current.runtimes()
        wait_until(
            lambda: all(runtime.cluster.lookups.failure for runtime in runtimes), "every client's lookup has failed"
        )
        all_use(b)
    print("calls:", [len(load.answers) for load in loads])


@contextlib.contextmanager
def on_ipv6(clients, fleet, folder):
    with nginx(folder, fleet[0], f"listen [::1]:8000 {'' if clients.is_http else 'http2'};", ("::1", 8000)):
        yield


@pytest.mark.parametrize("hosts", [["::1"], ["127.0.0.9", "::1"]], ids=["alone", "with a dead A record"])
def test_an_aaaa_record(dns, clients, fleet, tmp_path, hosts):
    dns.publish(*hosts)
    with on_ipv6(clients, fleet, tmp_path):
        clients.echo(clients.new("triton:8000"))


@contextlib.contextmanager
def dropping(host, port):
    """A listener whose queue is full, so that new connections get no answer."""
    with contextlib.ExitStack() as stack:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        stack.enter_context(socket.create_server((host, port), family=family, backlog=0))
        with pytest.raises(TimeoutError):
            for _ in range(10):
                stack.enter_context(socket.create_connection((host, port), timeout=0.1))
        yield


@pytest.mark.parametrize("dead", ["IPv4 refuses", "IPv6 refuses", "IPv6 drops"])
def test_localhost_with_one_dead_family(clients, fleet, tmp_path, events, dead):
    port = 8000 if dead == "IPv4 refuses" else int(clients.url([fleet[0]]).rpartition(":")[2])
    trouble = {"IPv4 refuses": on_ipv6(clients, fleet, tmp_path), "IPv6 drops": dropping("::1", port)}
    with trouble.get(dead, contextlib.nullcontext()):
        client = clients.new(f"localhost:{port}", deadline=4)  # less than a connection gets before it is given up
        assert client.is_server_live()
        clients.echo(client)
    assert not events
