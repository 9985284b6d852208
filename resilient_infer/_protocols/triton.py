"""What Triton's errors mean. Codes and texts are those of 2.51, and of the sources of 2.73."""

from __future__ import annotations

import re

from .._core.terms import CallSpec, Server, Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._triton.core.terms import TritonSpec, UnknownRegion, UnknownSequence
from .base import (
    ANY_STATUS,
    BUSY,
    MODEL,
    NOT_READY,
    REJECTED,
    UNKNOWN_MODEL,
    WORKER_DIED,
    Rule,
    doubted,
    first_match,
    is_at_least,
)

# Before this release a cancellation can race the reply and crash the server.
FIRST_TO_SURVIVE_CANCEL = (2, 59)
MODEL_NOT_READY = "Model version not ready"  # how the check of a model says no over HTTP

# A request that depends on a server's state has a parameter of one of these names.
SEQUENCE_MARK, SHARED_MEMORY_MARK = b"sequence_id", b"shared_memory_region"

_ID = r"(\[request id: .*?\] )?"
TOO_MANY_ROWS = re.compile(_ID + r"inference request batch-size must be <= (\d{1,9}) for '(.*)'\Z", re.DOTALL)
_UNKNOWN = f"Request for unknown model: '{MODEL}' "
_STOPPING = _ID + r"(Server not ready|Server exiting|Server is stopping|GRPC server is shutting down)"
_QUEUE_FULL = _ID + r"(Exceeds maximum queue size|Request timeout expired)"
_NO_REGION = _ID + r"Unable to find (system |cuda )?shared memory region"
_STUB_DEAD = r"(Stub process ('[^']*' )?is not healthy|Failed to obtain the health mutex)"
# Triton puts these prefixes before the error of an inner model: a step of an ensemble, or one called from Python.
_ENSEMBLE = r"in ensemble '[^']*', "
_RAISED = r"Failed to process the request\(s\) for model (instance )?'[^']*', message: (TritonModelException: )?"
_CALLED = r"Model \S+ - Error when running inference: "
_INNER = rf"({_ENSEMBLE}|{_RAISED})*({_ENSEMBLE}|{_CALLED})"
# The outer model had begun, and earlier steps may have run.
_INNER_NOT_READY = doubted(NOT_READY)
_REGION_UNKNOWN = UnknownRegion(Outcome.CALLER_ERROR)
# The table is written in gRPC's codes. HTTP's 400 stands for several of them, so only its text is matched.
_CODES = {"404": "NOT_FOUND", "500": "INTERNAL", "503": "UNAVAILABLE", "400": ANY_STATUS}

_RULES = (
    Rule(("NOT_FOUND", "UNAVAILABLE"), _UNKNOWN + r"has no available versions", NOT_READY),
    Rule(("NOT_FOUND", "UNAVAILABLE"), _UNKNOWN + r"version \d+ is not at ready state", NOT_READY),
    # With --model-namespacing, an unloaded model gets these words in place of the two above.
    Rule(("NOT_FOUND",), f"Identifier of model '{MODEL}' is not found in global map", NOT_READY),
    # The code is INVALID_ARGUMENT for a model that was never loaded, if --model-namespacing is on.
    Rule(("NOT_FOUND", "UNAVAILABLE", "INVALID_ARGUMENT"), _UNKNOWN + r"(version \d+ )?is not found", UNKNOWN_MODEL),
    Rule(("UNAVAILABLE",), _STOPPING, NOT_READY),
    Rule(("UNAVAILABLE",), "This protocol is restricted, expecting header", REJECTED),
    Rule(("UNAVAILABLE",), _QUEUE_FULL, BUSY),
    Rule(("UNAVAILABLE", "INTERNAL"), _INNER + _STOPPING, _INNER_NOT_READY),
    Rule(("UNAVAILABLE", "INTERNAL"), _INNER + _QUEUE_FULL, BUSY),
    # Triton unloads an ensemble with its steps. A name in Python code can be wrong for good, so that is a fault.
    Rule(
        ("NOT_FOUND", "UNAVAILABLE"),
        rf"({_ENSEMBLE})+Request for unknown model: '[^']*' (has no available versions|version \d+ is not at ready)",
        _INNER_NOT_READY,
    ),
    Rule(("INTERNAL",), rf"({_ENSEMBLE}|{_RAISED})*{_STUB_DEAD}", WORKER_DIED),
    Rule(
        ("INVALID_ARGUMENT",),
        _ID + r"inference request for sequence .* must specify the START flag",
        UnknownSequence(Outcome.CALLER_ERROR),
    ),
    Rule(("NOT_FOUND", "INVALID_ARGUMENT"), _NO_REGION, _REGION_UNKNOWN),
)


def classify(spec: CallSpec, reply: Reply) -> Verdict | None:
    """None if the words are not Triton's."""
    words = _without_namespace(reply.message, spec.model)
    verdict = first_match(_RULES, Reply(_CODES.get(reply.status, reply.status), message=words), spec.model)
    if verdict is _REGION_UNKNOWN and not TritonSpec.of(spec).uses_shared_memory:
        return REJECTED  # the call named no region, so a model passed this on
    return verdict


def _without_namespace(message: str, model: str) -> str:
    """With --model-namespacing, Triton names a model as 'REPOSITORY::NAME'."""
    named = re.match(r"(Request for unknown model: ')([^']*)", message)
    if named is None or not named[2].endswith(f"::{model}"):
        return message
    return named[1] + model + message[named.end() :]


def traits(version: str) -> Server:
    return Server(survives_cancel=is_at_least(version, FIRST_TO_SURVIVE_CANCEL), answers_while_busy=True)
