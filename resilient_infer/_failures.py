"""Turns the end of a call into a status, a message and an exception, for every kind of client.

The functions named `stock_...` serve the drop-ins, whose errors must read as tritonclient's do.
"""

from __future__ import annotations

from collections.abc import Callable

import grpc

from ._codec.errors import Malformed, NoData
from ._core.terms import WITHDRAWN, Ending
from ._error_types import MalformedReplyError, NoDataError, also_of_type
from ._protocols.base import ANY_STATUS
from ._protocols.http_status import error_text, json_object
from ._records import Reason
from ._transport.base import Reply
from ._transport.http_terms import TOO_LARGE, status_code
from .errors import InferenceError, SequenceLostError

SHED = (Reason.TOO_MANY_WAITERS, Reason.OVERLOAD)  # refused by the client, to spare the replicas or this process
OUT_OF_TIME = (Reason.DEADLINE, Reason.OVERLOAD)  # with tritonclient, the call would have timed out

# These three tables are for calls that ended without a reply.
_ADVICE = {
    Reason.TOO_MANY_WAITERS: "no replica is available, and Policy.max_waiters calls are waiting already",
    Reason.OVERLOAD: (
        "overloaded: the replicas are too busy to answer before the deadline, so the call was not sent; "
        "calls also queue behind Policy.max_in_flight, and over HTTP for a socket"
    ),
    Reason.NOT_ALLOWED: (
        "unload_model would take a model that this process did not load off every replica; "
        "pass policy=Policy(unload_any_model=True) if that is meant, or use a client for one replica"
    ),
}
_STOCK_GRPC_MESSAGES = {
    Reason.DEADLINE: "Deadline Exceeded",
    Reason.CANCELLED: "Locally cancelled by application!",
    Reason.CLOSED: "Channel closed!",
}
_GRPC_STATUSES = {
    Reason.DEADLINE: "DEADLINE_EXCEEDED",
    Reason.CANCELLED: "CANCELLED",
    Reason.CLOSED: "CANCELLED",
    Reason.NOT_ALLOWED: "FAILED_PRECONDITION",
    **dict.fromkeys(SHED, "RESOURCE_EXHAUSTED"),
}
# The client itself ended these calls, so they must not look like a failure to connect.
_ENDED_BY_THE_CLIENT = (*WITHDRAWN, Reason.NOT_ALLOWED, Reason.TOO_MANY_WAITERS)

STOCK_GRPC_UNDECODABLE = Reply("INTERNAL", message="Exception deserializing response!")
_STOCK_HTTP_EMPTY = "client received an empty response from the server."


def native_error(ending: Ending, *, is_grpc: bool, advice: str = "") -> Exception:
    """What the native client raises for a call that failed. `advice` is given unless the reply has its own."""
    reply = ending.reply
    if not isinstance(reply, Reply):
        message = _no_reply_message(ending)
        return grpc_error(ending, _grpc_stand_in(ending, message)) if is_grpc else _error(ending, message)
    if isinstance(reply.raised, Malformed):
        return native_decoding_error(reply.raised, ending)
    if reply.raised is not None:
        return reply.raised
    error = grpc_error(ending, reply) if is_grpc else _error(ending, error_text(reply), status_code(reply))
    error._advise(reply.advice or advice, is_shown=True)
    return error


def native_decoding_error(problem: Malformed, ending: Ending) -> InferenceError:
    address = ending.address or (ending.attempts[-1].replica if ending.attempts else "")
    return InferenceError(_unusable(problem, address), reason=Reason.NO_RETRY_LEFT, attempts=ending.attempts)


def stock_decoding_error(problem: Malformed) -> InferenceError:
    kind = NoDataError if isinstance(problem, NoData) else MalformedReplyError
    return kind(_unusable(problem), reason=Reason.NO_RETRY_LEFT)


def stock_grpc_reply(ending: Ending) -> Reply:
    """The reply that ended the call or, if there was none, the one that gRPC would have made up."""
    if isinstance(ending.reply, Reply):
        return ending.reply
    return _grpc_stand_in(ending, _STOCK_GRPC_MESSAGES.get(_reason(ending)) or _no_reply_message(ending))


def grpc_code(reply: Reply) -> grpc.StatusCode:
    return grpc.StatusCode.__members__.get(reply.status, grpc.StatusCode.UNKNOWN)


def grpc_details(reply: Reply) -> str:
    return reply.message if reply.raised is None else f"{type(reply.raised).__name__}: {reply.raised}"


def grpc_error(ending: Ending, reply: Reply) -> InferenceError:
    status = None if reply.status == ANY_STATUS else str(grpc_code(reply))
    error = _error(ending, grpc_details(reply), status, reply.debug)
    if reply.raised is not None:
        error.__cause__ = reply.raised
    return error


def stock_http_error(ending: Ending, library_error: Callable[[Ending], Exception | None]) -> Exception:
    """What an HTTP drop-in raises for a call that failed.

    Where a connection failed, tritonclient lets the exception of its HTTP library through. `library_error` gives that
    exception, and ours takes on its type.
    """
    reply = ending.reply
    if not isinstance(reply, Reply):
        other = None if ending.reason in _ENDED_BY_THE_CLIENT else library_error(ending)
        error = _error(ending, _no_reply_message(ending))
        return error if other is None else also_of_type(error, other)
    if reply.raised is not None:
        return reply.raised
    if reply.status == TOO_LARGE:
        return _error(ending, f"{reply.message}; a larger max_response_size raises it")
    if reply.native is not None:
        other = library_error(ending) or reply.native
        return also_of_type(_error(ending, str(other)), other)
    # Stock can read only Triton's errors, and would report a proxy's page as its own failure to decode.
    message = error_text(reply) if reply.body else _STOCK_HTTP_EMPTY
    return _error(ending, message, status_code(reply), _stock_debug_details(reply))


def _stock_debug_details(reply: Reply) -> str | None:
    """Stock keeps the text of an error's body if it finds no message in it."""
    if not reply.body or "error" in json_object(reply):
        return None
    try:
        return str(reply.body, "utf-8")
    except UnicodeDecodeError:
        return None


def _error(ending: Ending, message: str, status: str | None = None, debug: str | None = None) -> InferenceError:
    reason = _reason(ending)
    kind = SequenceLostError if reason is Reason.SEQUENCE_LOST else InferenceError
    error = kind(message, status, debug, reason=reason, attempts=ending.attempts)
    if isinstance(ending.reply, Reply):
        error._advise(ending.reply.advice, is_shown=False)
    return error


def _reason(ending: Ending) -> Reason:
    """A call that was answered has no reason, but still fails if its reply cannot be decoded."""
    return ending.reason or Reason.NO_RETRY_LEFT


def _no_reply_message(ending: Ending) -> str:
    reason = _reason(ending)
    return _ADVICE.get(reason) or f"no reply: {reason.value}"


def _grpc_stand_in(ending: Ending, message: str) -> Reply:
    return Reply(_GRPC_STATUSES.get(_reason(ending), "UNAVAILABLE"), message=message)


def _unusable(problem: Malformed, address: str = "") -> str:
    return f"the reply{address and f' of {address}'} cannot be used: {problem}"
