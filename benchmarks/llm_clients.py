"""Users of OpenAI's SDK, ours or the official one. These classes run in client processes."""

import asyncio
import importlib
import time
from concurrent.futures import ThreadPoolExecutor


class Reader:
    """`module` names where the class comes from."""

    def __init__(self, module, base_url, name="OpenAI"):
        self._llm = getattr(importlib.import_module(module), name)(base_url=base_url, api_key="none")
        self._threads = ThreadPoolExecutor(16)

    def turn(self, request):
        """The answer, the tokens of the prompt, and how many of those were cached."""
        reply = self._llm.chat.completions.create(**request)
        usage = reply.usage
        return reply.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    def read(self, requests):
        """Reads the streams at once. Returns the CPU seconds of all threads for each token."""

        def one(request):
            return _tokens(request, list(self._llm.chat.completions.create(**request)))

        before = time.process_time()
        tokens = sum(self._threads.map(one, requests))
        return (time.process_time() - before) / tokens


class AsyncReader(Reader):
    def __init__(self, module, base_url):
        super().__init__(module, base_url, "AsyncOpenAI")

    async def read(self, requests):
        async def one(request):
            return _tokens(request, [each async for each in await self._llm.chat.completions.create(**request)])

        before = time.process_time()
        tokens = sum(await asyncio.gather(*map(one, requests)))
        return (time.process_time() - before) / tokens


def _tokens(request, chunks):
    assert chunks[-1].usage.completion_tokens == request["max_tokens"], "wrong answer"
    return request["max_tokens"]
