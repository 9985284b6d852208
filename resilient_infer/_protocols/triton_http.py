"""What the HTTP drop-ins add to the V2 protocol: how each of Triton's paths is routed."""

from __future__ import annotations

import json
import re
from typing import Any
from urllib.parse import unquote

from .._core.terms import CallSpec, Kind, Verdict
from .._transport.base import Reply
from .._triton.core.terms import Operation, TritonSpec
from .triton_merge import Merging
from .v2 import V2Http

_MODEL = r"v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
# Each row has a pattern for the method and path, the call's kind and operation, and a template for its subject.
_ROUTES: tuple[tuple[str, Kind, Operation | None, str], ...] = (
    (rf"GET (v2/health/(live|ready)|{_MODEL}/ready)", Kind.CHECK, None, ""),
    (r"GET v2/models/([^/]+/(versions/[^/]+/)?)?stats", Kind.QUERY, Operation.MERGE, "statistics"),
    (r"POST v2/repository/index", Kind.QUERY, Operation.MERGE, "index"),
    (r"POST v2/repository/models/(?P<name>.+)/load", Kind.CONTROL, Operation.LOAD, "{name}"),
    (r"POST v2/repository/models/(?P<name>.+)/unload", Kind.CONTROL, Operation.UNLOAD, "{name}"),
    (r"POST v2/(models/(?P<name>[^/]+)/)?trace/setting", Kind.CONTROL, Operation.SETTINGS, "trace/{name}"),
    (r"POST v2/logging", Kind.CONTROL, Operation.SETTINGS, "log"),
    (r"POST v2/(?P<of>\w+)sharedmemory/region/(?P<name>.+)/register", Kind.CONTROL, Operation.REGISTER, "{of}/{name}"),
    (
        r"POST v2/(?P<of>\w+)sharedmemory/(region/(?P<name>.+)/)?unregister",
        Kind.CONTROL,
        Operation.UNREGISTER,
        "{of}/{name}",
    ),
    (rf"GET (v2|v2/logging|v2/(models/[^/]+/)?trace/setting|{_MODEL}(/config)?)", Kind.QUERY, None, ""),
)


def describe(method: str, path: str) -> CallSpec:
    """For anything but an inference, whose body would have to be parsed."""
    for pattern, kind, operation, subject in _ROUTES:
        if match := re.fullmatch(pattern, f"{method} {path}"):
            parts = {name: unquote(value) for name, value in match.groupdict("").items()}
            if operation is None:
                return CallSpec(kind, parts.get("model", ""), parts.get("version", ""))
            return TritonSpec(kind, operation=operation, subject=subject.format(**parts))
    return TritonSpec(Kind.QUERY if method == "GET" else Kind.CONTROL, uses_shared_memory=True)


class TritonHttp(Merging, V2Http):
    on_other_wire = "the client of resilient_infer.grpc"

    def _means_no(self, reply: Reply, verdict: Verdict) -> bool:
        return reply.status.isdigit()  # stock says False for any status but 200

    def _read(self, what: str, reply: Reply) -> Any:
        return json.loads(reply.body)

    def _write(self, what: str, data: Any) -> bytes:
        return json.dumps(data).encode()
