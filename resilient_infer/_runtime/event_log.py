"""The log of one target: a line for each event, and in a storm of them a summary."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from math import inf

from .._core.events import Event, FailedOver, LookupFailed, ReplicaChanged, Waiting, brief

_log = logging.getLogger("resilient_infer")

WINDOW = 30.0
# In one window. A rolling restart fits, and an outage of hundreds of replicas or models does not.
LINES_OF_A_KIND = 20
LINES_ON_A_SUBJECT = 6  # so that one replica that flaps does not crowd out the others
MAX_HELD = 20_000  # subjects; beyond that, events are only counted
MAX_LINE, MAX_NAME = 600, 60  # characters
EXAMPLES = 3


class EventLog:
    def __init__(self, target: str) -> None:
        self._target = brief(target)
        self._lock = threading.Lock()
        self._window_ends = -inf
        self._written: Counter[object] = Counter()
        self._held: dict[object, Event] = {}  # the latest on each subject
        self._held_count = 0

    def write(self, event: Event, now: float) -> None:
        level = _level(event)
        # A program that has set up no logging gets warnings on stderr, and would not want those that calls survive.
        if not _log.isEnabledFor(level) or (isinstance(event, ReplicaChanged) and not _log.hasHandlers()):
            if self._held:
                self._supersede(event)
            return
        if level > logging.DEBUG:
            self.catch_up(now)
            if not self._admit(event, now):
                level = logging.DEBUG
        if _log.isEnabledFor(level):
            line = str(event)
            _log.log(level, "%s", line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]}...")

    def _supersede(self, event: Event) -> None:
        """A summary must not call a replica out that has come back, even if such lines are not wanted."""
        with self._lock:
            if _subject(event) in self._held:
                self._held[_subject(event)] = event

    def _admit(self, event: Event, now: float) -> bool:
        kind, subject = type(event), _subject(event)
        with self._lock:
            if now >= self._window_ends:
                self._window_ends = now + WINDOW
                self._written.clear()
            if self._written[kind] < LINES_OF_A_KIND and self._written[subject] < LINES_ON_A_SUBJECT:
                self._written.update((kind, subject))
                return True
            self._held_count += 1
            if len(self._held) < MAX_HELD or subject in self._held:
                self._held[subject] = event
            return False

    def catch_up(self, now: float, *, is_last_chance: bool = False) -> None:
        """Sum up what was held back, once its window has ended."""
        if not self._held or (now < self._window_ends and not is_last_chance):
            return
        with self._lock:
            held, count = list(self._held.values()), self._held_count
            self._held, self._held_count = {}, 0
        if held:
            level = max(map(_level, held))
            _log.log(level, "%s: %d more events were logged at DEBUG only. %s", self._target, count, _summary(held))


def _level(event: Event) -> int:
    if isinstance(event, ReplicaChanged):
        return logging.WARNING if event.state == "out" else logging.INFO
    if isinstance(event, FailedOver):
        return logging.WARNING if event.priority else logging.INFO
    return logging.WARNING if isinstance(event, Waiting | LookupFailed) else logging.DEBUG


def _subject(event: Event) -> object:
    return type(event), event.model, getattr(event, "replica", "")


def _summary(events: list[Event]) -> str:
    groups: dict[str, list[str]] = {}
    for event in events:
        if isinstance(event, ReplicaChanged):
            what = "up" if event.state == "up" else f"{event.state} ({event.why})"
            who = f"{event.model[:MAX_NAME]!r} on {event.replica}" if event.model else event.replica
        elif isinstance(event, FailedOver):
            what, who = f"sent to {brief(event.to)}", repr(event.model[:MAX_NAME])
        elif isinstance(event, Waiting):
            what, who = "waited for", repr(event.model[:MAX_NAME])
        else:
            what, who = "failing", str(event)[:MAX_LINE]
        groups.setdefault(what, []).append(who)
    parts = (
        f"{len(members)} {what}: {', '.join(members[:EXAMPLES])}{', ...' * (len(members) > EXAMPLES)}"
        for what, members in sorted(groups.items(), key=lambda group: -len(group[1]))
    )
    return f"At the last of them: {'; '.join(parts)}"
