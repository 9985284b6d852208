"""What becomes of an attempt that nobody waits for any more: it is cancelled, or it runs on and counts as load.

Source: the cancelling of outstanding copies in Dean and Barroso's "The Tail at Scale". Not every server survives that.
"""

from __future__ import annotations

from ..policy import Policy
from .effects import Abort, Effect
from .endpoints import Attempt
from .lateness import LONGEST_CALL, STALL_FACTOR
from .terms import Server, Wire
from .waiting import Waiters

SPARED_LIFETIME = 300.0  # where a cancel does harm; well beyond the 120 s after which such servers give up themselves
MAX_ABANDONED = 1024  # each holds its request in memory


class Cancellation:
    def __init__(self, wire: Wire, waiters: Waiters, effects: list[Effect]) -> None:
        self._wire, self._waiters, self._effects = wire, waiters, effects
        self.abandoned: dict[Attempt, float] = {}  # until when each may run on

    def grace(self, attempt: Attempt, policy: Policy, server: Server | None, *, has_deadline: bool) -> float:
        """How long an attempt is to run on after its caller has gone. 0 if it is to be cancelled then."""
        if policy.cancel_losers or not attempt.runs_model:
            return 0.0
        if self._wire.cancel_harms_server:
            return SPARED_LIFETIME
        # A server that takes one request at a time is still busy with it, and only its reply says until when.
        holds_slot = policy.max_in_flight and not (server and server.answers_while_busy)
        is_still_load = self._wire.awaits_late_replies and has_deadline
        return _lifetime(attempt) if attempt.latency is not None and (holds_slot or is_still_load) else 0.0

    def call_gave_up(self, attempt: Attempt, now: float, *, is_cancelled: bool) -> None:
        # A late reply is worth hearing after a deadline. After a cancel the caller wants the socket closed.
        is_spared = attempt.spared_for and not (is_cancelled and self._wire.awaits_late_replies)
        if is_spared and len(self.abandoned) < MAX_ABANDONED:
            self._abandon(attempt, now + attempt.spared_for)
        else:
            self.abort(attempt, now)

    def lost_race(self, attempt: Attempt, policy: Policy, now: float) -> None:
        """Another attempt has answered the call."""
        if attempt.spared_for:
            self.call_gave_up(attempt, now, is_cancelled=False)
            return
        if self._runs_on(attempt, policy) and len(self.abandoned) < MAX_ABANDONED:
            self._abandon(attempt, now + _lifetime(attempt))
        else:
            self.abort_loser(attempt, now)

    def spare_as_loser(self, attempt: Attempt, policy: Policy) -> None:
        """Its call is about to be given up, by our choice and not the caller's. Closing a socket harms no server."""
        if self._wire.cancel_stops_work and self._runs_on(attempt, policy):
            attempt.spare(_lifetime(attempt))

    def _runs_on(self, loser: Attempt, policy: Policy) -> bool:
        cancel = policy.cancel_losers
        if cancel is None:
            server = loser.connection.liveness.server
            is_safe = server is not None and server.survives_cancel and self._wire.cancel_stops_work
            cancel = is_safe and not loser.is_trial  # a trial runs on, or its endpoint would never be judged
        return not cancel and loser.latency is not None

    def abort_loser(self, attempt: Attempt, now: float) -> None:
        if attempt.latency is not None and attempt.kind == "first":
            attempt.record_duration(now)  # it took at least this long, and its slowness would otherwise go unseen
        self.abort(attempt, now)

    def abort(self, attempt: Attempt, now: float) -> None:
        self._effects.append(Abort(attempt))
        self.cut_off(attempt, now)

    def cut_off(self, attempt: Attempt, now: float) -> None:
        """It has ended on our side of the wire, and will not be reported."""
        usual = attempt.usual
        attempt.mark_aborted()
        if self._wire.cancel_stops_work or usual is None or attempt.call is None:
            self.finish(attempt)
        else:  # the server does not notice, so the attempt is load for as long as it is likely to run
            self._abandon(attempt, now + usual)

    def finish(self, attempt: Attempt) -> None:
        if attempt.call is None:
            del self.abandoned[attempt]
        attempt.finish()
        if self._waiters.queued:
            self._waiters.offer_slot()

    def _abandon(self, attempt: Attempt, until: float) -> None:
        attempt.abandon()
        self.abandoned[attempt] = until


def _lifetime(attempt: Attempt) -> float:
    return max(LONGEST_CALL, STALL_FACTOR * (attempt.usual or 0.0))
