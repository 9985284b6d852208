"""What a request is, by its method, path and body: whose API, which model, and how its reply comes."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx

from .._codec.v2_http import parse_length
from .._core.terms import CallSpec, Kind
from .._llm.prompt import Prompt
from .._native.payloads import EXPLAIN, SEQUENCE_HEADERS
from .._native.sessions import FAMILIES
from .._protocols import openai, paths, triton, verbatim
from .._protocols.base import ServerProtocol
from .._protocols.http_status import json_object
from .._transport.base import Reply
from .._transport.http_terms import JSON_LENGTH


class Api(NamedTuple):
    """Each is probed in its own way, so each has its own record of the replicas."""

    protocol: Callable[[], ServerProtocol]
    ping_path: str
    wire: tuple[tuple[str, bool], ...] = ()  # where its servers differ from what the transport assumes


def _like_native(name: str, protocol: Callable[[], ServerProtocol]) -> Api:
    family = FAMILIES[name]
    assert family.ping_path is not None
    return Api(protocol, family.ping_path, tuple(family.wire.items()))


V2 = _like_native("v2-http", verbatim.VerbatimV2)
KSERVE_V1 = _like_native("kserve-v1", verbatim.VerbatimKServeV1)
TORCHSERVE = _like_native("torchserve-http", verbatim.VerbatimTorchServe)
OPENAI = Api(verbatim.VerbatimOpenAi, openai.MODELS_PATH, (("cancel_stops_work", True), ("hides_drain", False)))
PLAIN = Api(verbatim.PlainHttp, verbatim.HEALTH_PATH, (("hides_drain", False),))


class Reading(Enum):
    """How much of a reply has to arrive before the caller gets it. Until then, the call can be sent again."""

    WHOLE = auto()
    FIRST_PIECE = auto()  # or the whole, if the head gives a length
    HEAD = auto()
    TOKENS = auto()


class Route(NamedTuple):
    api: Api
    prefix: str  # of the path; an ingress may lead each to another service
    spec: CallSpec
    reading: Reading
    prompt: Prompt | None = None


_PREFIX = r"(?P<prefix>(/.*?)??)"
_KNOWN = [
    (method, re.compile(f"{_PREFIX}/{pattern}"), api, kind, reading)
    for method, pattern, api, kind, reading in (
        ("POST", paths.V2_INFER, V2, Kind.INFER, Reading.WHOLE),
        ("POST", paths.V2_GENERATE, V2, Kind.INFER, Reading.WHOLE),
        ("POST", paths.V2_STREAM, V2, Kind.STREAM, Reading.FIRST_PIECE),
        ("GET", rf"v2/({paths.MODEL}/ready|health/(live|ready))", V2, Kind.CHECK, Reading.WHOLE),
        ("GET", rf"v2/{paths.MODEL}(/config)?", V2, Kind.REQUEST, Reading.WHOLE),
        ("POST", paths.V1_PREDICT, KSERVE_V1, Kind.INFER, Reading.WHOLE),
        ("POST", paths.V1_EXPLAIN, KSERVE_V1, EXPLAIN, Reading.WHOLE),
        ("GET", rf"v1/{paths.MODEL}", KSERVE_V1, Kind.CHECK, Reading.WHOLE),
    )
]
# Other APIs have paths like these, with side effects. So they count only right below the target's own path.
_TORCHSERVE = (
    (re.compile(f"/{paths.TORCHSERVE_PREDICT}"), Kind.INFER),
    (re.compile(f"/{paths.TORCHSERVE_EXPLAIN}"), EXPLAIN),
)
_OPENAI = re.compile(_PREFIX + r"(/v1)?/(?P<route>chat/completions|completions|embeddings)")
# The field that shows a request to be OpenAI's, and the name of its task.
_TASKS = {
    "chat/completions": ("messages", "chat"),
    "completions": ("prompt", "text_completion"),
    "embeddings": ("input", "embeddings"),
}
_STATEFUL = [b'"%b"' % each for each in (triton.SEQUENCE_MARK, triton.SHARED_MEMORY_MARK)]


def route_of(request: httpx.Request, body: bytes | None, base_path: str, *, is_openai_sdk: bool) -> Route:
    """`body` is None if it can be read only once. A spec whose `idempotent` is None leaves that to the policy."""
    method, path = request.method, request.url.raw_path.decode().partition("?")[0]
    route = _look_up(method, path, body, base_path) or _other(method, path, body, is_openai_sdk)
    if body is None or _changes_state(request, route.api, body):
        route.spec.idempotent = False
    route.spec.size = len(body or b"")
    return route


def _look_up(method: str, path: str, body: bytes | None, base_path: str) -> Route | None:
    for its_method, pattern, api, kind, reading in _KNOWN:
        if method == its_method and (match := pattern.fullmatch(path)):
            return Route(api, match["prefix"], _spec(kind, match), reading)
    prefix = base_path if path.startswith(f"{base_path}/") else ""
    for pattern, kind in _TORCHSERVE if method in ("POST", "PUT") else ():
        if match := pattern.fullmatch(path, len(prefix)):
            return Route(TORCHSERVE, prefix, _spec(kind, match), Reading.FIRST_PIECE)
    if method == "GET" and path[len(prefix) :] in ("/ping", "/health"):
        return Route(TORCHSERVE if path.endswith("/ping") else PLAIN, prefix, CallSpec(Kind.CHECK), Reading.WHOLE)
    return _of_openai(match, _fields(body)) if method == "POST" and (match := _OPENAI.fullmatch(path)) else None


def _other(method: str, path: str, body: bytes | None, is_openai_sdk: bool) -> Route:
    """OpenAI's SDK would retry any request, and its callers rely on that, so there we take its place."""
    prefix, is_versioned, _ = path.partition("/v1/")
    model = _model_in(_fields(body)) if is_versioned else ""
    spec = CallSpec(Kind.REQUEST, model, idempotent=None if is_openai_sdk or method in ("GET", "HEAD") else False)
    if is_openai_sdk or model:
        return Route(OPENAI, prefix if is_versioned else "", spec, Reading.HEAD)
    return Route(PLAIN, "", spec, Reading.HEAD)


def _fields(body: bytes | None) -> dict[str, Any]:
    return json_object(Reply("", body or b""))


def _model_in(fields: dict[str, Any]) -> str:
    return name if isinstance(name := fields.get("model"), str) else ""


def _spec(kind: Kind, match: re.Match[str]) -> CallSpec:
    return CallSpec(kind, unquote(match["model"] or ""), unquote(match["version"] or ""))


def _of_openai(match: re.Match[str], fields: dict[str, Any]) -> Route | None:
    (field, task), model = _TASKS[match["route"]], _model_in(fields)
    if field not in fields:
        return None
    if task == "embeddings":
        return Route(OPENAI, match["prefix"], CallSpec(Kind.INFER, model, task=task), Reading.WHOLE)
    # A whole answer takes as long as it is, so its time says nothing of the replica, and it is never hedged.
    kind, reading = (Kind.GENERATE, Reading.TOKENS) if fields.get("stream") else (Kind.STREAM, Reading.FIRST_PIECE)
    return Route(OPENAI, match["prefix"], CallSpec(kind, model, task=task), reading, Prompt(fields, task == "chat"))


def _changes_state(request: httpx.Request, api: Api, body: bytes) -> bool:
    """Whether it is a step of a sequence, or writes to shared memory, which a second run would do again."""
    if api is TORCHSERVE:
        return any(name in request.headers for name in SEQUENCE_HEADERS)
    end = parse_length(request.headers.get(JSON_LENGTH, ""))
    is_compressed = request.headers.get("content-encoding", "identity") != "identity"  # so it may be either
    return api is V2 and (is_compressed or any(body.find(each, 0, end) >= 0 for each in _STATEFUL))
