"""Streams from llama.cpp through OpenAI's SDK, ours or the official one, and what a caller makes of them."""

import contextlib
import time
from itertools import pairwise
from types import SimpleNamespace

from .native_clients import background_loop
from .waiting import wait_until

STORY = [{"role": "user", "content": "Tell a story"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 16}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS = {"extra_body": {"ignore_eos": True}}
_CHOICES = {"city": ["Paris", "Rome"], "days": [1, 2], "by": ["train", "air"]}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"enum": values} for name, values in _CHOICES.items()},
    "required": list(_CHOICES),
    "additionalProperties": False,
}
TRIP = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": _SCHEMA}},
    "max_tokens": 200,
}


def is_trip(fields):
    return fields.keys() == _CHOICES.keys() and all(fields[name] in values for name, values in _CHOICES.items())


class Caller:
    """A stream of either client as a blocking iterator."""

    def __init__(self, llm, run=None):
        self.llm, self._run = llm, run

    def stream(self, route="chat", **options):
        api, prompt = {
            "chat": (self.llm.chat.completions, {"messages": STORY}),
            "completions": (self.llm.completions, {"prompt": "Once upon a time"}),
        }[route]
        chunks = api.create(**prompt | GREEDY | STREAM | options)
        return self._closing(chunks) if self._run is None else self._blocking(self._run(chunks))

    def _closing(self, chunks):
        with chunks:
            yield from chunks

    def _blocking(self, chunks):
        async def step():
            return await anext(chunks, None)

        try:
            while (chunk := self._run(step())) is not None:
                yield chunk
        finally:
            self._run(chunks.close())


@contextlib.contextmanager
def calling(module, kind, base_url, **options):
    """`module` has the classes `OpenAI` and `AsyncOpenAI`. `kind` is "sync" or "asyncio"."""
    if kind == "sync":
        with module.OpenAI(base_url=base_url, api_key="none", **options) as llm:
            yield Caller(llm)
        return
    with background_loop() as run:
        llm = module.AsyncOpenAI(base_url=base_url, api_key="none", **options)
        try:
            yield Caller(llm, run)
        finally:
            run(llm.close())


def summary(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    usages = [each.usage for each in chunks if each.usage]
    return SimpleNamespace(
        text="".join((each.delta.content or "") if hasattr(each, "delta") else each.text for each in choices),
        ids=len({each.id for each in chunks}),
        reasons=[each.finish_reason for each in choices if each.finish_reason],
        usage=[(each.prompt_tokens, each.completion_tokens, each.total_tokens) for each in usages],
    )


def at_work(replicas):
    [replica] = wait_until(lambda: [each for each in replicas if each.metric("requests_processing")], "one generates")
    return replica


def interrupted(chunks, replicas, how):
    """The summary of a stream whose replica gets the signal after its first token, and its longest pause."""
    got = [next(chunks), next(chunks)]
    with at_work(replicas).signalled(how):
        times = [time.monotonic()]
        for chunk in chunks:
            got.append(chunk)
            times.append(time.monotonic())
    return summary(got), max(later - earlier for earlier, later in pairwise(times))
