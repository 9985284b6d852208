"""An online service under real gunicorn. Its settings come from the environment, as a platform team's would."""

import contextlib
import os
import socket
import subprocess
import sys
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from resilient_infer import Client, InferenceError

ARRAYS = {"DELAY_MS": np.float32([5]), "DATA": np.float32([1])}
WORKERS, THREADS = 2, 4


@cache
def client():
    return Client(os.environ["TRITON"])


def application(environ, start_response):
    """/predict gives the replica that answered, or the reason of the failure. Any other path only says "alive"."""
    status, body = "200 OK", "alive"
    if environ["PATH_INFO"] == "/predict":
        try:
            body = client().infer("sleepy", ARRAYS).replica
        except InferenceError as error:
            status, body = "503 Service Unavailable", error.reason.name
    start_response(status, [])
    return [body.encode()]


@contextlib.contextmanager
def service(replicas, folder, **settings):
    """Yields a function from a path to the body of its reply. The service's log is `folder / "service.log"`."""
    environment = {f"RESILIENT_INFER_{name.upper()}": str(value) for name, value in settings.items()}
    environment |= {"TRITON": ",".join(each.address for each in replicas), "PYTHONPATH": str(Path(__file__).parents[2])}
    environment |= dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(folder))  # for its control socket
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, (folder / "service.log").open("w") as log:

        def get(path):
            with contextlib.closing(HTTPConnection(*listener.getsockname(), timeout=120)) as connection:
                connection.request("GET", path)
                return connection.getresponse().read().decode()

        flags = [f"--bind=fd://{listener.fileno()}", f"--workers={WORKERS}", f"--threads={THREADS}"]
        command = [sys.executable, "-m", "gunicorn", *flags, __name__]
        options = {"env": os.environ | environment, "cwd": folder, "pass_fds": [listener.fileno()], "stderr": log}
        with subprocess.Popen(command, **options) as master:
            try:
                yield get
            finally:
                master.terminate()
