"""What takes over from a stream that is cut, and when nothing may."""

import json
import threading

import httpx
import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.resuming import MAX_RESUMPTIONS

from ..support.waiting import PATIENCE, wait_until
from .scripted import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PROMPT,
    Heard,
    Script,
    after,
    begin,
    ending_with,
    replicas,
    request,
    unbroken,
    whole,
)

WORDS = ["One", " two", " three", " four", " five", " six", " seven", " eight"]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def text(*pieces, **choice):
    return [{"delta": {"content": each}, **choice} for each in pieces]


def finish(reason="stop", **choice):
    return [{"delta": {}, "finish_reason": reason, **choice}]


def tool_call(identity, *pieces):
    head = {"index": 0, "id": identity, "type": "function", "function": {"name": "add", "arguments": ""}}
    calls = [head, *({"index": 0, "function": {"arguments": each}} for each in pieces)]
    return [*({"delta": {"tool_calls": [each]}} for each in calls), *finish("tool_calls")]


def read(http, script, path=CHAT, policy=None, **fields):
    with replicas(script) as target:
        return Heard().read(http(target, policy=policy), path, **fields)


def read_until_error(http, script, policy=None, **fields):
    heard = Heard()
    with replicas(script) as target, pytest.raises(httpx.RemoteProtocolError) as caught:
        heard.read(http(target, policy=policy), **fields)
    return heard, caught.value


def test_a_healthy_stream_arrives_byte_for_byte_from_one_unchanged_request(http):
    data = b": hello\n\n" + unbroken(Script(WORDS)).raw.replace(b"\n\n", b"\n\n: ping\r\n\r\n", 3)
    script = Script(WORDS, faults=[lambda exchange, _: whole(exchange, data)])
    assert read(http, script).raw == data
    assert [each.fields for each in script.requests] == [request()]


@pytest.mark.parametrize("owner", ["llamacpp", "vllm", "sglang"])
def test_a_chat_is_continued_elsewhere_with_what_is_left_of_its_limits(http, owner):
    script = Script(WORDS, owner=owner, faults=[after(4)])
    assert read(http, script, max_tokens=6, min_tokens=4).summary == unbroken(script, max_tokens=6).summary
    first, second = script.requests
    assert first.port != second.port
    assert second.fields == request(
        messages=[*MESSAGES, {"role": "assistant", "content": "One two three"}],
        continue_final_message=True,
        add_generation_prompt=False,
        max_tokens=3,
        min_tokens=1,
    )


@pytest.mark.parametrize(("owner", "limit"), [("llamacpp", None), ("vllm", 14), ("Triton Inference Server", 14)])
def test_a_completion_is_continued_within_the_servers_own_limit(http, owner, limit):
    script = Script(WORDS, owner=owner, faults=[after(2)])
    assert read(http, script, COMPLETIONS).text == "".join(WORDS)
    fields = script.requests[1].fields
    assert (fields["prompt"], fields.get("max_tokens")) == (PROMPT + "One two", limit)


@pytest.mark.parametrize(
    ("server", "fields"),
    [
        ({"owner": "somebody else"}, {}),
        ({"owner": "Triton Inference Server"}, {}),
        ({"continues": False}, {}),
        ({}, {"response_format": {"type": "json_object"}}),
        ({}, {"grammar": "root ::= .*"}),
        ({}, {"tools": TOOLS}),
        ({}, {"n": 2}),
        ({}, {"logprobs": True}),
        ({}, {"a_constraint_of_next_year": "x"}),
        ({}, {"messages": [*MESSAGES, {"role": "assistant", "content": "One"}]}),
    ],
)
def test_what_cannot_be_continued_safely_is_replayed(http, server, fields):
    script = Script(WORDS, faults=[after(4)], **server)
    assert read(http, script, **fields).summary == unbroken(script, **fields).summary
    assert [each.fields for each in script.requests] == [request(**fields)] * 2


def test_a_continuation_that_is_refused_is_followed_by_a_replay(http):
    script = Script(WORDS, owner="vllm", faults=[after(4), lambda exchange, _: exchange.reply(400, {"message": "no"})])
    assert read(http, script).summary == unbroken(script).summary
    assert script.requests[2].fields == request()


@pytest.mark.parametrize("start", [text("One two", " three"), [{"delta": {"reasoning_content": " three"}}]])
def test_a_continuation_that_echoes_or_reasons_is_not_used(http, start):
    answer = text("One", " two", " three") + finish()
    assert (
        read(http, Script(WORDS, faults=[after(2)], deltas=[answer, start + finish(), answer])).text == "One two three"
    )


def test_a_sampled_continuation_is_tried_until_it_repeats_the_white_space(http):
    deltas = [text("One", ".\n", "Two"), text(", or"), text(" more"), text(".\n", "Three") + finish()]
    script = Script(["One", ".\n"], owner="vllm", faults=[after(2)], deltas=deltas)
    assert read(http, script).text == "One.\nThree"
    assert [each.fields["messages"][-1]["content"] for each in script.requests[1:]] == ["One"] * 3


def test_a_replay_may_be_divided_differently_and_keeps_the_id_of_a_tool_call(http):
    deltas = [tool_call("first", '{"a"', ": 1,", ' "b": 2}'), tool_call("second", '{"', 'a": 1, "b', '": 2}')]
    heard = read(http, Script(WORDS, faults=[after(3)], deltas=deltas), tools=TOOLS)
    calls = [call for choice in heard.choices for call in choice["delta"].get("tool_calls", ())]
    assert json.loads("".join(each["function"].get("arguments", "") for each in calls)) == {"a": 1, "b": 2}
    assert [(each["id"], each["function"]["name"]) for each in calls if "id" in each] == [("first", "add")]
    assert sum("name" in each["function"] for each in calls) == 1
    assert heard.summary["reasons"] == ["tool_calls"]


@pytest.mark.parametrize(
    "second",
    [
        text("One", " too", " three") + finish(),
        text("One") + finish(),
        tool_call("id", "{}"),
        [{"delta": {"content": "One two three"}, "logprobs": {"content": [1, 2, 3]}}, *finish()],
    ],
)
def test_a_different_answer_is_never_spliced_in(http, second):
    script = Script(WORDS, owner="somebody else", faults=[after(2)], deltas=[text("One", " two"), second])
    heard, error = read_until_error(http, script)
    assert (heard.text, len(heard.chunks)) == ("One two", 2)
    assert str(error) == (
        "the stream was cut after 7 characters in 2 chunks had been delivered, and was not resumed: "
        "another replica gave a different answer"
    )


@pytest.mark.parametrize(("second_choice", "expected"), [("B", "ABCD"), ("X", "AB")])
def test_no_choice_goes_on_until_every_choice_has_been_repeated(http, second_choice, expected):
    first = text("A") + text("B", index=1)
    second = text("A", "C") + finish() + text(second_choice, "D", index=1) + finish(index=1)
    script, heard = Script(WORDS, faults=[after(2)], deltas=[first, second]), Heard()
    with replicas(script) as target:
        try:
            heard.read(http(target), n=2)
        except httpx.RemoteProtocolError:
            assert second_choice == "X"
    assert heard.text == expected


def test_a_choice_that_has_finished_gets_no_more_text(http):
    first = text("A") + finish() + text("B", index=1)
    second = [{"delta": {"content": "AA"}, "finish_reason": "stop"}, *text("B", index=1), *finish(index=1)]
    assert read_until_error(http, Script(WORDS, faults=[after(3)], deltas=[first, second]), n=2)[0].text == "AB"


def test_a_finish_reason_on_every_chunk_does_not_hide_a_cut(http):
    """As from KServe's Hugging Face back end."""
    script = Script(WORDS, owner="", faults=[after(3)], deltas=[text(*WORDS, finish_reason="length")])
    assert read(http, script, stream_options={}).text == "".join(WORDS)


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [b"[DONE]"],
        [{"choices": [{"index": 0, "delta": {"content": " lost"}, "finish_reason": "abort"}]}, b"[DONE]"],
        [{"error": {"message": "EngineCore encountered an issue", "type": "InternalServerError", "code": 500}}],
    ],
)
def test_a_stream_that_ends_without_finishing_was_cut(http, ending):
    script = Script(WORDS, faults=[after(3, ending_with(*ending))])
    assert read(http, script).summary == unbroken(script).summary


def test_a_server_that_gives_no_finish_reason_is_believed_once_a_replay_ends_at_the_same_place(http):
    for policy, requests in ((None, 2), (Policy(resume_streams=False), 1)):
        script = Script(WORDS, owner="", deltas=[text("A", "B")])
        heard = read(http, script, policy=policy)
        assert (heard.text, heard.summary["done"], len(script.requests)) == ("AB", [0], requests)


@pytest.mark.parametrize("then", [lambda exchange, rest: exchange.cut(), ending_with()])
def test_a_cut_after_the_finish_reason_does_no_harm_if_no_usage_is_owed(http, then):
    script = Script(WORDS, faults=[after(3, then)], deltas=[text("A", "B") + finish()])
    heard = read(http, script, stream_options={})
    assert (heard.text, heard.summary["reasons"], len(script.requests)) == ("AB", ["stop"], 1)


def test_such_a_finish_reason_does_not_wait_for_the_end_of_the_stream(http):
    script = Script(WORDS, faults=[after(2, lambda exchange, _: exchange.rfile.read(1))], deltas=[text("A") + finish()])
    with replicas(script) as target, http(target).stream("POST", CHAT, json=request(stream_options={})) as response:
        assert any('"stop"' in line for line in response.iter_lines())


def test_a_finish_that_waited_for_usage_is_delivered_if_no_replica_can_add_that(http):
    def script(*then):
        return Script(WORDS, owner="", faults=[after(2, *then)], deltas=[text("A") + finish(), text("X") + finish()])

    assert read(http, script(ending_with())).summary["reasons"] == ["stop"]
    heard, _ = read_until_error(http, script())
    assert (heard.text, heard.summary["reasons"]) == ("A", ["stop"])


def test_a_stream_that_ends_with_a_choice_missing_was_cut(http):
    choices = text("A") + finish() + text("B", index=1) + finish(index=1)
    script = Script(WORDS, faults=[after(2, ending_with())], deltas=[choices])
    assert read(http, script, n=2, stream_options={}).summary["reasons"] == ["stop", "stop"]


@pytest.mark.parametrize("events", range(1, 7))
def test_a_replay_gives_each_log_probability_and_each_choices_usage_once(http, events):
    """llama.cpp gives usage for each choice. A token that is half a character has no text."""

    def token(name, content):
        return {"choices": [{"index": 0, "delta": {"content": content}, "logprobs": {"content": [{"token": name}]}}]}

    chunks = [token("A", "A"), token("b1", ""), token("b2", "é"), {"choices": finish(index=0)}]
    chunks += [{"choices": [], "usage": {"choice": 0}}, {"choices": text("B", index=1)}, {"choices": finish(index=1)}]
    chunks += [{"choices": [], "usage": {"choice": 1}}]
    faults = [after(0, ending_with(*chunks[:events])), after(0, ending_with(*chunks, b"[DONE]"))]
    assert read(http, Script(WORDS, faults=faults), n=2, logprobs=True).chunks == chunks


def test_a_servers_error_is_named_if_the_stream_cannot_be_resumed_after_it(http):
    failing = after(1, ending_with({"error": {"message": "out of memory"}}))
    _, error = read_until_error(http, Script(WORDS, owner="", faults=[failing], deltas=[text("A"), text("X")]))
    assert "different answer" in str(error) and "out of memory" in str(error)


def test_a_full_queue_that_comes_as_an_event_sends_the_call_elsewhere(http):
    full = {"error": {"object": "error", "message": "The request queue is full.", "code": 503}}
    script = Script(WORDS, owner="sglang", faults=[after(0, ending_with(full, b"[DONE]"))])
    assert read(http, script).summary == unbroken(script).summary


@pytest.mark.parametrize("events", [0, 3])
@pytest.mark.parametrize("kind", [{"code": 400}, {"code": "context_length_exceeded", "type": "invalid_request_error"}])
def test_an_error_in_the_request_is_passed_on_as_it_came(http, events, kind):
    error = {"error": {**kind, "message": "the request exceeds the available context size"}}
    script = Script(WORDS, faults=[after(events, ending_with(error))])
    assert read(http, script).chunks[-1] == error
    assert len(script.requests) == 1


@pytest.mark.parametrize("setting", ["resume_streams", "idempotent"])
def test_resuming_can_be_off_for_a_model(http, setting):
    script = Script(WORDS, faults=[after(3, ending_with())])
    heard, error = read_until_error(http, script, Policy(models={"m": {setting: False}}))
    assert (heard.text, len(script.requests)) == ("One two", 1)
    assert "cut after 7 characters in 2 chunks" in str(error)
    assert error.__cause__.reason is Reason.NOT_IDEMPOTENT


def test_without_resuming_a_stream_is_still_retried_until_its_first_token(http):
    script = Script(WORDS, faults=[after(1)])
    assert read(http, script, policy=Policy(resume_streams=False)).summary == unbroken(script).summary


def test_a_request_that_cuts_every_stream_is_given_up(http):
    script = Script(WORDS, faults=[after(2)] * 20)
    heard, _ = read_until_error(http, script)
    assert heard.text == "".join(WORDS[: MAX_RESUMPTIONS + 1])
    assert len(script.requests) == MAX_RESUMPTIONS + 1


@pytest.mark.parametrize(
    ("kind", "data"),
    [("text/event-stream", b'data: {"content": "a"}\n\ndata: {"co'), ("application/json", b'{"a": 1}')],
)
def test_a_reply_of_another_form_is_passed_on_and_never_resumed(http, kind, data):
    def send(exchange, _):
        exchange.head(200, {"Content-Type": kind, "Transfer-Encoding": "chunked"})
        exchange.chunk(data)
        exchange.chunk(b"") if len(script.requests) == 1 else exchange.cut()

    script = Script(WORDS, faults=[send, send])
    assert read(http, script).raw == data
    read_until_error(http, script)
    assert len(script.requests) == 2


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("resilient_infer._core.lateness.GAP_LEAST", 0.2)


def test_a_silent_stream_is_raced_and_then_closed(http, impatient):
    closed = []
    script = Script(WORDS, faults=[after(3, lambda exchange, rest: closed.append(exchange.is_closed_within()))])
    assert read(http, script).summary == unbroken(script).summary
    assert wait_until(lambda: closed, "the first replica notices") == [True]


@pytest.mark.parametrize("copy", ["is slow", "differs"])
def test_a_silent_stream_that_speaks_again_is_kept(http, impatient, copy):
    copied = threading.Event()

    def go_on(exchange, rest):
        copied.wait(PATIENCE)
        exchange.chunk(rest)
        exchange.chunk(b"")

    def second(exchange, data):
        begin(exchange)
        if copy == "differs":
            exchange.chunk(data.replace(b"two", b"too"))
            exchange.is_closed_within()
        copied.set()
        exchange.is_closed_within()

    script = Script(WORDS, owner="somebody else", faults=[after(3, go_on), second])
    assert read(http, script).raw == unbroken(Script(WORDS)).raw


def test_a_read_timeout_says_how_much_was_delivered(http):
    script = Script(WORDS, faults=[after(3, lambda exchange, rest: exchange.is_closed_within())])
    with replicas(script, 1) as target, pytest.raises(httpx.ReadTimeout, match="after 7 characters"):
        Heard().read(http(target, timeout=httpx.Timeout(PATIENCE, read=1)))


def test_a_slow_first_token_is_hedged_and_the_loser_is_closed(http):
    closed = []
    script = Script(WORDS)
    with replicas(script) as target:
        client = http(target)
        while len(script.requests) < 30:
            Heard().read(client)
        script.requests = []
        script.faults = [after(1, lambda exchange, rest: closed.append(exchange.is_closed_within()))]
        assert Heard().read(client).summary == unbroken(script).summary
        assert wait_until(lambda: closed, "the first replica notices") == [True]


@pytest.mark.parametrize("events", [0, 3])
def test_closing_a_stream_closes_its_connection(http, events):
    closed = []
    script = Script(WORDS, faults=[after(events, lambda exchange, rest: closed.append(exchange.is_closed_within()))])
    with replicas(script) as target:
        with http(target, policy=Policy(max_in_flight=1)).stream("POST", CHAT, json=request()) as response:
            assert not events or b"One" in next(response.iter_bytes())
        assert wait_until(lambda: closed, "the replica notices") == [True]
    assert len(script.requests) == 1


def test_the_key_goes_with_each_question(http):
    script = Script(WORDS, faults=[after(3)])
    with replicas(script) as target:
        client = http(target)
        client.headers["Authorization"] = "Bearer key"
        Heard().read(client)
    assert {"/v1/models", "/tokenize"} <= {path for path, _ in script.questions}
    assert {headers["Authorization"] for _, headers in script.questions} == {"Bearer key"}


def test_spans_and_metrics_have_the_first_token_and_the_resumption_and_no_text(http, sdk):
    read(http, Script(WORDS, faults=[after(3)]))
    [call] = wait_until(lambda: [span for span in sdk.ended if span.name == "chat m"], "the call's span ends")
    facts = dict(call.attributes)
    assert 0 < facts["gen_ai.response.time_to_first_chunk"] < (call.end_time - call.start_time) / 1e9
    assert facts.items() >= {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}.items()
    assert facts["resilient_infer.resumptions"] == sdk.total("resumptions", model="m") == 1
    assert [each.attributes["resilient_infer.outcome"] for each in sdk.below(call)] == ["lost", "success"]
    assert sdk.total("gen_ai.client.operation.time_to_first_chunk", **{"gen_ai.request.model": "m"}) == 1
    assert not [span for span in sdk.ended if PROMPT in span.to_json() or "One" in span.to_json()]
