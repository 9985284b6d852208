"""Errors that come with status 200, as Triton's do once it has begun a reply to `generate`.

The V2 protocol lets them be told from answers: `infer` gives "outputs", and `generate` gives "model_name" beside the
outputs, even if one is named "error". In the other protocols a prediction may be anything, so none is read this way.
"""

from __future__ import annotations

import re
from typing import Any

from .._core.terms import CallSpec, Verdict
from .._transport.base import Reply
from .base import REJECTED
from .http_status import json_object
from .v2 import V2Http

_BEGINNING = re.compile(rb'\s*\{\s*"error"')  # a quick test, so that a real answer is not parsed twice


def is_only_an_error(body: bytes | memoryview) -> bool:
    fields = json_object(Reply("OK", bytes(body))) if _BEGINNING.match(body) else {}
    return len(fields) == 1 and fields["error"] is not None


class CheckedV2Http(V2Http):
    def classify(self, spec: CallSpec, message: Any, reply: Reply) -> Verdict:
        if reply.status == "OK" and is_only_an_error(reply.body):
            return REJECTED  # whatever the message says, the model has run, so the call is not resent
        return super().classify(spec, message, reply)
