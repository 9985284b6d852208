"""Streams of tokens from three llama.cpp servers, beside OpenAI's official SDK behind HAProxy."""

import itertools
import json
import signal
import time
from collections import Counter
from operator import methodcaller
from random import Random

import openai

from resilient_infer import openai as our_openai
from tests.support import servers
from tests.support.chats import ENDLESS, GREEDY, STREAM, TRIP, calling, interrupted, is_trip, summary

from .bench import interleaved
from .llm_clients import AsyncReader, Reader
from .results import Result, middle, ratios

OURS, PEER = "ours", "the SDK behind HAProxy"
KINDS = ("sync", "asyncio")
TIMEOUT = 10.0  # the SDK's own ten minutes would make a freeze take that long
TEXT = "One more line. " * 25 + "Now tell a story."  # a prefill of about a second
UNCACHED = {"extra_body": {"cache_prompt": False, "ignore_eos": True}}
PROMPTS = {"chat": {"messages": [{"role": "user", "content": TEXT}]}, "completions": {"prompt": TEXT}}


def _fleet(bench):
    """The replicas, and the module and `base_url` of each variant."""
    replicas = servers.restore(bench.servers(servers.Llama, "abc"))
    proxy = bench.haproxy(replicas, http=True, health="/health")
    return replicas, {OURS: (our_openai, f"{servers.url(replicas, 'http')}/v1"), PEER: (openai, f"http://{proxy}/v1")}


def _interrupt(variant, kind, replicas, how, route="chat", **options):
    """The stream's summary, or None if it raised, and its longest pause or else the time until then."""
    module, base_url = variant
    servers.restore(replicas)
    with calling(module, kind, base_url, timeout=TIMEOUT) as caller:
        chunks = caller.stream(route, **options)
        began = time.monotonic()
        try:
            return interrupted(chunks, replicas, how)
        except openai.APIConnectionError:
            return None, time.monotonic() - began


def _first_token(variant, route):
    """The unbroken stream, and the seconds until its first token."""
    with calling(variant[0], "sync", variant[1]) as caller:
        began = time.monotonic()
        chunks = caller.stream(route, **PROMPTS[route], **UNCACHED)
        first = next(chunks)  # llama.cpp sends nothing before it has a token
        took = time.monotonic() - began
        return summary([first, *chunks]), took


def faults(bench):
    replicas, variants = _fleet(bench)
    cases = bench.size(list(itertools.product(KINDS, PROMPTS)), [("sync", "chat")])
    for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
        broken, pauses, prefills = Counter(), {name: [] for name in variants}, []
        for kind, route in cases:
            servers.restore(replicas)
            unbroken, prefill = _first_token(variants[PEER], route)
            prefills.append(prefill)
            for name, variant in variants.items():
                got, pause = _interrupt(variant, kind, replicas, how, route, **PROMPTS[route], **UNCACHED)
                broken[name] += got != unbroken
                pauses[name].append(pause)
        beside = "; ".join(f"{name} {broken[name]} of {len(cases)}" for name in variants)
        yield Result(f"{how.name} mid-stream: streams unlike the unbroken one", [broken[OURS]], "", beside, at_most=0)
        beside = f"a pause of {middle(pauses[OURS], ' s')}; a prefill takes {middle(prefills, ' s')}"
        if how == signal.SIGSTOP:
            extra = [pause - prefill for pause, prefill in zip(pauses[OURS], prefills, strict=True)]
            beside += f"; {PEER} ends after {middle(pauses[PEER], ' s')}, with a timeout of {TIMEOUT:g} s"
            yield Result("SIGSTOP mid-stream: the pause, less one prefill", extra, " s", beside, at_most=5)
        else:
            times = ratios(pauses[OURS], prefills)
            yield Result(f"{how.name} mid-stream: the pause against one prefill", times, " times", beside, at_most=1.5)
    yield _schemas(bench, replicas, variants)


def _schemas(bench, replicas, variants):
    endings = {name: Counter() for name in variants}
    for temperature, (name, variant) in itertools.product(bench.size((0, 0, 0, 1, 1, 1), (0,)), variants.items()):
        got, _ = _interrupt(variant, "sync", replicas, signal.SIGKILL, temperature=temperature, **TRIP)
        endings[name]["raised" if got is None else "valid" if _is_valid(got.text) else "invalid"] += 1
    beside = "; ".join(f"{name} {each['valid']} valid and {each['raised']} raised" for name, each in endings.items())
    case = "SIGKILL within a JSON schema, half of them sampled: invalid answers"
    return Result(case, [endings[OURS]["invalid"]], "", beside, at_most=0)


def _is_valid(text):
    try:
        return is_trip(json.loads(text))
    except ValueError:
        return False


def healthy(bench):
    _, variants = _fleet(bench)
    lines, rest = bench.size((350, 10.0), (20, 0.5))
    long = {"prompt": "One more line. " * lines, "max_tokens": 32, **UNCACHED}
    got, beside = {}, []
    for name, (module, base_url) in variants.items():
        with calling(module, "sync", base_url) as caller:
            for _ in range(bench.size(10, 1)):  # so that ours takes first tokens to be quick
                list(caller.stream("completions", max_tokens=2))
            began = time.monotonic()
            chunks = caller.stream("completions", **long)
            first = next(chunks)
            beside.append(f"{name} had its first token after {time.monotonic() - began:.1f} s")
            time.sleep(rest)
            got[name] = summary([first, *chunks])
    case = f"A long prefill, then a reader that rests for {rest:g} s: broken streams"
    yield Result(case, [int(got[OURS] != got[PEER])], "", "; ".join(beside), at_most=0)


def affinity(bench):
    replicas, variants = _fleet(bench)
    numbers = itertools.count(100)

    def conversation():
        question = f"{next(numbers)} is my number. What can you tell me about it?"
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]

    def request(messages):
        return GREEDY | {"messages": messages, "max_tokens": 4}

    hits = {name: [] for name in variants}
    for name, (module, base_url) in variants.items():
        conversations, earlier = [conversation() for _ in range(bench.size(7, 1))], {}
        turns = [*enumerate(conversations)] * 4
        Random(0).shuffle(turns)  # in a fixed order, a balancer that takes turns would always hit or always miss
        for number, messages in turns:
            with bench.part() as part:
                answer, tokens, cached = part.worker(Reader, module.__name__, base_url).call("turn", request(messages))
            hits[name] += [cached >= earlier[number]] if number in earlier else []
            earlier[number] = tokens
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on"}]
    beside = "; ".join(f"{name} {sum(each)} of {len(each)}" for name, each in hits.items())
    share = 100 * sum(hits[OURS]) / len(hits[OURS])
    yield Result("Later turns, each from a new process, that find their prefix", [share], "%", beside, at_least=90)

    shares, count = {}, bench.size(60, 3)
    for name, (module, base_url) in variants.items():
        worker, served = bench.worker(Reader, module.__name__, base_url), Counter()
        for _ in range(count):
            before = {each: each.metric("n_decode_total") for each in replicas}
            worker.call("turn", request(conversation()))
            served.update(each for each in replicas if each.metric("n_decode_total") > before[each])
        shares[name] = [served[each] for each in replicas]
    beside = "; ".join(f"{name} {', '.join(map(str, each))}" for name, each in shares.items())
    case = f"{count} conversations with one system prompt: the busiest replica's share"
    yield Result(case, [100 * max(shares[OURS]) / count], "%", beside, at_most=50)


def cpu(bench):
    """A process that HAProxy wakes uses far less CPU than one that the server wakes, so like is set beside like."""
    replicas, fleet = _fleet(bench)
    variants = {
        OURS: (our_openai.__name__, fleet[OURS][1]),
        "the SDK": (openai.__name__, *(f"http://{each.http_address}/v1" for each in replicas)),
        "ours behind HAProxy": (our_openai.__name__, fleet[PEER][1]),
        PEER: (openai.__name__, fleet[PEER][1]),
    }
    tokens, rounds = bench.size((96, 3), (4, 1))
    fields = GREEDY | STREAM | ENDLESS | {"max_tokens": tokens}
    for (kind, reader), streams in itertools.product(zip(KINDS, (Reader, AsyncReader), strict=True), (1, 6)):
        requests = [fields | {"messages": [{"role": "user", "content": f"Tell story {n}"}]} for n in range(streams)]
        with bench.part() as part:
            workers = {name: part.worker(reader, *each) for name, each in variants.items()}
            for worker, _ in itertools.product(workers.values(), range(bench.size(9, 1))):
                worker.call("read", [requests[0] | {"max_tokens": 2}])  # after these, ours is ready to hedge
            measured = interleaved(workers, rounds, methodcaller("call", "read", requests))
        case = f"CPU per token, {kind}, {streams} stream{'s' * (streams > 1)}"
        for subject, peer, where in ((OURS, "the SDK", ""), ("ours behind HAProxy", PEER, ", both behind HAProxy")):
            beside = "; ".join(f"{name} {middle(measured[name], ' µs')}" for name in (subject, peer))
            yield Result(case + where, ratios(measured[subject], measured[peer]), " times", beside, at_most=1.15)
