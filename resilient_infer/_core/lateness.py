"""Whether an attempt is late. Hedging, rescues, the balancer and probing all ask here.

Sources: the hedged requests of Dean and Barroso's "The Tail at Scale". As in SWIM's failure detector, silence is
checked by a probe before it is acted on.

    slow      it has taken so long that it is an outlier among calls of its kind
    stalled   its model has given no result on that connection for far longer than is usual
    stuck     it has stalled where there is other bad news too, such as an ejection

An attempt that has begun to give output is judged by the gaps in it, and is stuck as soon as it has stalled.

All three are guesses. They steer new calls away and start copies, and never end an attempt. Time counts from when the
request was sent in full, so an upload over a slow link is not late.
"""

from __future__ import annotations

from math import inf

from .breaker import ABSENT, Cause
from .endpoints import Attempt, Candidate, Connection

STALL_FACTOR = 10  # a stall takes this many times the usual latency, which is well beyond natural variation
QUEUE_FACTOR = 3  # it also takes this many times what the server should need for all that it holds
HURRIED_FACTOR = 4  # a call with a deadline waits only half its time for both, but at least this many usual latencies
STALL_LEAST = 0.25  # a shorter silence can be our own scheduler or garbage collector
LONGEST_CALL = 60.0  # the slowest model that the defaults are meant for; it stands in where no latency is known
# Bounds on how long calls may go unanswered before a probe asks why. With the probe's timeout, the lower one
# notices a frozen server in 1.5 s, which leaves half of a 3 s deadline.
QUIET_LEAST, QUIET_MOST = 0.3, 5.0
# A gap in a stream is a stall at this many times its longest so far. It must also last this many seconds, since a
# server pauses its streams to take in new requests, and fewer if there is bad news of the server.
GAP_FACTOR, GAP_LEAST, GAP_LEAST_IF_EJECTED = 3, 3.0, 1.0
SLOWEST_UPLOAD = 100_000  # bytes a second; an upload, or a probe behind it, is given this long at most


def slow_at(attempt: Attempt) -> float:
    return inf if attempt.latency is None else _sent_at(attempt) + attempt.latency.slow


def stalls_at(attempt: Attempt) -> float:
    candidate = attempt.candidate
    if (output := attempt.output) is not None:
        # While there has been no gap to go by, the wait for the first output stands in for one.
        least = GAP_LEAST_IF_EJECTED if candidate.cause else max(GAP_LEAST, 2 * output.first_took)
        return output.silent_since + max(least, GAP_FACTOR * output.longest_gap)
    since = max(_sent_at(attempt), candidate.succeeded_at)
    usual = attempt.usual
    if usual is None:
        return since + LONGEST_CALL
    allowed = inf if attempt.call is None else attempt.call.deadline - attempt.started
    for_queue = QUEUE_FACTOR * min(candidate.slowness.pace, 1.0) * len(candidate.attempts) * usual
    return since + max(STALL_LEAST, HURRIED_FACTOR * usual, min(max(STALL_FACTOR * usual, for_queue), allowed / 2))


def is_stuck(attempt: Attempt, now: float) -> bool:
    connection = attempt.connection
    if attempt.output is not None:
        return attempt.output.silent_since < inf and (connection.liveness.is_silent or now >= stalls_at(attempt))
    if connection.liveness.is_silent:
        if not (connection.liveness.may_be_working and attempt.runs_model):
            return True
        # If a copy silences its server too, the request is most likely a long one, which would block a third.
        # The price is that there is no rescue if both servers really are frozen.
        return attempt.kind not in ("hedge", "rescue") and now >= stalls_at(attempt)
    breaker = connection.breaker if connection.breaker.cause else attempt.candidate.breaker
    was_accepted = attempt.generation < breaker.generation  # before the ejection
    if breaker.cause in (None, Cause.SILENT):  # a server that was silent has answered since
        return False
    if was_accepted and breaker.cause is Cause.WORKER_DIED:
        return attempt.runs_model  # a dead worker takes a second to fail each request in its queue
    if was_accepted and breaker.cause in ABSENT:
        return False  # a server that is stopping, or unloading the model, finishes what it has accepted
    return now >= stalls_at(attempt)


def overdue(candidate: Candidate, now: float) -> float:
    """Above 1 if the oldest attempt there is slow, and growing with its age."""
    for oldest in candidate.attempts:
        return 0.0 if oldest.latency is None or oldest.is_sending else (now - oldest.sent_at) / oldest.latency.slow
    return 0.0


def is_quiet(connection: Connection, now: float, *, has_peers: bool) -> bool:
    """Whether calls have gone unanswered for long enough to be worth a probe."""
    latency = connection.endpoint.latency or 0.0
    # With no other server to turn to, a call must be overdue to cost a probe. Some servers answer probes on the
    # thread that manages their models, so a connection that only manages them waits longest.
    if_alone = QUEUE_FACTOR * latency if connection.has_run_model else inf
    patience = latency / 2 if has_peers else if_alone
    return connection.quiet_for(now) > min(QUIET_MOST, max(QUIET_LEAST, patience))


def is_silence_explained(connection: Connection, now: float, *, work_blocks_probes: bool) -> bool:
    """Whether what a connection carries could have held up a probe for this long, if its server is well."""
    quiet_for, latency = connection.quiet_for(now), connection.endpoint.latency
    if work_blocks_probes and quiet_for < _far_beyond(latency, max(connection.backend.running, 1)):
        return True
    longest = max((_far_beyond(each.usual) for each in connection.attempts), default=0.0)
    return quiet_for < min(longest, longest_upload(connection))


def longest_upload(connection: Connection) -> float:
    """How long its requests could take to arrive. The last bytes of one that has been sent may still be in a buffer."""
    return sum(each.size for each in connection.attempts) / SLOWEST_UPLOAD


def _sent_at(attempt: Attempt) -> float:
    """An upload to a server that has frozen or vanished never ends, so it is not believed for ever."""
    if not attempt.is_sending:
        return attempt.sent_at
    if attempt.connection.breaker.cause is not None:
        return attempt.started
    usual = attempt.usual
    return attempt.started + min(attempt.size / SLOWEST_UPLOAD, inf if usual is None else STALL_FACTOR * usual)


def _far_beyond(latency: float | None, calls: int = 1) -> float:
    return LONGEST_CALL if latency is None else STALL_FACTOR * latency * calls
