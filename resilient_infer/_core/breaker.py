"""A circuit breaker with slow start: whether a connection, or one model on it, may be given calls.

Sources: the circuit breaker of Finagle's failure accrual, with Envoy's growing ejection time and TCP's slow start.

    up --ejection--> out --time, or a probe--> one trial call --success--> slow start --> up
                      ^-------------------------------failure--'

Only a real call brings it back, since a server can pass its probes with every worker dead.
"""

from __future__ import annotations

from enum import IntEnum, auto
from math import inf
from random import Random

from .._records import ReplicaState

# An ejection is short at first, since most failures are a restart. It doubles up to a cap, so that a recovery is
# never hidden for long.
FIRST_EJECTION, LONGEST_EJECTION = 1.0, 30.0
JITTER = 0.2  # keeps many clients from trying at the same moment
# In slow start each success allows one more call in flight, until this many are allowed.
SLOW_START_ENDS = 32
# For calls with nowhere else to go, the number allowed also doubles this often, so 1,000 waiters take a second.
DOUBLES_EVERY = 0.1


class Cause(IntEnum):
    """Why something is ejected. As a last resort, the earlier causes are tried first."""

    UNREACHABLE = auto()
    NOT_READY = auto()
    FAILING = auto()
    WORKER_DIED = auto()
    MISSING = auto()
    SILENT = auto()

    @property
    def is_transient(self) -> bool:
        """Whether it ends by itself, so that calls should wait for that."""
        return self <= Cause.NOT_READY


# With these causes the server works, but is not serving the model.
ABSENT = (Cause.NOT_READY, Cause.MISSING)


class Breaker:
    def __init__(self) -> None:
        self.cause: Cause | None = None
        self.why = ""
        self.reply: object = None  # the failure, to be raised by calls that wait in vain
        self.generation = 0  # of the last ejection; what was sent in an earlier one is stale news
        self.since = -inf  # when it was first ejected for this cause
        self.has_passed_probe = False  # a probe has found nothing wrong since the last ejection
        self.is_unrestricted = True  # neither ejected nor in slow start
        self.admitted: set[object] = set()  # the attempts that count against slow start
        self._ejected_at = self._until = -inf
        self._ejections = 0
        self._allowed = SLOW_START_ENDS
        self._first_admitted_at: float | None = None

    def state(self, now: float) -> ReplicaState:
        if self.cause is None:
            return "up"
        return "out" if now < self._until else "recovering"

    def eject(self, cause: Cause, why: str, reply: object, generation: int, now: float, random: Random) -> None:
        if cause is not self.cause:
            self.since = now
        self.cause, self.why, self.reply, self.generation = cause, why, reply, generation
        self._ejected_at, self.has_passed_probe = now, False
        if cause in (Cause.UNREACHABLE, Cause.SILENT):
            # A trial could hang here, or be cut off with no proof that it did not run. A probe takes that risk.
            self._until = inf
        else:
            length = min(LONGEST_EJECTION, FIRST_EJECTION * 2 ** min(self._ejections, 10))
            self._until = now + length * (1 - JITTER * random.random())
        self._ejections += 1
        self.start_slowly()

    def start_slowly(self) -> None:
        self.is_unrestricted, self._allowed, self._first_admitted_at = False, 1, None
        self.admitted.clear()

    def allow_trial(self, now: float) -> None:
        """Lets the trial start now."""
        self._until, self.has_passed_probe = min(self._until, now), True

    @property
    def ejected_at(self) -> float:
        """The latest time, unless it has worked or its process has been replaced since."""
        return self._ejected_at if self._ejections and self.cause is not None else -inf

    def forgive(self, now: float) -> None:
        """The process that misbehaved has been replaced."""
        self._ejections, self._until = 0, min(self._until, now)

    def record_success(self) -> None:
        self.cause, self.why, self.reply = None, "", None
        self._allowed += 1
        if self._allowed >= SLOW_START_ENDS:
            self.is_unrestricted, self._ejections = True, 0

    def has_room(self, now: float) -> bool:
        return self.is_unrestricted or (self.state(now) != "out" and len(self.admitted) < self._allowed)

    def has_room_if_pressed(self, now: float) -> bool:
        """Like `has_room`, for a call that would otherwise wait."""
        if self.is_unrestricted:
            return True
        # A proxy may not pass probes on to the model, so waiting calls try it now and then too.
        is_due = self.cause is Cause.NOT_READY and now >= self._ejected_at + FIRST_EJECTION
        if self.state(now) == "out" and not is_due:
            return False
        if self._first_admitted_at is None:
            return True
        doublings = min(int((now - self._first_admitted_at) / DOUBLES_EVERY), 30)
        return len(self.admitted) < self._allowed << doublings

    def admit(self, attempt: object, now: float) -> None:
        if not self.is_unrestricted:
            self.admitted.add(attempt)
            if self._first_admitted_at is None:
                self._first_admitted_at = now

    def release(self, attempt: object) -> None:
        self.admitted.discard(attempt)
