"""Scripted streams are cut at every kind of boundary, and the caller sees no repeat and no gap."""

import contextlib
import os
import re
from random import Random

import httpx
import pytest

from ..support.registries import own_registry
from .scripted import CHAT, COMPLETIONS, Heard, Script, begin, replicas, unbroken

SEEDS = int(os.environ.get("SEEDS", 120))
WORDS = [" ha", " ha", "ha", " é", "日本", "🙂", "\n", "\n\n", " ", ".\n", " E", "ND", " EN", '"', "\\", "data:", " x"]
OWNERS = ["llamacpp", "vllm", "sglang", "Triton Inference Server", "somebody else"]


def cut_at(choose, random):
    """The stream is sent up to that byte, by events or in any pieces, and ends with or without the end of its body."""
    sizes, is_clean, is_by_events = Random(random.random()), random.random() < 0.3, random.random() < 0.5

    def send(exchange, data):
        begin(exchange)
        data = data[: choose(data)]
        while data:
            end = re.search(rb"\n\r?\n", data) if is_by_events else None
            size = end.end() if end else sizes.choice([1, 7, 100, 10_000])
            exchange.chunk(data[:size])
            data = data[size:]
        exchange.chunk(b"") if is_clean else exchange.cut()

    return send


def boundary(random):
    where, share = random.choice(["byte", "event", "character", "stop", "usage", "done"]), random.random()

    def choose(data):
        places = {
            "byte": range(len(data)),
            "event": [at for at in range(len(data)) if data.startswith(b"data: ", at)],
            "character": [at for at, byte in enumerate(data) if byte & 0xC0 == 0x80],
            "stop": [data.find(b"data: {", at) for at in range(len(data)) if data.startswith((b' E"', b' EN"'), at)],
            "usage": [data.rindex(b"data: {")],
            "done": [data.rindex(b"data: [")],
        }[where] or [len(data) // 2]
        return max(0, places[int(share * len(places))])

    return choose


def test_every_stream_equals_the_unbroken_one(http):
    script = Script([])
    with replicas(script) as target:
        for seed in range(SEEDS):
            random = Random(seed)
            path, script.owner = random.choice([CHAT, COMPLETIONS]), random.choice(OWNERS)
            script.tokens = random.choices(WORDS, k=random.randrange(1, 14))
            script.continues = script.owner in ("vllm", "sglang") or random.random() < 0.7
            script.trims = script.owner in ("vllm", "llamacpp") and random.random() < 0.5
            # Triton cannot count tokens for us, so there each has to have a chunk of its own.
            script.holds_stops = random.random() < 0.5 and not script.owner.startswith("Triton")
            script.line_end = random.choice([b"\n", b"\r\n"])
            script.faults = [cut_at(boundary(random), random) for _ in range(random.choice([1, 2]))]
            script.requests.clear()
            fields = random.choice([{}, {"max_tokens": random.randrange(1, 14)}]) | random.choice(
                [{}, {"stop": [" END", "🙂\n"]}]
            )
            fields |= random.choice([{}, {}, {"stream_options": {}}])
            with own_registry(), contextlib.closing(http(target)) as client:
                try:
                    heard = Heard().read(client, path, **fields)
                except httpx.TransportError as error:
                    # Two attempts that both end before a token is all that any call is allowed.
                    assert [each.outcome.value for each in error.__cause__.attempts] == ["lost"] * 2, seed
                    assert "was cut after" not in str(error), seed
                    continue
            assert heard.summary == unbroken(script, path, **fields).summary, (seed, script)


@pytest.mark.parametrize("owner", ["llamacpp", "somebody else"])
def test_a_cut_at_each_byte(http, owner):
    script = Script(["é", " 🙂"], owner=owner)
    expected, random = unbroken(script), Random(0)
    with replicas(script, 2) as target:
        for at in range(1, len(expected.raw), 13):
            script.faults, script.requests = [cut_at(lambda data, at=at: at, random)], []
            with own_registry(), contextlib.closing(http(target)) as client:
                assert Heard().read(client).summary == expected.summary, at
