"""The advice that is only for servers which speak OpenAI's protocol."""

from __future__ import annotations

from collections.abc import Iterator

from .exam import KSERVE_PREFIX, Exam, Result
from .openai_exam import CONTINUED, REPLAYED, OpenAiExam
from .terms import Advice, problem, some

_BELOW = f"OpenAI's protocol below /{KSERVE_PREFIX}/v1. End the target with that, here and in base_url."
_CONTINUING = "continued: another replica goes on from the text that was delivered."
_REPLAYING = (
    "replayed: the request is sent again, and the stream goes on only if the new answer repeats what was delivered. "
    "Otherwise it raises, which with a temperature above 0 is likely."
)
_EXCEPTIONS = "One with tools, a schema, reasoning or several choices is"
_FATES = {
    (
        CONTINUED,
        CONTINUED,
    ): f"A chat or a completion that is cut mid-stream is {_CONTINUING} {_EXCEPTIONS} {_REPLAYING}",
    (REPLAYED, CONTINUED): f"A completion that is cut mid-stream is {_CONTINUING} This server cannot continue a chat, "
    f"so that is {_REPLAYING}",
    (REPLAYED, REPLAYED): "This server is not known to continue an answer, so a chat or a completion that is cut "
    f"mid-stream is {_REPLAYING}",
}


def on_state(exam: Exam, replica: Result) -> Advice | None:
    """For a replica that is not ready. None if the advice is the same as in any protocol."""
    if not isinstance(exam, OpenAiExam):
        return None
    if replica.has_openai_below:
        return problem("base-path", f"This server speaks {_BELOW}")
    if replica.state == "needs a key":
        text = "The server wants an API key, or refuses this one. Give it as --header 'authorization: Bearer KEY'."
        return problem("unauthorized", f"{text} OPENAI_API_KEY is not read.")
    if replica.state == "not ready" and replica.models is not None:
        text = f"The server does not list the model {exam.model!r}. It lists {some(list(replica.models)) or 'none'}."
        return problem("model-not-ready", text)
    if replica.state == "not ready" and replica.speaks_openai:
        text = "The server is not ready: it is still loading its model, or is stopping. Calls go to other replicas, or "
        return problem("not-ready", f"{text}wait for up to Policy.max_wait.")
    return None


def on_replica(exam: Exam, replica: Result) -> Iterator[Advice]:
    if replica.has_openai_below and not isinstance(exam, OpenAiExam):
        yield Advice("note", "also-openai", f"This server also speaks {_BELOW}")
    if replica.cut_streams is not None:
        yield Advice("note", "cut-streams", _FATES[replica.cut_streams["chat"], replica.cut_streams["completions"]])
    if exam.model and replica.takes_any_name and replica.models and exam.model not in replica.models:
        text = f"The server does not list {exam.model!r}, but answers to any name with {some(list(replica.models))}."
        yield Advice("note", "any-model-name", text)


def on_fleet(exam: Exam, replicas: list[Result]) -> Iterator[Advice]:
    if not isinstance(exam, OpenAiExam) or not any(each.speaks_openai for each in replicas):
        return
    holders: dict[tuple[str, ...], list[str]] = {}
    for each in replicas:
        if each.models:
            holders.setdefault(tuple(each.models), []).append(each.address)
    if len(holders) > 1 and any(each.takes_any_name for each in replicas):
        groups = "; ".join(f"{some(models)} on {some(where)}" for models, where in holders.items())
        yield problem(
            "models-mixed",
            f"Replicas list different models: {groups}. llama.cpp with one model answers to any name, so a call may "
            "be answered, or a stream continued, by the wrong model. Give each model a target of its own.",
        )
    arguments = f"base_url={exam.base_url!r}" + ", tls=..." * (exam.tls is not None and "https://" not in exam.base_url)
    yield Advice(
        "note",
        "client",
        f"Call it with resilient_infer.openai.OpenAI({arguments}) or AsyncOpenAI. Another library that takes an httpx "
        "client can be given one with resilient_infer.Transport.",
    )
