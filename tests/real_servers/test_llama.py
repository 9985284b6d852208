"""Streams from real llama.cpp servers, through OpenAI's SDK, while their replicas are stopped."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from itertools import pairwise
from types import SimpleNamespace

import openai
import pytest

from resilient_infer import Policy
from resilient_infer._core import lateness
from resilient_infer.events import Resent
from resilient_infer.openai import AsyncOpenAI, OpenAI

from ..support import servers
from ..support.native_clients import background_loop
from ..support.servers import Llama
from ..support.waiting import wait_until

pytestmark = pytest.mark.servers

STORY = [{"role": "user", "content": "Tell a story"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 16}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "days": {"enum": [1, 2]}, "by": {"enum": ["train", "air"]}},
    "required": ["city", "days", "by"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def _llamas(launch):
    with launch(Llama, "abc") as made:
        yield made


@pytest.fixture
def llamas(_llamas):
    return servers.restore(_llamas)


def url(replicas):
    return servers.url(replicas, "http") + "/v1"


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
def calling(kind, replicas, **options):
    if kind == "sync":
        with OpenAI(base_url=url(replicas), api_key="none", **options) as llm:
            yield Caller(llm)
        return
    with background_loop() as run:
        llm = AsyncOpenAI(base_url=url(replicas), api_key="none", **options)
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


def interrupted(chunks, replicas, how=signal.SIGKILL):
    """The summary of a stream whose replica gets the signal after its first token, and its longest pause."""
    got, times = [next(chunks), next(chunks)], []
    victim = at_work(replicas)
    victim.process.send_signal(how)
    try:
        times.append(time.monotonic())
        for chunk in chunks:
            got.append(chunk)
            times.append(time.monotonic())
    finally:
        victim.thaw() if how == signal.SIGSTOP else victim.kill()
    return summary(got), max(later - earlier for earlier, later in pairwise(times))


@pytest.fixture(scope="module")
def unbroken(_llamas):
    """From the official class."""
    with openai.OpenAI(base_url=f"http://{url(servers.restore(_llamas)[:1])}", api_key="none") as llm:
        return {route: summary(list(Caller(llm).stream(route))) for route in ("chat", "completions")}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda each: each.name)
@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("kind", ["sync", "asyncio"])
def test_a_stream_is_whole_whatever_stops_its_replica(llamas, unbroken, events, record_property, kind, route, how):
    generated = {each: each.metric("tokens_predicted_total") for each in llamas}
    with calling(kind, llamas) as caller:
        got, pause = interrupted(caller.stream(route), llamas, how)
    record_property("pause", pause)
    assert got == unbroken[route]
    [resent] = [each for each in events if isinstance(each, Resent)]
    [heir] = [each for each in llamas if each.owns(resent.replica)]
    assert 0 < heir.metric("tokens_predicted_total") - generated[heir] < GREEDY["max_tokens"], "it was not continued"


def test_a_sampled_stream_is_continued_within_its_limit(llamas):
    with calling("sync", llamas) as caller:
        got, _ = interrupted(caller.stream(temperature=1, extra_body={"ignore_eos": True}), llamas)
    assert (got.ids, got.reasons, got.usage[0][1]) == (1, ["length"], GREEDY["max_tokens"])


@pytest.mark.parametrize("temperature", [0, 2])
def test_a_schema_is_completed_validly_or_raises(llamas, temperature):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    with calling("sync", llamas) as caller:
        try:
            got, _ = interrupted(caller.stream(response_format=form, max_tokens=200, temperature=temperature), llamas)
        except openai.APIConnectionError as error:
            assert temperature and "had been delivered" in str(error)
        else:
            trip = json.loads(got.text)
            assert all(trip[name] in each["enum"] for name, each in SCHEMA["properties"].items())


def test_a_server_that_would_start_a_new_answer_is_given_a_replay(launch, unbroken):
    with (
        launch(Llama, "ab", ["--no-prefill-assistant"]) as replicas,
        calling("sync", servers.restore(replicas)) as caller,
    ):
        assert interrupted(caller.stream(), replicas)[0] == unbroken["chat"]


def test_a_long_prefill_and_a_slow_reader_break_nothing(llamas, events, record_property):
    with calling("sync", llamas) as caller:
        began = time.monotonic()
        chunks = caller.stream(
            "completions", prompt="One more line. " * 150, max_tokens=24, extra_body={"ignore_eos": True}
        )
        got = [next(chunks)]
        record_property("prefill", time.monotonic() - began)
        time.sleep(lateness.GAP_LEAST + 1)  # this is the slow reader
        assert summary([*got, *chunks]).usage[0][1] == 24
    assert events == []


@pytest.mark.parametrize("kind", ["sync", "asyncio"])
def test_closing_a_stream_stops_generation(llamas, kind):
    with calling(kind, llamas) as caller:
        next(chunks := caller.stream(max_tokens=1900, extra_body={"ignore_eos": True}))
        replica = at_work(llamas)
        decoded = replica.metric("n_decode_total")
        chunks.close()
        wait_until(lambda: not replica.metric("requests_processing"), "it has stopped")
    assert replica.metric("n_decode_total") - decoded < 500


def test_calls_wait_for_a_server_that_is_still_loading(llamas, unbroken):
    llamas[0].kill()
    llamas[0].start()
    with calling("sync", llamas[:1], policy=Policy(max_wait=120)) as caller:
        assert summary(list(caller.stream())) == unbroken["chat"]


TURN = """
import json, sys, httpx, resilient_infer
with httpx.Client(transport=resilient_infer.Transport(sys.argv[1]), base_url="http://llm", timeout=120) as http:
    print(http.post("/v1/chat/completions", json=json.loads(sys.argv[2])).text)
"""


def test_turns_from_new_processes_find_their_prefix_and_conversations_spread(llamas, record_property):
    def turn(messages):
        request = json.dumps(GREEDY | {"messages": messages, "max_tokens": 2})
        reply = json.loads(subprocess.check_output([sys.executable, "-c", TURN, url(llamas), request]))
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "Go on"}]
        return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def conversation(number):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{number} is my number. Why?"}]

    hits = []
    for number in range(4):
        messages = conversation(number)
        usage = [turn(messages) for _ in range(3)]
        hits += [cached >= before for (before, _), (_, cached) in pairwise(usage)]
    record_property("hits", hits)
    assert sum(hits) >= 0.9 * len(hits)
    before = {each: each.metric("n_decode_total") for each in llamas}
    with calling("sync", llamas) as caller:
        for number in range(4, 18):
            caller.llm.chat.completions.create(**GREEDY | {"messages": conversation(number), "max_tokens": 1})
    assert sum(each.metric("n_decode_total") > before[each] for each in llamas) >= 2
