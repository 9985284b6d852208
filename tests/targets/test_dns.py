"""What the real resolver cannot be made to do on demand. `in_namespace.py` has the rest."""

import socket
import threading
from functools import partial

import pytest

from resilient_infer._runtime import lookups
from resilient_infer.discovery._dns import look_up

from ..support.load import Load
from ..support.waiting import wait_until


@pytest.mark.parametrize(("down", "listed"), [([], ["127.0.0.1:1"]), (["127.0.0.1:1"], ["127.0.0.1:1", "[::1]:1"])])
def test_a_name_with_both_families_is_used_over_ipv6_only_if_ipv4_fails(monkeypatch, down, listed):
    records = [(None, None, None, "", (host, 1)) for host in ("::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: records)
    assert look_up("models.test", 1, down).addresses == tuple(listed)


def test_lookups_that_hang_for_good_hold_up_no_call_and_do_not_pile_up(clients, fleet, monkeypatch):
    real, release, threads = socket.getaddrinfo, threading.Event(), []

    def resolve(host, *args, **options):
        if host == "models.test":
            threads.append(threading.current_thread().name)
            if len(threads) > 1:
                release.wait()
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr("resilient_infer._core.lookups.LOOKUP_EVERY", 0.05)
    monkeypatch.setattr(lookups, "HUNG_AFTER", 0.1)
    client = clients.new(clients.url([fleet[0]]).replace("127.0.0.1", "models.test"))
    try:
        with Load(partial(clients.echo, client), callers=1) as load:
            wait_until(lambda: len(threads) > lookups.MAX_RUNS, "several lookups hang")
            load.wait_for(100)
        assert threads == ["resilient_infer lookup"] * (1 + lookups.MAX_RUNS)
    finally:
        release.set()
