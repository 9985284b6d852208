"""The language models of `resilient_infer.testing`, as OpenAI's SDK and our client see them."""

import contextlib
import re
import threading
from pathlib import Path

import httpx
import openai
import pytest

from resilient_infer import Policy
from resilient_infer.openai import OpenAI
from resilient_infer.testing import Fleet

from ..support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK says so of completions

ROUTES = ["chat", "completions"]
STORY = "Once upon a time there was"


@pytest.fixture
def gate():
    made = threading.Event()
    yield made
    made.set()


@pytest.fixture
def fleet(gate):
    def story(prompt):
        yield "Once upon"
        gate.wait()
        yield " a time there was"

    with Fleet(2, language_models={"story": story, "echo": lambda prompt: prompt, "bad": lambda _: 1 / 0}) as made:
        yield made


@pytest.fixture(scope="module")
def _connections():
    with httpx.Client() as made:  # each new client would load the system's certificates
        yield made


@pytest.fixture
def official(fleet, _connections):
    url = f"http://{fleet[0].http_address}/v1"
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=_connections)


def ask(llm, route, model="story", prompt="Tell a story", **options):
    if route == "completions":
        return llm.completions.create(model=model, prompt=prompt, **options)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": prompt}]
    return llm.chat.completions.create(model=model, messages=messages, **options)


def stream(llm, route="chat", **options):
    return ask(llm, route, stream=True, stream_options={"include_usage": True}, **options)


def text_of(choice):
    said = getattr(choice, "delta", None) or getattr(choice, "message", None)
    return (said.content or "") if said else choice.text


def summary(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    [reason], [usage] = filter(None, (each.finish_reason for each in choices)), filter(None, (c.usage for c in chunks))
    return "".join(map(text_of, choices)), reason, usage.completion_tokens, usage.prompt_tokens


def up_to_the_gate(chunks):
    got = [next(chunks)]
    while text_of(got[-1].choices[0]) != " upon":
        got.append(next(chunks))
    return got


@pytest.mark.parametrize("route", ROUTES)
def test_limits_and_stops_whole_and_streamed(fleet, official, route):
    for options, expected in (
        ({}, ("a bé c\nd", "stop", 4)),
        ({"max_tokens": 2}, ("a bé", "length", 2)),
        ({"stop": ["é c", "x"]}, ("a b", "stop", 3)),
        ({"stop": "d!"}, ("a bé c\nd", "stop", 4)),
        ({"stop": "a"}, ("", "stop", 1)),
    ):
        options |= {"model": "echo", "prompt": "a bé c\nd"}
        assert summary([ask(official, route, **options)])[:3] == expected
        assert summary(list(stream(official, route, **options)))[:3] == expected
    assert (fleet[0].executions, fleet[0].cancellations) == (10, 0)


def test_models_and_refusals(fleet, official):
    assert [each.id for each in official.models.list()] == ["story", "echo", "bad"]
    for options, words in (
        ({"model": "typo"}, "model 'typo' not found"),
        ({"n": 2}, "'n'"),
        ({"prompt": [1]}, "string"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(official, "completions", **options)
    assert fleet[0].executions == 0
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        stream(official, model="bad")
    with pytest.raises(TypeError, match="must be a function"):
        Fleet(language_models={"chat": "Hello"})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", ["crash", "dead worker"])
def test_our_client_has_a_cut_stream_continued(fleet, gate, route, fault):
    with OpenAI(base_url=fleet.http_url + "/v1", api_key="none", policy=Policy(hedging=False)) as llm:
        got = up_to_the_gate(chunks := stream(llm, route, max_tokens=5))
        victim = next(each for each in fleet if each.executions)
        victim.crash() if fault == "crash" else victim.fail(fault)
        gate.set()
        got += chunks
        assert [(each.executions, each.cancellations) for each in fleet] == [(1, 0), (1, 0)]
        assert summary(got) == summary([ask(llm, route, max_tokens=5)])
    assert summary(got)[:3] == ("Once upon a time there", "length", 5)


def test_a_prefill_is_not_repeated(official, gate):
    gate.set()
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a bc d"}]},
        {"role": "assistant", "content": "a b"},
    ]
    assert summary([official.chat.completions.create(model="echo", messages=messages)])[0] == "c d"
    assert summary(list(stream(official, "completions", prompt="Go: ")))[0] == STORY
    assert summary(list(stream(official, "completions", prompt="Go: Once upon")))[0] == " a time there was"


@pytest.mark.parametrize(("fault", "words"), [("crash", "."), ("model error", "injected failure")])
def test_faults_that_end_a_stream(fleet, official, gate, fault, words):
    up_to_the_gate(chunks := stream(official))
    fleet[0].crash() if fault == "crash" else fleet[0].fail(fault)
    gate.set()
    with pytest.raises((openai.APIError, httpx.TransportError), match=words):
        next(chunks)


@pytest.mark.parametrize("fault", ["drain", "stop", "queue full"])
def test_faults_that_let_a_stream_finish(fleet, official, gate, fault):
    got = up_to_the_gate(chunks := stream(official))
    acting = threading.Thread(target=getattr(fleet[0], fault, lambda: fleet[0].fail(fault)))
    acting.start()

    def is_refused():
        with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
            return not ask(official, "chat", "echo", extra_headers={"connection": "close"})
        return True

    wait_until(is_refused, "new requests are refused")
    gate.set()
    assert summary([*got, *chunks])[0] == STORY
    acting.join()


@pytest.mark.parametrize("fault", ["freeze", "slow"])
def test_faults_that_silence_a_stream_until_it_recovers(fleet, official, gate, fault):
    got = up_to_the_gate(chunks := stream(official))
    fleet[0].freeze() if fault == "freeze" else fleet[0].slow(3600)
    gate.set()
    reader = threading.Thread(target=got.extend, args=(chunks,))
    reader.start()
    reader.join(0.1)
    assert text_of(got[-1].choices[0]) == " upon"
    fleet[0].recover()
    reader.join()
    assert summary(got)[0] == STORY


def test_a_client_that_hangs_up_cancels(fleet, official):
    with stream(official) as chunks:
        up_to_the_gate(chunks)
    with pytest.raises(openai.APITimeoutError):
        ask(official, "chat", timeout=0.05)
    wait_until(lambda: fleet[0].cancellations == 2, "both are counted")


def test_the_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    [example] = [each for each in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "crashed" in each]
    exec(example, names := {})
    names["test_an_answer_is_whole_when_its_replica_crashes"]()
