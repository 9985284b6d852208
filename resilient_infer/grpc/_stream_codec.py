"""Triton's stream messages, as the sync and asyncio streams both send and read them."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from .._core.terms import CallSpec, Kind
from .._error_types import for_callback
from .._failures import STOCK_GRPC_UNDECODABLE
from .._protocols import triton_grpc
from .._protocols.triton_streams import (
    CONFIG_TIMEOUT,
    WANT_FINAL,
    config_request,
    is_decoupled,
    is_final,
    source_of,
)
from .._records import Reason
from .._runtime.inbox import Inbox
from .._runtime.request import Request, checked_timeout
from .._runtime.session import Session
from .._runtime.threads import ThreadDriver
from .._transport.base import Duplex, Headers
from .._transport.grpc import GrpcMessage
from .._triton.stream import Stream
from .._triton.stream_order import Delivery
from .._triton.stream_request import Response
from .._triton.wire_stream import WireStream
from ._endings import Concluded
from ._requests import Method, header_source
from ._result import InferResult

MAX_UNREAD = 4 << 20  # bytes; about what gRPC's own flow control lets through to a client that does not read
OVERHEAD = 1 << 10  # what a response takes in memory beyond its bytes on the wire

_messages: Any = service_pb2
_numbers = itertools.count()


class _Asked(NamedTuple):
    stand_in_id: str  # empty if the caller gave an id
    wants_empty_final: bool
    model: str = ""


class StreamCall:
    """Requests in, `ModelStreamInferResponse`s out. `last_error` is our error for the latest, if it has one."""

    def __init__(
        self,
        method: Method,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> None:
        method.require_open()
        self._message = GrpcMessage(method.name, b"", compression, credentials)
        self._arguments = (method.session, header_source(metadata), checked_timeout("stream_timeout", timeout))
        self.last_error: Exception | None = None

    def _open(self, open_duplex: Callable[[WireStream, Headers], Duplex], inbox: Inbox[Delivery]) -> None:
        """Neither `open_duplex` nor the writer may hold this object, or nothing would show that the caller drops it."""
        session, headers, timeout = self._arguments
        self._inbox = inbox
        ask = partial(_ask_if_decoupled, session, headers)
        self._stream = Stream(session, headers, timeout, open_duplex, _decode, partial(_deliver, inbox), ask)

    def __del__(self) -> None:
        if hasattr(self, "_stream") and not self._stream.has_ended and not self._stream.is_inherited:
            self._inbox.discard()

    def cancel(self) -> bool:
        return self._stream.cancel()

    def _response(self, delivery: Delivery) -> Any:
        """What stock's stub would have yielded, or None."""
        asked = delivery.context if isinstance(delivery.context, _Asked) else _Asked("", True)
        concluded = None if delivery.failure is None else Concluded(delivery.failure, None)
        error = None if concluded is None else concluded.as_error()
        if delivery.response is None:
            assert concluded is not None
            response = _messages.ModelStreamInferResponse(error_message=concluded.details() or str(concluded.code()))
        else:
            response = delivery.response.payload
        inner = response.infer_response
        if asked.stand_in_id:
            inner.id = ""
            response.error_message = response.error_message.replace(asked.stand_in_id, "<id_unknown>")
            if error is not None:
                error._msg = response.error_message
        self.last_error = error
        # A real response always names a version. A bare final one does only if the request did.
        may_be_bare = not inner.model_version or asked.model in self._stream.decoupled
        is_bare_final = may_be_bare and not (response.error_message or inner.outputs) and is_final(inner)
        return None if is_bare_final and not asked.wants_empty_final else response


def new_inbox(changed: Callable[[], object]) -> Inbox[Delivery]:
    return Inbox(MAX_UNREAD, changed)


def _deliver(inbox: Inbox[Delivery], delivery: Delivery) -> None:
    context, response, failure = delivery
    if context is None:  # as in gRPC, a cancel discards what was not taken
        inbox.close(delivery, discard=failure is not None and failure.reason is Reason.CANCELLED)
    else:
        inbox.put(delivery, OVERHEAD + response.size if response is not None and response.size else 0)


def submit(stream: Stream, request: Any) -> None:
    # Responses are matched by id, and only a final one says that a decoupled model has finished.
    wants_final = WANT_FINAL in request.parameters and request.parameters[WANT_FINAL].bool_param
    stand_in_id = "" if request.id else f"resilient-{secrets.token_hex(4)}-{next(_numbers)}"
    # Fields that follow a message are merged into it, which leaves the caller's own unchanged.
    extra = _messages.ModelInferRequest(id=stand_in_id)
    extra.parameters[WANT_FINAL].bool_param = True
    body = request.SerializeToString() + extra.SerializeToString()
    spec = triton_grpc.describe_inference(Kind.STREAM, request, len(body))
    stream.submit(spec, body, request.id or stand_in_id, _Asked(stand_in_id, wants_final, request.model_name))


def _decode(body: bytes) -> Response:
    try:
        response = _messages.ModelStreamInferResponse.FromString(body)
    except DecodeError:
        raise ValueError(STOCK_GRPC_UNDECODABLE.message) from None
    inner, error = response.infer_response, response.error_message
    return Response(inner.id, is_final(inner), error, response, source_of(inner), inner.model_name, len(body))


def _ask_if_decoupled(
    session: Session, headers: Callable[[], Headers], query: CallSpec, tell: Callable[[bool | None], None]
) -> None:
    request = Request(query, config_request(query.model, query.version), headers, CONFIG_TIMEOUT, origin=None)
    ThreadDriver(session, request).start(lambda ending: tell(is_decoupled(ending.reply)))


def result_and_error(call: object, response: Any) -> tuple[InferResult | None, Exception | None]:
    if not response.error_message:
        return InferResult(response.infer_response), None
    return None, for_callback(getattr(call, "last_error", None) or InferenceServerException(msg=response.error_message))
