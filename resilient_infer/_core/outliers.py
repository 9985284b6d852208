"""Outlier detection: which failures eject a connection, or one model on it. Source: Envoy's outlier detection.

    endpoint refused or unreachable   the connection is ejected
    connection broke                  it is probed, and ejected after several losses in a row
    model refused, or worker died     the model is ejected on that connection
    model raised                      likewise, after several faults that another endpoint did not repeat
    several models are to blame       the connection is ejected, so that the other models need not find out

Any error reply also counts towards the weight by which the balancer avoids a candidate.
"""

from __future__ import annotations

from dataclasses import replace
from random import Random

from .._records import Outcome, ReplicaState
from .breaker import ABSENT, Breaker, Cause
from .effects import Effect
from .endpoints import Attempt, Candidate, Connection
from .events import ReplicaChanged
from .lookups import AllLookups
from .membership import Membership
from .terms import Finding, Progress, Scope, Verdict

# Two failures in a row can be chance. With three, a bad endpoint gets under 1% of first attempts.
STRIKES = 3
# Some servers refuse a model that is loading and one that is gone in the same words, and a probe tells which. Its
# finding holds this long, so that calls to a model that is gone fail at once.
MISSING_HOLDS = 1.0

NOT_LOADED = Verdict(Outcome.UNKNOWN_MODEL, Progress.NOT_RUN, Scope.MODEL, why="the model is not loaded")


class OutlierDetector:
    def __init__(
        self, target: str, membership: Membership, lookups: AllLookups, effects: list[Effect], random: Random
    ) -> None:
        self._target, self._membership, self._lookups = target, membership, lookups
        self._effects, self._random = effects, random
        self.generation = 0  # rises with each ejection and each broken connection

    def interpret(self, attempt: Attempt, verdict: Verdict, now: float) -> Verdict:
        """Corrects a failure's verdict by what else is known."""
        if verdict.progress is not Progress.NOT_RUN and not attempt.resendable:
            if verdict.outcome is Outcome.NOT_SENT:  # without proof, the call's record must not claim that
                return replace(verdict, outcome=Outcome.LOST, progress=Progress.LOST, waiting_helps=False)
            return verdict
        hosted = attempt.candidate.hosted
        is_loading = verdict.is_refusal and verdict.scope is Scope.MODEL and verdict.waiting_helps
        is_gone = hosted.finding is Finding.MISSING and now - hosted.found_at < MISSING_HOLDS
        return NOT_LOADED if is_loading and is_gone else verdict

    def succeeded(self, attempt: Attempt, now: float, *, is_awaited: bool) -> None:
        connection, candidate = attempt.connection, attempt.candidate
        connection.liveness.answered(attempt.generation, now, to_call=True)
        if attempt.runs_model:
            attempt.record_success(now, is_awaited=is_awaited)
        if not candidate.hosted.was_seen:
            candidate.mark_seen()
        is_unrestricted = connection.breaker.is_unrestricted and candidate.breaker.is_unrestricted
        if not is_unrestricted or connection.failing or connection.endpoint.out:
            self._readmit_connection(attempt, now)
            # Any success shows that the model is there, but only an inference shows that it works.
            if attempt.runs_model or candidate.breaker.cause in ABSENT:
                self._readmit(attempt, candidate)
                if candidate.breaker.cause is None:
                    candidate.mark_working()

    def failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        connection = attempt.connection
        if verdict.outcome in (Outcome.DEADLINE, Outcome.CANCELLED):
            return  # the caller's doing, which says nothing about the server
        if verdict.scope not in (Scope.CONNECTION, Scope.ENDPOINT):
            connection.liveness.answered(attempt.generation, now, to_call=True)
            self._model_failed(attempt, verdict, reply, now)
        elif not verdict.is_refusal:
            self._connection_broke(attempt, verdict, reply, now)
        elif verdict.waiting_helps:
            self.unreachable(connection, verdict.why, reply, attempt.generation, now)
        else:
            self.eject(connection, None, Cause.FAILING, verdict.why, reply, attempt.generation, now)

    def blame(self, attempt: Attempt, reply: object, now: float) -> None:
        """Another endpoint answered the request that this attempt failed."""
        candidate, why = attempt.candidate, "it fails requests that other replicas answer"
        candidate.record_blame()
        if candidate.blames >= STRIKES:
            self.eject(attempt.connection, candidate, Cause.FAILING, why, reply, attempt.generation, now)
        self._eject_for_several_models(attempt, reply, now)

    def loser_expired(self, attempt: Attempt, now: float) -> None:
        """A model that hangs while probes pass gives no other sign than attempts that lose and then never end."""
        is_loser = attempt.kind == "first" and not (attempt.aborted or attempt.spared_for)
        has_succeeded_lately = attempt.candidate.succeeded_at >= (attempt.started + now) / 2
        if is_loser and not has_succeeded_lately and attempt.connection.breaker.cause is None:
            self.blame(attempt, None, now)

    def unreachable(self, connection: Connection, why: str, reply: object, generation: int, now: float) -> None:
        was_reachable = connection.breaker.cause is not Cause.UNREACHABLE
        if self.eject(connection, None, Cause.UNREACHABLE, why, reply, generation, now):
            connection.liveness.unreachable()
            connection.endpoint.was_unreachable()
            for candidate in connection.failing if was_reachable else ():
                candidate.forgive(now)  # whatever answers here next is a new process

    def eject(
        self,
        connection: Connection,
        candidate: Candidate | None,
        cause: Cause,
        why: str,
        reply: object,
        generation: int,
        now: float,
    ) -> bool:
        """Ejects the candidate, or with none the connection. False if news from that `generation` is stale."""
        breaker, label = _breaker_and_label(connection, candidate)
        if generation < breaker.generation:
            return False
        # Log once for the endpoint, not once for each of its connections.
        announced = connection.endpoint.out.get(label)
        if breaker.cause is not cause and (announced is None or announced is breaker):
            connection.endpoint.went_out(label, breaker)
            self._announce(connection, candidate, "out", why)
        if candidate is None and breaker.cause is None:
            for hosted in connection.endpoint.hosted.values():
                hosted.limits.lift(now)
        self.generation += 1
        breaker.eject(cause, why, reply, self.generation, now, self._random)
        self._membership.failed(connection, cause, now)
        if candidate is not None:
            candidate.mark_failing()
        else:
            self._lookups.endpoint_failed(connection.route.priority)
        return True

    def _connection_broke(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        connection, liveness = attempt.connection, attempt.connection.liveness
        if attempt.generation < liveness.doubted_generation:
            return  # one break loses every attempt on the connection, and counts once
        self.generation += 1
        liveness.lost(self.generation)
        self._membership.failed(connection, None, now)
        self._lookups.endpoint_failed(connection.route.priority)
        if liveness.losses >= STRIKES and connection.breaker.cause is not Cause.SILENT:
            self.eject(connection, None, Cause.FAILING, verdict.why, reply, attempt.generation, now)

    def _model_failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        candidate, cause = attempt.candidate, _cause_of(attempt, verdict)
        if cause is Cause.WORKER_DIED:
            candidate.record_blame()
        may_be_broken = cause is Cause.WORKER_DIED or verdict.scope is Scope.REQUEST_OR_MODEL
        if not (may_be_broken and self._eject_for_several_models(attempt, reply, now)):
            self._readmit_connection(attempt, now)
        if cause is Cause.NOT_READY:
            candidate.mark_seen()
            candidate.hosted.refused(now)
            candidate.record_against_connection()
        if cause is not None:
            self.eject(attempt.connection, candidate, cause, verdict.why, reply, attempt.generation, now)
        elif verdict.scope is Scope.QUEUE_OR_MODEL:
            attempt.record_refusal(now, is_full=True)
        else:
            if verdict.scope is Scope.QUEUE:
                attempt.record_refusal(now, is_full=False)
            if attempt.runs_model:
                candidate.record_error()
            if verdict.scope is not Scope.REQUEST and candidate.breaker.cause in ABSENT:
                self._readmit(attempt, candidate)  # the reply shows that the model is there

    def _eject_for_several_models(self, attempt: Attempt, reply: object, now: float) -> bool:
        connection = attempt.connection
        if len(connection.blamed_models) < STRIKES or connection.breaker.cause is Cause.UNREACHABLE:
            return False
        self.eject(connection, None, Cause.FAILING, "it fails several models", reply, attempt.generation, now)
        return True

    def _readmit_connection(self, attempt: Attempt, now: float) -> None:
        if attempt.connection.breaker.cause is Cause.SILENT:
            attempt.connection.breaker.allow_trial(now)  # even a stale reply ends a silence
        self._readmit(attempt, None)

    def _readmit(self, attempt: Attempt, candidate: Candidate | None) -> None:
        connection, endpoint = attempt.connection, attempt.connection.endpoint
        breaker, label = _breaker_and_label(connection, candidate)
        if attempt.generation < breaker.generation:
            return  # a stopping server still finishes the calls that it accepted earlier
        if not breaker.is_unrestricted:
            breaker.record_success()
        if label in endpoint.out and attempt.generation >= endpoint.out[label].generation:
            endpoint.came_back(label)
            self._announce(connection, candidate, "up", "it answered a call")

    def _announce(self, connection: Connection, candidate: Candidate | None, state: ReplicaState, why: str) -> None:
        model = "" if candidate is None else candidate.model.label
        self._effects.append(ReplicaChanged(self._target, model, connection.route.address, state, why))


def _breaker_and_label(connection: Connection, candidate: Candidate | None) -> tuple[Breaker, str | None]:
    return (connection.breaker, None) if candidate is None else (candidate.breaker, candidate.model.label)


def _cause_of(attempt: Attempt, verdict: Verdict) -> Cause | None:
    """The cause for which a model's failure ejects it at once, if any."""
    candidate = attempt.candidate
    if verdict.scope is Scope.MODEL:
        if not verdict.is_refusal:
            return Cause.WORKER_DIED
        return Cause.NOT_READY if verdict.waiting_helps else Cause.MISSING
    if verdict.scope is Scope.QUEUE_OR_MODEL:
        # If it holds other calls, its queue is full, and an ejection would leave it idle when it is needed most.
        # Without workers it refuses those too, and the last refusal ejects it.
        is_full = attempt.latency is not None and candidate.hosted.in_flight and candidate.cause is None
        return None if is_full else Cause.NOT_READY
    if verdict.scope is Scope.REQUEST_OR_MODEL and candidate.breaker.cause in (Cause.FAILING, Cause.WORKER_DIED):
        return candidate.breaker.cause  # it has failed its trial
    return None
