"""What the statuses of HTTP mean, whichever server is behind them, and how to read an error's body."""

from __future__ import annotations

import json
from email.utils import mktime_tz, parsedate_tz
from time import time
from typing import Any

from .._core.terms import Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._transport.http_terms import BAD_TLS, BROKEN, NOT_CONNECTED, TIMED_OUT, TOO_LARGE
from . import proxies
from .base import BUSY, FAULT, LOST, NOT_SENT, REJECTED, TLS_REFUSED, header

# A server that asks for a longer pause than this is treated like one that asks for this.
MAX_RETRY_AFTER = 60.0
MAX_PAGE = 2000  # characters of a body that is not JSON; a gateway's error page can be a whole web site

_WITHOUT_A_REPLY = {
    NOT_CONNECTED: NOT_SENT,
    BAD_TLS: TLS_REFUSED,
    BROKEN: LOST,
    TIMED_OUT: Verdict(Outcome.DEADLINE),
    TOO_LARGE: REJECTED,
}


def classify(reply: Reply) -> Verdict:
    status = reply.status
    if status in _WITHOUT_A_REPLY:
        return _WITHOUT_A_REPLY[status]
    verdict = proxies.classify_http(reply, _page(reply)) if server_words(reply) is None else None
    if status == "429":
        return BUSY
    return verdict or (FAULT if status.startswith("5") and status != "501" else REJECTED)


def server_words(reply: Reply) -> str | None:
    """The error's text, in the form that the tables match. None if the body is not a model server's."""
    fields = json_object(reply)
    if isinstance(words := fields.get("error"), str):
        return words
    return f"{fields['message']}\n{fields['type']}" if _is_torchserve_error(fields) else None


def openai_words(reply: Reply) -> str | None:
    """The error's text in OpenAI's form, in SGLang's flat one, or in that of FastAPI, on which Triton's is built."""
    fields = json_object(reply)
    nested = fields.get("error")
    words = nested.get("message") if isinstance(nested, dict) else fields.get("message") or fields.get("detail")
    return words if isinstance(words, str) else None


def error_text(reply: Reply) -> str:
    """The message to show for a failure, be it a server's, a proxy's or the connection's."""
    fields = json_object(reply)
    if isinstance(words := fields.get("error"), str):
        return words
    if _is_torchserve_error(fields):
        return str(fields["message"])
    return _page(reply).strip() or reply.message or f"the reply has status {reply.status} and no body"


def json_object(reply: Reply) -> dict[str, Any]:
    """The body as a JSON object, or an empty one if it is anything else."""
    try:
        fields = json.loads(reply.body)
    except (ValueError, TypeError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def is_torchserves(reply: Reply) -> bool:
    """Whether the body has TorchServe's form. A model on another server cannot imitate it."""
    return _is_torchserve_error(json_object(reply))


def _is_torchserve_error(fields: dict[str, Any]) -> bool:
    return "message" in fields and str(fields.get("type")).endswith("Exception")


def _page(reply: Reply) -> str:
    return reply.body[:MAX_PAGE].decode(errors="replace") if isinstance(reply.body, bytes) else ""


def retry_after(reply: Reply) -> float:
    """How long the server asks us to stay away, in seconds. A date counts from the server's own, as clocks differ."""
    value = header(reply, "retry-after") or ""
    if value.isascii() and value.isdigit():
        return min(float(value), MAX_RETRY_AFTER)
    until = _timestamp(value)
    if until is None:
        return 0.0
    return min(max(0.0, until - (_timestamp(header(reply, "date") or "") or time())), MAX_RETRY_AFTER)


def _timestamp(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return None if parts is None else float(mktime_tz(parts))
    except (ValueError, OverflowError):
        return None
