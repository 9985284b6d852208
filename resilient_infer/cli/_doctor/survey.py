"""Looks a target up and examines its replicas, in a time that depends on neither their number nor their health."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic

from ..._core.terms import Listing
from ..._runtime.request import time_until
from ..._threads import require_thread
from ...discovery._target import Target
from .exam import Exam, Result

AT_ONCE = 64  # replicas; each takes a thread and a few sockets
# The whole survey may take this many timeouts, which leaves time to find out why a replica is silent.
ROUNDS = 3


@dataclass
class Findings:
    lookup_problem: str
    replicas: list[Result]

    @property
    def listed(self) -> list[Result]:
        """The replicas that discovery does not list as leaving."""
        return [each for each in self.replicas if each.state != "leaving"]


def take(exam: Exam) -> Findings:
    listing = _look_up(exam.session.runtime.target, exam.timeout)
    # If every replica is leaving, a client still calls them, so they are examined.
    addresses = sorted(set(listing.addresses or listing.leaving))
    waiting, deadline = deque(addresses), monotonic() + ROUNDS * exam.timeout
    results: dict[str, Result] = {}

    def work() -> None:
        while monotonic() < deadline:
            try:
                address = waiting.popleft()
            except IndexError:
                return
            results[address] = exam.examine(address)

    for thread in [require_thread("doctor", work) for _ in addresses[:AT_ONCE]]:
        thread.join(time_until(deadline))
    replicas = [results.get(address) or Result(address, "not checked") for address in addresses]
    leaving = [Result(address, "leaving") for address in sorted({*listing.leaving} - {*addresses})]
    return Findings(listing.problem, replicas + leaving)


def _look_up(target: Target, timeout: float) -> Listing:
    if target.finder is None:
        return Listing(target.addresses)
    source = target.finder.source()
    listings: SimpleQueue[Listing] = SimpleQueue()

    def follow() -> None:
        try:
            source.follow(listings.put, ())
        except Exception as error:
            listings.put(Listing(None, problem=f"the lookup raised {error!r}"))

    require_thread("lookup", follow)
    try:
        return listings.get(timeout=timeout)
    except Empty:
        return Listing(None, problem=f"the lookup did not answer within {timeout:g} s")
    finally:
        source.stop()
