"""Streams from real llama.cpp servers, through OpenAI's SDK, while their replicas are stopped."""

import json
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import openai
import pytest

from resilient_infer import Policy, cli, openai as ours
from resilient_infer._core import lateness
from resilient_infer.events import Resent

from ..support import chats, servers
from ..support.chats import ENDLESS, GREEDY, TRIP, at_work, interrupted, is_trip, summary
from ..support.servers import Llama
from ..support.waiting import wait_until

# The SDK has deprecated completions, which the servers still have.
pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("ignore:deprecated")]

LENGTH = 32  # tokens; the stream must still be running when a busy machine gets to sending the signal


@pytest.fixture(scope="module")
def _llamas(launch):
    with launch(Llama, "abc") as made:
        yield made


@pytest.fixture
def llamas(_llamas):
    return servers.restore(_llamas)


def url(replicas):
    return servers.url(replicas, "http") + "/v1"


def calling(kind, replicas, **options):
    return chats.calling(ours, kind, url(replicas), **options)


@pytest.fixture(scope="module")
def unbroken(_llamas):
    """From the official class."""
    with chats.calling(openai, "sync", f"http://{url(servers.restore(_llamas)[:1])}") as caller:
        return {route: summary(list(caller.stream(route, max_tokens=LENGTH))) for route in ("chat", "completions")}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda each: each.name)
@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("kind", ["sync", "asyncio"])
def test_a_stream_is_whole_whatever_stops_its_replica(llamas, unbroken, events, record_property, kind, route, how):
    generated = {each: each.metric("tokens_predicted_total") for each in llamas}
    with calling(kind, llamas) as caller:
        got, pause = interrupted(caller.stream(route, max_tokens=LENGTH), llamas, how)
    record_property("pause", pause)
    assert got == unbroken[route]
    [resent] = [each for each in events if isinstance(each, Resent)]
    [heir] = [each for each in llamas if each.owns(resent.replica)]
    assert 0 < heir.metric("tokens_predicted_total") - generated[heir] < LENGTH, "it was not continued"


def test_a_sampled_stream_is_continued_within_its_limit(llamas):
    with calling("sync", llamas) as caller:
        got, _ = interrupted(caller.stream(max_tokens=LENGTH, temperature=1, **ENDLESS), llamas, signal.SIGKILL)
    assert (got.ids, got.reasons, got.usage[0][1]) == (1, ["length"], LENGTH)


@pytest.mark.parametrize("temperature", [0, 2])
def test_a_schema_is_completed_validly_or_raises(llamas, temperature):
    with calling("sync", llamas) as caller:
        try:
            got, _ = interrupted(caller.stream(temperature=temperature, **TRIP), llamas, signal.SIGKILL)
        except openai.APIConnectionError as error:
            assert temperature and "had been delivered" in str(error)
        else:
            assert is_trip(json.loads(got.text))


def test_a_request_with_a_field_that_we_do_not_know_is_replayed(llamas, unbroken):
    before = {each: each.metric("tokens_predicted_total") for each in llamas}
    with calling("sync", llamas) as caller:
        got, _ = interrupted(caller.stream(max_tokens=LENGTH, extra_body={"unheard_of": 1}), llamas, signal.SIGKILL)
    assert got == unbroken["chat"]
    generated = [each.metric("tokens_predicted_total") - before[each] for each in llamas if each.is_running()]
    assert sorted(generated) == [0, LENGTH]


def test_a_long_prefill_and_a_slow_reader_break_nothing(llamas, events, record_property):
    with calling("sync", llamas) as caller:
        began = time.monotonic()
        chunks = caller.stream("completions", prompt="One more line. " * 150, max_tokens=24, **ENDLESS)
        got = [next(chunks)]
        record_property("prefill", time.monotonic() - began)
        time.sleep(lateness.GAP_LEAST + 1)  # this is the slow reader
        assert summary([*got, *chunks]).usage[0][1] == 24
    assert events == []


@pytest.mark.parametrize("kind", ["sync", "asyncio"])
def test_closing_a_stream_stops_generation(llamas, kind):
    with calling(kind, llamas) as caller:
        next(chunks := caller.stream(max_tokens=1900, **ENDLESS))
        replica = at_work(llamas)
        decoded = replica.metric("n_decode_total")
        chunks.close()
        wait_until(lambda: not replica.metric("requests_processing"), "it has stopped")
    assert replica.metric("n_decode_total") - decoded < 500


def test_calls_wait_for_a_server_that_is_still_loading(llamas, unbroken):
    llamas[0].kill()
    llamas[0].start()
    with calling("sync", llamas[:1], policy=Policy(max_wait=120)) as caller:
        assert summary(list(caller.stream(max_tokens=LENGTH))) == unbroken["chat"]


def test_the_example_prints_a_story(llamas):
    example = Path(__file__).parents[2] / "examples" / "openai_sdk.py"
    assert subprocess.check_output([sys.executable, example, url(llamas), "chat"], text=True).strip()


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


def test_the_doctor_recognises_it_and_generates_nothing(llamas, capsys):
    decoded = [each.metric("n_decode_total") for each in llamas]
    assert cli.main(["doctor", url(llamas), "--model", "chat", "--json", "--timeout", "20"]) == 0
    found = [(each["server"], each["cut_streams"]) for each in json.loads(capsys.readouterr().out)["replicas"]]
    assert found == [("llama.cpp", {"chat": "continued", "completions": "continued"})] * len(llamas)
    assert [each.metric("n_decode_total") for each in llamas] == decoded
