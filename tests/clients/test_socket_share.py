"""A target's share of the file descriptors holds for its idle sockets too."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilient_infer._core.terms import Route
from resilient_infer._transport import http
from resilient_infer._transport.http_terms import HttpMessage, HttpSettings

from ..support.waiting import wait_until

SHARE = 4
PING = HttpMessage("GET", "v2")


def sockets_to(replica):
    return len(replica._ports[1]._connections)


def thaw_at(replica, count):
    """So that no request can use the socket of another."""
    try:
        wait_until(lambda: sockets_to(replica) == count, "each request has a socket")
    finally:
        replica.recover()


@pytest.fixture
def transport(monkeypatch):
    monkeypatch.setattr(http, "most_sockets", lambda: SHARE)
    return http.HttpTransport(HttpSettings(), None)


def test_new_sockets_of_threads_take_the_place_of_idle_ones(transport, fleet):
    connections = [transport.connect(Route(each.http_address)) for each in fleet]
    with ThreadPoolExecutor(SHARE) as pool:
        for replica, connection, count in zip(fleet, connections, (SHARE, 3), strict=False):
            replica.freeze()
            calls = [pool.submit(connection.call, PING, (), None) for _ in range(count)]
            thaw_at(replica, count)
            assert [each.result().status for each in calls] == ["OK"] * count
    wait_until(lambda: list(map(sockets_to, fleet)) == [1, 3, 0], "the first has given up three")
    for each in connections:
        each.close()


def test_new_sockets_of_a_loop_take_the_place_of_idle_ones(transport, fleet):
    async def main():
        connections = [transport.connect_async(Route(each.http_address)) for each in fleet]
        for replica, connection, count in zip(fleet, connections, (SHARE, 3), strict=False):
            replica.freeze()
            calls = asyncio.gather(*(connection.call(PING, (), None) for _ in range(count)))
            await asyncio.to_thread(thaw_at, replica, count)
            assert [each.status for each in await calls] == ["OK"] * count
        wait_until(lambda: list(map(sockets_to, fleet)) == [1, 3, 0], "the first has given up three")
        for each in connections:
            await each.close()

    asyncio.run(main())
