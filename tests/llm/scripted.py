"""Replicas of a language model that follow a script, for cuts that a real server cannot make on demand.

The model has one answer, which is a list of tokens. The chunks and errors have the forms of the servers' own.
"""

import contextlib
import itertools
import json
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

from ..support.raw_http import raw_http

PROMPT_TOKENS = 7
PROMPT = "Question:"
MESSAGES = [{"role": "user", "content": PROMPT}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass
class Script:
    tokens: list
    owner: str = "llamacpp"
    continues: bool = True  # or it starts a new answer after a message of the assistant's
    trims: bool = False  # its chat template drops white space at the end of a message
    holds_stops: bool = True  # text that may begin a stop string is kept back until it is known not to
    line_end: bytes = b"\n"
    # For each stream in turn: a function that is given the exchange and the stream's bytes, and sends them.
    faults: list = field(default_factory=list)
    deltas: list | None = None  # for each stream in turn, in place of the tokens
    requests: list = field(default_factory=list)  # the fields of each request for a stream, with its port
    questions: list = field(default_factory=list)

    def __post_init__(self):
        self._ids, self._lock = itertools.count(), threading.Lock()

    def handle(self, exchange):
        fields = json.loads(exchange.read() or "{}")
        if exchange.path in (CHAT, COMPLETIONS):
            with self._lock:
                number = len(self.requests)
                self.requests.append(SimpleNamespace(fields=fields, port=exchange.server.server_port))
            send = self.faults[number] if number < len(self.faults) else whole
            send(exchange, self.stream(fields, number))
            return
        self.questions.append((exchange.path, exchange.headers))
        if exchange.path == "/v1/models":
            exchange.reply(200, {"data": [{"id": "m", "owned_by": self.owner}]})
        elif exchange.path == "/apply-template":
            exchange.reply(200, {"prompt": PROMPT + (self._prefill(fields) if self.continues else "</turn>")})
        elif exchange.path == "/tokenize":
            text = fields["content" if self.owner == "llamacpp" else "prompt"]
            count = self._count(text.removeprefix(PROMPT)) + PROMPT_TOKENS * text.startswith(PROMPT)
            exchange.reply(200, {"tokens": [1] * count})
        else:
            exchange.reply(404)

    def _prefill(self, fields):
        if "prompt" in fields:
            return fields["prompt"].removeprefix(PROMPT)
        last = fields["messages"][-1]
        is_asked = self.owner == "llamacpp" or fields.get("continue_final_message")
        text = last["content"] if last["role"] == "assistant" and self.continues and is_asked else ""
        return text.rstrip() if self.trims else text

    def _count(self, text):
        return next(count for count in itertools.count() if len("".join(self.tokens[:count])) >= len(text))

    def _generate(self, fields):
        """The text of each chunk, the finish reason and the usage."""
        prefill = self._prefill(fields)
        assert "".join(self.tokens).startswith(prefill)
        done, stops, limit = self._count(prefill), fields.get("stop", []), fields.get("max_tokens", 10**9)
        rest = "".join(self.tokens[:done])[len(prefill) :]
        texts, generated, sent, reason = [], "", 0, "stop"
        starts = tuple(stop[:end] for stop in stops for end in range(1, len(stop)))
        for token in [rest] * bool(rest) + self.tokens[done:]:
            generated += token
            end = min((generated.index(stop) for stop in stops if stop in generated), default=None)
            is_last = end is not None or len(texts) + 1 >= limit
            is_held = self.holds_stops and generated.endswith(starts) and not is_last
            texts.append("" if is_held else generated[sent:end])
            sent += len(texts[-1])
            if is_last:
                reason = "length" if end is None else "stop"
                break
        else:
            texts[-1:] = [each + generated[sent:] for each in texts[-1:]]
        usage = {"prompt_tokens": PROMPT_TOKENS + done, "completion_tokens": len(texts)}
        return list(filter(None, texts)), reason, usage | {"total_tokens": sum(usage.values())}

    def stream(self, fields, number):
        texts, reason, usage = self._generate(fields)
        if "prompt" in fields:
            choices = [*({"text": text} for text in texts), {"text": "", "finish_reason": reason}]
        elif self.deltas is not None:
            choices = self.deltas[min(number, len(self.deltas) - 1)]
        else:
            deltas = [{"role": "assistant"}, *({"content": text} for text in texts)]
            choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
        chunks = [{"choices": [{"index": 0, "finish_reason": None} | choice]} for choice in choices]
        if fields.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        identity = {"id": f"answer-{next(self._ids)}", "created": number, "model": "m"}
        events = [*(json.dumps(identity | chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
        return b"".join(b"data: " + each.encode() + self.line_end * 2 for each in events)


def begin(exchange):
    exchange.head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})


def whole(exchange, data):
    begin(exchange)
    exchange.chunk(data)
    exchange.chunk(b"")


def first_events(data, count):
    return b"".join(each + b"\n\n" for each in data.split(b"\n\n")[:count])


def after(events, then=lambda exchange, rest: exchange.cut()):
    """Sends that many events. `then` is given the exchange and the rest of the stream."""

    def send(exchange, data):
        begin(exchange)
        if start := first_events(data, events):
            exchange.chunk(start)
        then(exchange, data[len(start) :])

    return send


def ending_with(*events):
    def then(exchange, rest):
        for event in events:
            exchange.chunk(b"data: %b\n\n" % (event if isinstance(event, bytes) else json.dumps(event).encode()))
        exchange.chunk(b"")

    return then


@contextlib.contextmanager
def replicas(script, count=3):
    with raw_http(script.handle, count) as target:
        yield target


def request(path=CHAT, **fields):
    given = {"messages": MESSAGES} if path == CHAT else {"prompt": PROMPT}
    return {"model": "m", "stream": True, "stream_options": {"include_usage": True}, **given, **fields}


class Heard:
    """What a caller makes of a stream."""

    def __init__(self):
        self.raw = b""

    def read(self, client, path=CHAT, **fields):
        with client.stream("POST", path, json=request(path, **fields)) as response:
            response.raise_for_status()
            for piece in response.iter_bytes():
                self.raw += piece
        return self

    @property
    def data(self):
        return [line.removeprefix(b"data: ") for line in self.raw.splitlines() if line.startswith(b"data:")]

    @property
    def chunks(self):
        return [json.loads(each) for each in self.data if each != b"[DONE]"]

    @property
    def choices(self):
        return [choice for chunk in self.chunks for choice in chunk.get("choices", ())]

    @property
    def text(self):
        return "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in self.choices)

    @property
    def summary(self):
        return {
            "text": self.text,
            "ids": len({(each["id"], each["created"]) for each in self.chunks}),
            "roles": sum("role" in each.get("delta", {}) for each in self.choices),
            "reasons": [each["finish_reason"] for each in self.choices if each["finish_reason"]],
            "usage": [each["usage"] for each in self.chunks if "usage" in each],
            "done": [at for at, each in enumerate(reversed(self.data)) if each == b"[DONE]"],
        }


def unbroken(script, path=CHAT, **fields):
    heard = Heard()
    heard.raw = script.stream(request(path, **fields), 0)
    return heard
