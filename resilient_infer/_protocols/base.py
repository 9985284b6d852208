"""The interface that the runtime needs from every family of servers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from .._core.terms import CallSpec, ProbeResult, Progress, Question, Scope, Verdict
from .._records import Outcome, Reason
from .._transport.base import Reply

ANY_STATUS = "?"  # the status of an error that has only a message, as on a Triton stream

# These failures of a connection are the same over every transport.
NOT_SENT = Verdict(Outcome.NOT_SENT, Progress.NOT_RUN, Scope.ENDPOINT, waiting_helps=True, why="it cannot be reached")
NO_DESCRIPTOR = replace(NOT_SENT, scope=Scope.PROCESS, why=Reason.NO_DESCRIPTORS.value)
TLS_REFUSED = Verdict(
    Outcome.CALLER_ERROR, Progress.NOT_RUN, Scope.ENDPOINT, why="its TLS settings and ours do not agree"
)
LOST = Verdict(Outcome.LOST, Progress.LOST, Scope.CONNECTION, why="its connections keep breaking")

SUCCESS = Verdict(Outcome.SUCCESS)
# A model can raise the same errors as the next three, or pass them on from a server that it calls, so they do not
# prove that the request did not run. The first two can be checked by asking the server whether the model is ready.
# Nothing can show afterwards that a queue was full.
NOT_READY = Verdict(
    Outcome.NOT_READY,
    Progress.UNCONFIRMED,
    Scope.MODEL,
    waiting_helps=True,
    why="the model is loading, or the server is stopping",
)
UNKNOWN_MODEL = Verdict(Outcome.UNKNOWN_MODEL, Progress.UNCONFIRMED, Scope.MODEL, why="it does not have the model")
BUSY = Verdict(Outcome.BUSY, Progress.PROBABLY_NOT_RUN, Scope.QUEUE, waiting_helps=True)
WORKER_DIED = Verdict(Outcome.LOST, Progress.LOST, Scope.MODEL, why="a worker of the model died")
WORKER_RESTARTS = replace(WORKER_DIED, waiting_helps=True)  # on a server that starts another by itself
FAULT = Verdict(Outcome.FAULT, scope=Scope.REQUEST_OR_MODEL)
REJECTED = Verdict(Outcome.CALLER_ERROR)

# In a rule's pattern, this matches only the name of the model that was called. An error that names another model
# was passed on by ours, which had therefore begun to run.
MODEL = r"(?P<model>.*?)"


class Change:
    """A message that changes a server, which may have no need of that."""

    model = ""
    needless: tuple[str, ...] = ()  # the statuses by which it says so; they must not keep the change from the others


@dataclass(slots=True)
class Replies(Reply):
    """Those of several replicas to one request."""

    each: Sequence[Reply] = ()


def replies_in(reply: Reply) -> Sequence[Reply]:
    return reply.each if isinstance(reply, Replies) else (reply,)


class ServerProtocol(Protocol):
    is_grpc: bool
    lists_models: bool
    on_other_wire: str  # what its user can do about a port that speaks HTTP in place of gRPC, or the reverse

    def list_models(self, ask: Callable[[Any], Reply]) -> list[str] | None:
        """Those that one server has loaded. None if it does not say."""

    def classify(self, spec: CallSpec, message: Any, reply: Reply) -> Verdict: ...

    def probe(self, ask: Callable[[Any], Reply], model: tuple[str, str] | None, identify: bool) -> ProbeResult:
        """`ask` sends one message and blocks for its reply. `model` is a name and a version."""

    def is_serving(self, spec: CallSpec, reply: Reply) -> bool | None:
        """Whether the reply to `MODEL_READY` shows a server that takes calls to the model. None if it does not say."""

    def question(self, question: Question, model: str, version: str = "") -> Any:
        """The request that puts this question to a server."""

    def answer(self, question: Question, reply: Reply) -> object:
        """What `plans` expects for that question, from a successful reply."""

    def merge(self, spec: CallSpec, replies: list[Reply]) -> Reply: ...


class Rule(NamedTuple):
    """One row of a table from failure to outcome."""

    statuses: tuple[str, ...]
    pattern: str  # must match at the start of the message, since models quote the errors of others
    verdict: Verdict


def proven(verdict: Verdict) -> Verdict:
    """The verdict for an error that is known to come from the server's front end, so that no model has run."""
    return replace(verdict, progress=Progress.NOT_RUN) if verdict.is_refusal else verdict


def doubted(verdict: Verdict) -> Verdict:
    """The verdict for an error that may be a model's own, so that the request may have run."""
    return replace(verdict, progress=Progress.PROBABLY_NOT_RUN) if verdict.is_refusal else verdict


def first_match(rules: Iterable[Rule], reply: Reply, model: str = "") -> Verdict | None:
    for rule in rules:
        if reply.status == ANY_STATUS or reply.status in rule.statuses:
            match = re.match(rule.pattern, reply.message, re.DOTALL)
            if match and match.groupdict().get("model", model) == model:
                return rule.verdict
    return None


def is_at_least(version: str, first: tuple[int, int]) -> bool:
    """False for a version that cannot be read."""
    release = re.match(r"(\d+)\.(\d+)", version)
    return release is not None and (int(release[1]), int(release[2])) >= first


def header(reply: Reply, name: str) -> str | None:
    """`name` is in lower case. An error over gRPC has trailers alone, so those count too."""
    for key, value in (*reply.headers, *reply.trailers):
        if key.lower() == name:
            return str(value)
    return None
