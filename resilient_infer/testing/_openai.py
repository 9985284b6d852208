"""Serves a fake process's language models over OpenAI's protocol, as llama.cpp does."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
import zlib
from collections.abc import Iterator

from .._llm.prompt import Prompt
from . import _openai_forms as forms
from ._generation import Generation, raise_for
from ._language import tokenize
from ._openai_forms import Document
from ._server import Process, Refusal

_CHAT, _COMPLETIONS, _MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"
# These two are llama.cpp's own. A client asks them before it has a cut stream continued.
_TEMPLATE, _TOKENIZE = "/apply-template", "/tokenize"
PATHS = (_CHAT, _COMPLETIONS, _MODELS, _TEMPLATE, _TOKENIZE)

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class Exchange:
    """One request and its reply."""

    def __init__(self, process: Process, client: socket.socket, thawed: asyncio.Event) -> None:
        self._process, self._client, self._thawed = process, client, thawed
        self._is_streaming = False

    async def serve(self, path: str, body: bytes) -> None:
        """Raises `OSError` if the client hangs up first."""
        try:
            await self._answer(path, body)
        except Refusal as refusal:
            status, document = forms.error(refusal)
            await (self._send_events([document], end=b"") if self._is_streaming else self._send(status, document))

    async def _answer(self, path: str, body: bytes) -> None:
        if self._process.exiting:  # this is llama.cpp's one way to say that it is not ready
            raise Refusal("UNAVAILABLE", "Loading model")
        if path == _MODELS:
            await self._send(200, forms.model_list(self._process.language_models.names))
        elif path == _TEMPLATE:
            await self._send(200, {"prompt": forms.chat_input(_parsed(body)).rendered})
        elif path == _TOKENIZE:
            tokens = tokenize(str(_parsed(body).get("content", "")))
            await self._send(200, {"tokens": [zlib.crc32(ascii(each).encode()) for each in tokens]})
        else:
            await self._generate(Prompt(_parsed(body), is_chat=path == _CHAT))

    async def _generate(self, request: Prompt) -> None:
        fields, models = request.fields, self._process.language_models
        given = forms.chat_input(fields) if request.is_chat else forms.completion_input(fields)
        if (model := fields.get("model", "")) not in models.names:
            raise forms.bad_request(f"model '{model}' not found")
        if fields.get("n") not in (None, 1):
            raise forms.bad_request("the fake fleet gives one choice, so 'n' must be 1")
        is_streamed = bool(fields.get("stream"))
        tokens = (
            models.answer(model, given.prompt, given.prefill)
            if request.is_chat
            else models.complete(model, given.prompt, is_streamed=is_streamed)
        )
        generation = Generation(self._process, tokens, forms.limit_of(fields), list(filter(None, request.stops)))
        replies = forms.Replies(model, given, is_chat=request.is_chat)
        work = asyncio.create_task(self._run(generation, replies, request, is_streamed=is_streamed))
        with self._cancelling_on_hang_up(work):
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:  # by a crash
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
                raise
        if work.cancelled() or isinstance(work.exception(), OSError):
            self._process.count_cancellation()
            raise ConnectionResetError
        work.result()

    async def _run(self, generation: Generation, replies: forms.Replies, request: Prompt, *, is_streamed: bool) -> None:
        pieces: list[str] = []

        async def emit(text: str) -> None:
            await self._thawed.wait()
            if is_streamed:
                await self._send_events([*opening(), replies.piece(text)])
            else:
                pieces.append(text)

        def opening() -> list[Document]:
            return [] if self._is_streaming else replies.opening()

        with self._process.execution() as failure:
            raise_for(failure)
            reason = await generation.run(emit)
            if is_streamed:
                closing = replies.closing(reason, generation.count, wants_usage=request.wants_usage)
                await self._send_events([*opening(), *closing], end=b"data: [DONE]\n\n")
            else:
                await self._send(200, replies.whole("".join(pieces), reason, generation.count))

    @contextlib.contextmanager
    def _cancelling_on_hang_up(self, work: asyncio.Task[None]) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def look() -> None:
            loop.remove_reader(self._client)
            with contextlib.suppress(OSError):
                if self._client.recv(1, socket.MSG_PEEK):  # the next request, which stays to be read
                    return
            work.cancel()

        loop.add_reader(self._client, look)
        try:
            yield
        finally:
            loop.remove_reader(self._client)

    async def _send(self, status: int, document: Document) -> None:
        body = json.dumps(document).encode()
        head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        await self._write(head.encode() + body)

    async def _send_events(self, documents: list[Document], end: bytes | None = None) -> None:
        """The end goes in the same write, or a client that hangs up on seeing it would count as cancelling."""
        events = "".join(f"data: {json.dumps(each)}\n\n" for each in documents).encode() + (end or b"")
        head, self._is_streaming = b"" if self._is_streaming else _STREAM_HEAD, True
        await self._write(b"%b%x\r\n%b\r\n%b" % (head, len(events), events, b"" if end is None else b"0\r\n\r\n"))

    async def _write(self, data: bytes) -> None:
        await self._thawed.wait()
        await asyncio.get_running_loop().sock_sendall(self._client, data)


def _parsed(body: bytes) -> Document:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    raise forms.bad_request("the body must be a JSON object")
