"""The monitor's thread, on which lookups, probes and rescues all depend."""

import itertools

import pytest

from resilient_infer import InferenceError
from resilient_infer._runtime import monitor
from resilient_infer._runtime.cluster_runtime import ClusterRuntime

from ..support.waiting import PATIENCE


def test_a_monitor_that_got_no_thread_is_started_by_the_next_call(fleet, clients, monkeypatch, tmp_path):
    listing = tmp_path / "replicas"
    listing.write_text(clients.url([fleet[0]]))
    with monkeypatch.context() as out_of_threads:
        out_of_threads.setattr(monitor, "start_thread", lambda *args: None)
        client = clients.new(f"file://{listing}", deadline=2)
        with pytest.raises((InferenceError, TimeoutError)):
            clients.echo(client)
    clients.echo(client)
    assert [each.state for each in client.replicas()] == ["up"]


def test_the_monitor_logs_an_error_once_and_goes_on(fleet, clients, monkeypatch, caplog, tmp_path):
    def failing_twice(runtime):
        if next(ticks) < 2:
            raise ZeroDivisionError
        return tick(runtime)

    tick, ticks, listing = ClusterRuntime.tick, itertools.count(), tmp_path / "replicas"
    monkeypatch.setattr(ClusterRuntime, "tick", failing_twice)
    listing.write_text(clients.url([fleet[0]]))
    clients.echo(clients.new(f"file://{listing}", deadline=PATIENCE))  # only a tick looks the target up
    assert [record.exc_info[0] for record in caplog.records if record.levelname == "ERROR"] == [ZeroDivisionError]
