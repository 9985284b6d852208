"""The exception that httpx's own transports would raise for a call that ended without a reply."""

from __future__ import annotations

import httpx

from .._core.terms import WITHDRAWN, Ending
from .._failures import SHED, native_error
from .._llm.splice import Diverged
from .._llm.transcript import Transcript
from .._protocols.http_status import error_text, openai_words
from .._records import Reason
from .._transport.base import Reply
from .._transport.http_exchange import BadReply
from .._transport.http_proxy import ProxyRefusal
from .._transport.http_terms import BAD_TLS, NOT_CONNECTED, TIMED_OUT, WriteTimedOut
from .._transport.http_upload import UploadFailed
from ..errors import InferenceError


def error_for(
    ending: Ending, request: httpx.Request, delivered: Transcript | None = None, last_error: Reply | None = None
) -> Exception:
    """Its cause is an `InferenceError`, which lists the attempts."""
    reply = ending.reply if isinstance(ending.reply, Reply) else None
    raised = None if reply is None else reply.raised
    if isinstance(raised, UploadFailed):
        return raised.error
    if isinstance(raised, ValueError):
        return httpx.LocalProtocolError(str(raised), request=request)
    if raised is not None and not isinstance(raised, Diverged):
        return raised
    assert ending.reason is not None
    if reply is None:
        message = str(native_error(ending, is_grpc=False))
    else:
        message = str(raised) if raised else openai_words(reply) or reply.advice or error_text(reply)
    if last_error is not None and last_error is not reply and (words := openai_words(last_error)):
        message += f". Before that, a server had said: {words}"
    if delivered is not None and delivered.chunks:
        amount = f"{delivered.characters} characters in {delivered.chunks} chunks"
        if reply is not None and ending.reason in (Reason.OUTAGE, Reason.DEADLINE):
            message = f"{ending.reason.value}. Before that: {message}"
        message = f"the stream was cut after {amount} had been delivered, and was not resumed: {message}"
    error = _type_for(ending.reason, reply)(message, request=request)
    error.__cause__ = InferenceError(message, reason=ending.reason, attempts=ending.attempts)
    return error


def _type_for(reason: Reason, reply: Reply | None) -> type[httpx.TransportError]:
    if reason in SHED:
        return httpx.PoolTimeout
    if reason in WITHDRAWN:
        return httpx.ReadError
    if reply is None:
        return httpx.ReadTimeout if reason is Reason.DEADLINE else httpx.ConnectError
    native = reply.native
    if isinstance(native, ProxyRefusal):
        return httpx.ProxyError
    if reply.status in (NOT_CONNECTED, BAD_TLS):
        return httpx.ConnectTimeout if isinstance(native, TimeoutError) else httpx.ConnectError
    if reply.status == TIMED_OUT:
        return httpx.WriteTimeout if isinstance(native, WriteTimedOut) else httpx.ReadTimeout
    # The system's errors have a number. The others say that the server closed, or broke the protocol.
    is_from_socket = isinstance(native, OSError) and not isinstance(native, BadReply) and native.errno is not None
    return httpx.ReadError if is_from_socket else httpx.RemoteProtocolError
