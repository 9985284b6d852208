"""The questions put to a replica that speaks OpenAI's protocol. None of them makes it generate a token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..._core.terms import Finding
from ..._llm.continuation import DIALECTS, Dialect, prefill_lengths, request_for
from ..._llm.prompt import Prompt
from ..._native.http_options import HttpOptions
from ..._native.sessions import open_http, security_for
from ..._native.tls import Tls
from ..._protocols.http_status import openai_words
from ..._protocols.openai import LLAMA_CPP, MODELS_PATH, TRITON, OpenAi, listed_models, server_name
from ..._runtime.session import Session
from ..._transport.base import Connection, Reply
from ..._transport.http_terms import HttpMessage, HttpSettings, status_code
from ...discovery._target import parse_url
from .exam import UNAUTHORIZED, UNROUTED, Exam, Result, Visit

CONTINUED, REPLAYED = "continued", "replayed"

_SHOWN_NAMES = {LLAMA_CPP: "llama.cpp", TRITON: "triton"}
_DELIVERED = ["Hello"]  # stands for the tokens of a stream before its cut


def open_openai(url: str, tls: Tls | None) -> tuple[Session, str]:
    """A session whose paths begin before "/v1", and the `base_url` that a client should be given."""
    destination = parse_url(url, http=True, tls=tls is not None)
    target, transport = open_http(
        destination._replace(base_path=destination.base_path.removesuffix("/v1")),
        security_for(destination, tls or False),
        HttpOptions(),
        HttpSettings(decompresses=True, ping_path=MODELS_PATH),
    )
    # The client adds "/v1" to any target without a path, except to one URL. Some targets have no room for it.
    is_url = url.lower().startswith(("http://", "https://")) and "," not in url
    lacks_version = not destination.base_path.endswith("/v1") and (is_url or destination.base_path)
    return Session(target, transport, OpenAi(), None), f"{url.rstrip('/')}/v1" if lacks_version else url


@dataclass
class OpenAiExam(Exam):
    base_url: str

    def _visit(self, connection: Connection, result: Result) -> None:
        _OpenAiVisit(self, connection, result).run()


class _OpenAiVisit(Visit):
    _last: Reply

    def run(self) -> None:
        result = self._result
        if not self._greet():
            self._explain_failure()
            return
        listing = self._last
        if result.state != "ready":
            result.error = openai_words(listing) or ""
            return
        name, listed = server_name(listing), listed_models(listing)
        result.server = _SHOWN_NAMES.get(name, name)
        result.models = {model: [] for model in sorted(str(each.get("id")) for each in listed)}
        result.takes_any_name = self._would_find("", listing)
        # llama.cpp lists its models to anyone. A GET of this route meets the check of the key, and can run nothing.
        if (reply := self._ask(HttpMessage("GET", "v1/chat/completions"))).status == "401":
            result.state, result.status, result.error = "needs a key", reply.status, openai_words(reply) or ""
            return
        if self._exam.model and not self._would_find(self._exam.model, listing):
            result.state = "not ready"
        result.cut_streams = self._cut_streams(DIALECTS.get(name), listed)

    def _ask(self, message: object) -> Reply:
        self._last = super()._ask(message)
        return self._last

    def _explain_failure(self) -> None:
        result = self._result
        if result.status in UNROUTED:
            result.speaks_openai = False  # its error may have that form, but the route is not here
            result.has_openai_below = self._has_openai_below()
            return
        result.error = openai_words(self._last) or result.error
        if result.status in UNAUTHORIZED:
            result.state = "needs a key"

    def _would_find(self, model: str, listing: Reply) -> bool:
        return OpenAi().probe(lambda _: listing, (model, ""), identify=False).finding is Finding.READY

    def _cut_streams(self, dialect: Dialect | None, listed: list[dict[str, Any]]) -> dict[str, str] | None:
        """None if the server could not be asked."""
        if dialect is None:
            return {"chat": REPLAYED, "completions": REPLAYED}
        model = next((each for each in listed if each.get("id") == self._exam.model), listed[0])
        chat = Prompt({"model": model.get("id"), "messages": [{"role": "user", "content": "Hi"}]}, is_chat=True)
        continues: bool | None = bool(prefill_lengths(dialect, chat, _DELIVERED))
        if continues and dialect.shows_template:
            # llama.cpp as a router would load a model to answer.
            is_loaded = not isinstance(status := model.get("status"), dict) or status.get("value") == "loaded"
            continues = self._rehearse(dialect, chat) if is_loaded else None
        return None if continues is None else {"chat": CONTINUED if continues else REPLAYED, "completions": CONTINUED}

    def _rehearse(self, dialect: Dialect, chat: Prompt) -> bool | None:
        """Prepares a continuation as a client would, and does not send it."""
        asking = request_for(dialect, chat, _DELIVERED)
        try:
            question = next(asking)
            while status_code(reply := self._ask(question)) is not None:
                question = asking.send(reply)
        except StopIteration as stop:
            return stop.value is not None
        return None
