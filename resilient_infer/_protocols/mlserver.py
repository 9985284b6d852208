"""What MLServer's errors mean. Codes and texts are those of 1.7."""

from __future__ import annotations

from .._core.terms import CallSpec, Server, Verdict
from .._transport.base import Reply
from .base import MODEL, NOT_READY, REJECTED, UNKNOWN_MODEL, WORKER_RESTARTS, Rule, first_match

# Without parallel workers, a `predict` that blocks holds up every probe.
TRAITS = Server(survives_cancel=True, answers_while_busy=False)

_NAMED = rf"Model {MODEL} (with version \S* )?"
_RULES = (
    # Only the text tells this from bad input.
    Rule(("400", "INVALID_ARGUMENT"), _NAMED + r"is not ready yet\.\Z", NOT_READY),
    Rule(("404", "NOT_FOUND", "INVALID_ARGUMENT"), _NAMED + r"not found\Z", UNKNOWN_MODEL),
    # MLServer's ModelReady does not catch this exception, so gRPC reports it as UNKNOWN.
    Rule(("UNKNOWN",), r"Unexpected <class 'mlserver\.errors\.ModelNotFound'>: " + _NAMED + "not found", UNKNOWN_MODEL),
    Rule(("500", "INTERNAL"), r"Worker process stopped unexpectedly", WORKER_RESTARTS),
    # MLServer raises this while it has no worker, until a new one has started. Over HTTP the text is hidden.
    Rule(("INTERNAL",), r"coroutine raised StopIteration\Z", WORKER_RESTARTS),
    # The data does not fit the shape. Without parallel workers HTTP hides the text, so there this counts as a fault.
    Rule(("INTERNAL",), r"unpack requires a buffer of \d+ bytes|cannot reshape array of size", REJECTED),
    Rule(("500",), r"builtins\.ValueError: cannot reshape array of size", REJECTED),
)


def classify(spec: CallSpec, reply: Reply) -> Verdict | None:
    """None if the words are not MLServer's."""
    return first_match(_RULES, reply, spec.model)
