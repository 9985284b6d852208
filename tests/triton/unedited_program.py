"""A program that knows only tritonclient, with an address where nothing listens and no timeout.

Each process that calls Triton writes files in the folder CALLERS: NAME.PID.REPLICA once that replica has answered,
and NAME.PID.done or NAME.PID.failed at its end. It calls until the file "stop" is there.
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput

URL = "localhost:1"


def call(client, number):
    inputs = [InferInput(name, [1], "FP32") for name in ("DELAY_MS", "DATA")]
    inputs[0].set_data_from_numpy(np.float32([50]))
    inputs[1].set_data_from_numpy(np.float32([number]))
    result = client.infer("sleepy", inputs)
    assert result.as_numpy("OUT").tolist() == [number]
    return result.as_numpy("REPLICA")[0].decode()


def keep_calling(name):
    folder, me = Path(os.environ["CALLERS"]), f"{name}.{os.getpid()}"
    try:
        for number in itertools.count():
            is_last = (folder / "stop").exists()
            with InferenceServerClient(URL) as client:
                (folder / f"{me}.{call(client, number)}").touch()
            if is_last:
                break
    except Exception:
        (folder / f"{me}.failed").touch()
        raise
    (folder / f"{me}.done").touch()


async def app(scope, receive, send):
    """For uvicorn. A thread calls, since a request cannot choose which worker it reaches."""
    await receive()
    threading.Thread(target=keep_calling, args=("uvicorn",)).start()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await send({"type": "lifespan.shutdown.complete"})


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        child = multiprocessing.get_context("spawn").Process(target=keep_calling, args=("spawned",))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    if sys.argv[1] == "subprocess":
        sys.exit(subprocess.call([sys.executable, __file__, "child"], cwd=os.sep))
    keep_calling(sys.argv[1])
