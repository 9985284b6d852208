"""What the log says, how little it says in an outage, and how a final error reads."""

import contextlib
import logging
import pickle
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest

from resilient_infer import Attempt, Client, InferenceError, Outcome, Policy, Reason, events as event_stream
from resilient_infer._core.effects import CountFailure
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind
from resilient_infer._runtime.event_log import LINES_OF_A_KIND, LINES_ON_A_SUBJECT, WINDOW, EventLog
from resilient_infer._runtime.failure_log import FailureLog
from resilient_infer.events import ReplicaChanged, Waiting

from ..core.world import World
from ..support.waiting import wait_until

X = {"X": np.array([1])}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "resilient_infer")
    return lambda: [record.message for record in caplog.records if record.name == "resilient_infer"]


def failed_in(lines):
    return [int(found[1]) for line in lines if (found := re.search(r": (\d+) calls? .*failed: ", line))]


def log_of(world, seconds):
    """Runs the simulation, and writes its events as the runtime would."""
    event_log = EventLog("target")
    for _ in range(seconds):
        written = len(world.events)
        world.run(1)
        for event in world.events[written:]:
            event_log.write(event, world.now)
        event_log.catch_up(world.now)
    event_log.catch_up(world.now, is_last_chance=True)


def test_one_line_for_each_change_however_many_calls_meet_it(fleet, lines):
    def calls_until(count):
        wait_until(lambda: client.infer("echo", X) and len(lines()) >= count, "it is logged")
        for _ in range(20):
            client.infer("echo", X)

    with Client(fleet.url) as client:
        fleet[0].crash()
        calls_until(1)
        fleet[0].start()
        calls_until(2)
    assert [line.partition(": replica ")[2] for line in lines() if fleet[0].address + " is" in line] == [
        f"{fleet[0].address} is out: it cannot be reached",
        f"{fleet[0].address} is up: it answered a call",
    ]


def test_500_replicas_failing(lines):
    world = World(500)
    world.calls(5)
    world.set_all("down")
    world.traffic(20, 55, timeout=1)
    log_of(world, 58)
    changes = len(world.seen(ReplicaChanged))
    assert changes >= 400 and len(lines()) <= 2 * (LINES_OF_A_KIND + 2)
    summed_up = sum(int(found[1]) for line in lines() if (found := re.search(r"(\d+) more events", line)))
    assert summed_up + sum(" is out: " in line for line in lines()) == changes


def test_a_lane_that_flaps_behind_a_balancer(lines):
    world = World(3, front=Front.BALANCER)
    world.calls(5)
    for second in range(0, 58, 2):
        world.after(second, world.set_all, "loading")
        world.after(second + 0.5, world.set_all, "up")
    world.traffic(20, 55)
    log_of(world, 58)
    assert len(world.seen(ReplicaChanged)) > 30
    assert sum(": replica " in line for line in lines()) == 2 * LINES_ON_A_SUBJECT
    assert "1 up: 'm' on vip" in lines()[-1]


def test_10_000_models_failing_crowd_out_no_other_news(lines):
    target = ",".join(f"10.0.0.{number}:8001" for number in range(250))
    event_log = EventLog(target)
    for number in range(10_000):
        event_log.write(ReplicaChanged(target, f"m{number}", "a", "out", "it does not have the model"), 0)
    event_log.write(Waiting(target, "m", "why " * 1000), 1)
    event_log.catch_up(WINDOW - 1)
    assert len(lines()) == LINES_OF_A_KIND + 1 and "calls are waiting" in lines()[-1]
    event_log.catch_up(WINDOW)
    assert lines()[-1] == (
        "10.0.0.0:8001 and 249 more: 9980 more events were logged at DEBUG only. At the last of them: "
        "9980 out (it does not have the model): 'm20' on a, 'm21' on a, 'm22' on a, ..."
    )
    assert max(map(len, lines())) < 700


def test_a_summary_knows_of_recoveries_that_the_level_hides(caplog):
    caplog.set_level(logging.WARNING, "resilient_infer")
    event_log = EventLog("target")
    for number in range(LINES_OF_A_KIND + 2):
        event_log.write(ReplicaChanged("target", "", f"r{number}", "out", "why"), 0)
    event_log.write(ReplicaChanged("target", "", f"r{LINES_OF_A_KIND}", "up", "why"), 1)
    event_log.catch_up(WINDOW)
    assert caplog.messages[-1].endswith(f"1 up: r{LINES_OF_A_KIND}; 1 out (why): r{LINES_OF_A_KIND + 1}")


def test_failed_calls_and_a_broken_hook_add_few_lines_and_the_summaries_come_by_themselves(fleet, lines):
    unsubscribe = event_stream.subscribe(lambda event: 1 / 0)
    try:
        with Client(fleet.url) as client:
            for number in range(100):
                with contextlib.suppress(InferenceError):
                    client.infer(f"typo{number % 20}", X)
            wait_until(lambda: any("more events" in line for line in lines()), "the rest is summed up")
            wait_until(lambda: sum(failed_in(lines())) == 100, "every failed call is counted")
    finally:
        unsubscribe()
    assert sum("hook raised" in line for line in lines()) == 1
    assert len(lines()) <= 2 * (LINES_OF_A_KIND + 2)


def test_failed_calls_are_logged_at_once_and_then_summed_up_at_a_bounded_rate(lines, caplog):
    log = FailureLog("target")
    for number in range(6000):
        reason = Reason.DEADLINE if number % 3 else Reason.OUTAGE
        log.add(CountFailure(f"m{number}", reason), number / 100)
    log.catch_up(60, is_last_chance=True)
    assert failed_in(lines()) == [1, *[1000] * 5, 999]
    assert lines()[:2] == [
        "target: 1 call to 'm0' failed: no replica became available (1)",
        "target: 1000 calls to 'm1', 'm2', 'm3', ... failed: the deadline passed (667); "
        "no replica became available (333)",
    ]
    assert {record.levelname for record in caplog.records} == {"WARNING"}


def test_the_callers_own_mistakes_and_health_checks_are_not_logged_as_failures():
    world = World()
    world.call(bad=True)
    world.start().cancel(Reason.CANCELLED)
    world.set_all("down")
    world.call(spec=CallSpec(Kind.CHECK))
    assert not world.counted
    world.call(timeout=1)
    assert world.counted == [CountFailure("m", Reason.DEADLINE)]


UNCONFIGURED = """
import sys, threading
from resilient_infer import Client, events
from resilient_infer.testing import Fleet

with Fleet(2) as fleet, Client(fleet.url) as client:
    fleet[0].crash()
    while client.infer("echo", {"X": [1]}) and all(each.state == "up" for each in client.replicas()):
        pass
    print("survived", file=sys.stderr)
    fleet[1].crash()
    restart = threading.Thread(target=fleet[1].start)
    events.subscribe(lambda event: isinstance(event, events.Waiting) and restart.start())
    client.infer("echo", {"X": [1]})
"""


def test_without_logging_set_up_only_what_holds_calls_up_reaches_stderr():
    done = subprocess.run([sys.executable, "-c", UNCONFIGURED], capture_output=True, text=True, check=True)
    survived, waiting = (line for line in done.stderr.splitlines() if not re.match(r"[IWE]\d{4} |WARNING: All", line))
    assert survived == "survived" and "calls are waiting" in waiting and "it cannot be reached" in waiting


def test_a_final_error_gives_an_account_and_keeps_its_message(fleet, clients):
    for replica in fleet:
        replica.fail()
    with pytest.raises(InferenceError) as caught:
        clients.echo(clients.new(fleet, policy=Policy(hedging=False)))
    error, (first, second) = caught.value, caught.value.attempts
    assert str(error) == f"[{error.status()}] {error.message()}" and error.message().endswith("injected failure")
    assert re.sub(r"after [\d.]+ m?s", "", error.account()).splitlines() == [
        "resilient_infer gave up: no further attempt was allowed",
        f"  first to {first.replica}: fault ",
        f"  retry to {second.replica}: fault ",
    ]
    printed = "".join(traceback.format_exception(pickle.loads(pickle.dumps(error))))
    assert printed.count(error.account()) == 1 or sys.version_info < (3, 11)


def test_an_account_stays_short_and_a_plain_rejection_has_no_note():
    def account(replicas):
        attempts = tuple(Attempt(replica, "retry", 2.0, Outcome.NOT_SENT) for replica in replicas)
        return InferenceError("down", reason=Reason.OUTAGE, attempts=attempts).account().splitlines()

    assert account("a" * 64)[1:] == ["  retry to a: not sent after 2.0 s (64 times)"]
    assert len(account("ab" * 32)) == 8 and "  ... 58 more ..." in account("ab" * 32)
    assert account("") == ["resilient_infer gave up with no attempt: no replica became available"]
    assert not hasattr(InferenceError("bad shape"), "__notes__")
