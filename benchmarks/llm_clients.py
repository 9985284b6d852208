"""Users of OpenAI's SDK, ours or the official one. These classes run in client processes."""

import asyncio
import importlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor


class Reader:
    """`module` names where the class comes from. With several URLs, it has a client for each and they take turns."""

    name = "OpenAI"

    def __init__(self, module, *base_urls):
        kind = getattr(importlib.import_module(module), self.name)
        self._llms = itertools.cycle([kind(base_url=each, api_key="none") for each in base_urls])
        self._threads = ThreadPoolExecutor(16)

    def turn(self, request):
        """The answer, the tokens of the prompt, and how many of those were cached."""
        reply = next(self._llms).chat.completions.create(**request)
        usage = reply.usage
        return reply.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    def read(self, requests):
        """Reads the streams at once. Returns the CPU time of all threads for each token, in µs."""

        def one(request):
            return _tokens(request, list(next(self._llms).chat.completions.create(**request)))

        before = time.process_time()
        tokens = sum(self._threads.map(one, requests))
        return 1e6 * (time.process_time() - before) / tokens


class AsyncReader(Reader):
    name = "AsyncOpenAI"

    async def read(self, requests):
        async def one(request):
            return _tokens(request, [each async for each in await next(self._llms).chat.completions.create(**request)])

        before = time.process_time()
        tokens = sum(await asyncio.gather(*map(one, requests)))
        return 1e6 * (time.process_time() - before) / tokens


def _tokens(request, chunks):
    assert chunks[-1].usage.completion_tokens == request["max_tokens"], "wrong answer"
    return request["max_tokens"]
