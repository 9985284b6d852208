"""What TorchServe's errors mean. Codes and texts are those of 0.12.

Over gRPC an error is its message, a newline and the name of a Java exception. `http_status` spells those of REST
in the same way. Whatever a handler raises is named InternalServerException, so an error with any other name proves
that the handler did not run.
"""

from __future__ import annotations

from dataclasses import replace

from .._core.terms import CallSpec, Scope, Server, Verdict
from .._transport.base import Reply
from .._triton.core.terms import TritonSpec
from .base import BUSY, FAULT, MODEL, NOT_READY, REJECTED, UNKNOWN_MODEL, WORKER_RESTARTS, Rule, first_match

# A cancel that crosses the reply restarts the worker. Probes are answered by the front end, whatever workers do.
TRAITS = Server(survives_cancel=False, answers_while_busy=True)

# The queue is full, or there are no workers. As BUSY, a replica with none would use up the retry budget and would
# not be waited for. As NOT_READY, calls go elsewhere or wait.
_NO_WORKER = replace(NOT_READY, scope=Scope.QUEUE_OR_MODEL, why="its queue is full, or the model has no workers")

_HAS_NO_WORKER = f'Model "{MODEL}" has no worker to serve inference request'
_NOT_FOUND = rf"Model (not found|version: \S+ does not exist for model): {MODEL}"
_FROM_THE_HANDLER = r".*\n(org\.pytorch\.serve\.http\.)?InternalServerException\Z"
_FAILED = ("429", "500", "502", "503", "504", "507", "UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL")

_RULES = (
    Rule(("500", "507", "INTERNAL", "RESOURCE_EXHAUSTED"), r"Worker died\.", WORKER_RESTARTS),
    # A handler picks its own status and words, such as 503 "Prediction failed". Whichever they are, it has run.
    Rule(_FAILED, _FROM_THE_HANDLER, FAULT),
    Rule(("400", "404", "INVALID_ARGUMENT", "NOT_FOUND"), _FROM_THE_HANDLER, REJECTED),
    Rule(("503", "INTERNAL"), _HAS_NO_WORKER, _NO_WORKER),
    Rule(("404", "INTERNAL"), _NOT_FOUND + r"(\n[\w.]*NotFoundException)?\Z", UNKNOWN_MODEL),
    Rule(("400", "PERMISSION_DENIED"), r"Token Authorization failed", REJECTED),
)


def classify(spec: CallSpec, reply: Reply) -> Verdict | None:
    """None if the words are not TorchServe's."""
    verdict = first_match(_RULES, reply, spec.model)
    # For a sequence, this error may mean that it has expired. Waiting would not help, and the replica is not at fault.
    return BUSY if verdict is _NO_WORKER and TritonSpec.of(spec).sequence is not None else verdict
