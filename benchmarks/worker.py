"""An object in a process of its own, so that no variant shares a GIL, an allocator or knowledge of a fleet.

It imports only the standard library, as it also runs in KServe's environment.
"""

import asyncio
import inspect
import os
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE = 180.0  # longer than any row's load


class Worker:
    """Makes `kind(*args)`. Methods may be coroutines; `ask` starts one, and `answer` waits for it."""

    def __init__(self, kind, *args, python=sys.executable, environment=None):
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with theirs:
            self._process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=inherited | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "ERROR"} | (environment or {}),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((kind, args))

    def ask(self, method, *args):
        self._pipe.send((method, args))

    def has_answered(self, within):
        return self._pipe.poll(within)

    def answer(self):
        if not self.has_answered(PATIENCE):
            raise TimeoutError(f"a client process gave no answer in {PATIENCE:.0f} s")
        value, failure = self._pipe.recv()
        if failure:
            raise RuntimeError(f"a client process failed: {failure.splitlines()[-1]}\n{failure}")
        return value

    def call(self, method, *args):
        self.ask(method, *args)
        return self.answer()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def call_all(workers, method, *args):
    for worker in workers:
        worker.ask(method, *args)
    return [worker.answer() for worker in workers]


async def _readable(pipe):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), ready.set)
    await ready.wait()
    loop.remove_reader(pipe.fileno())


def _serve(pipe):
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    kind, args = pipe.recv()
    subject = kind(*args)
    while True:
        loop.run_until_complete(_readable(pipe))  # attempts that outlive their call need the loop
        try:
            method, args = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            value = getattr(subject, method)(*args)
            pipe.send((loop.run_until_complete(value) if inspect.iscoroutine(value) else value, ""))
        except Exception:
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
