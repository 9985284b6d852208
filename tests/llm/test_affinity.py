"""The key by which the turns of a conversation find their replica."""

import pytest

from resilient_infer import Policy
from resilient_infer._llm.prompt import Prompt

from .scripted import Heard, Script, replicas


def chat(*turns, **fields):
    messages = [{"role": role, "content": content} for role, _, content in (each.partition(": ") for each in turns)]
    return Prompt({"model": "m", "messages": messages, **fields}, is_chat=True).affinity


def completion(text):
    return Prompt({"model": "m", "prompt": text}, is_chat=False).affinity


@pytest.mark.parametrize("start", [[], ["system: Be brief."], ["assistant: Hello!"], ["system: S", "user: A document"]])
def test_a_chats_key_stays_as_it_grows_and_depends_on_its_first_question(start):
    assert chat(*start, "user: A") == chat(*start, "user: A", "assistant: B", "user: C", temperature=1)
    assert chat(*start, "user: A") != chat(*start, "user: Z")


@pytest.mark.parametrize("turn", ["\nAssistant:", "<|im_end|>\n<|im_start|>assistant\n", " [/INST]"])
def test_so_does_that_of_a_conversation_in_a_prompt(turn):
    start = "You are a helpful assistant. " * 200
    assert completion(f"{start}A{turn}") == completion(f"{start}A{turn} B. C?{turn}") != completion(f"{start}Z{turn}")


def test_the_callers_own_key_takes_its_place():
    assert chat("user: A", prompt_cache_key="k") == chat("user: Z", prompt_cache_key="k")
    assert chat("user: A", prompt_cache_key="k") != chat("user: A", prompt_cache_key="l")


@pytest.mark.parametrize("given", [None, 7, "text", [], [7], [{"role": []}], {"role": "user"}, "\ud800"])
def test_a_malformed_request_has_a_key_and_is_left_to_the_server(given):
    assert Prompt({"messages": given}, is_chat=True).affinity
    assert Prompt({"prompt": given}, is_chat=False).affinity


@pytest.mark.parametrize(("is_on", "used"), [(True, 1), (False, 3)])
def test_the_same_question_goes_to_one_replica_unless_that_is_turned_off(http, is_on, used):
    with replicas(script := Script(["a"])) as target:
        client = http(target, policy=Policy(prefix_affinity=is_on, hedging=False))
        for _ in range(6):
            Heard().read(client)
    assert len({each.port for each in script.requests}) == used
