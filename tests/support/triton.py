"""Installs and runs real Triton servers on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import urllib.request
import uuid
from pathlib import Path

from .installing import SERVERS
from .waiting import wait_until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Triton:
    def __init__(self, installation, folder, name, models, beside=None, host="127.0.0.2", flags=(), repository=None):
        """`beside` is another server, whose ports this one takes on `host`."""
        self.name, self._host = name, host if beside else "127.0.0.1"
        self._installation, self._models, self._flags = installation, models, flags
        self._repository = repository or SERVERS / "triton_models"
        # Bound but not listening, so that nothing else takes these ports while the server is down.
        self._reserved = [socket.socket(), socket.socket()]
        ports = (beside.http_port, beside.grpc_port) if beside else (0, 0)
        for reserved, port in zip(self._reserved, ports, strict=True):
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((self._host, port))
        self.http_port, self.grpc_port = (reserved.getsockname()[1] for reserved in self._reserved)
        self.address, self.http_address = f"{self._host}:{self.grpc_port}", f"{self._host}:{self.http_port}"
        self._events, self._output = folder / f"{name}.events", folder / f"{name}.log"
        self._events.touch()
        self._forgotten = set()
        self._regions = f"resilient_infer_test_{uuid.uuid4().hex}"
        self.process = None
        self.damaged = False
        self.environment = {}  # for the next start

    def start(self):
        command = [
            *("bash", SERVERS / "triton.sh", "serve", self._installation, self._repository),
            *(self._host, str(self.http_port), str(self.grpc_port), "--model-control-mode=explicit"),
            *(f"--load-model={model}" for model in self._models),
            f"--backend-config=python,shm-region-prefix-name={self._regions}",
            *self._flags,
        ]
        environment = {**os.environ, "REPLICA_NAME": self.name, "SLEEPY_LOG": str(self._events), **self.environment}
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        self.damaged = False
        return self

    def wait_ready(self):
        def ready():
            assert self.is_running(), f"Triton exited:\n{self._output.read_text()[-2000:]}"
            with contextlib.suppress(OSError), _direct.open(f"http://{self.http_address}/v2/health/ready", timeout=5):
                return True

        wait_until(ready, f"{self.name} is ready", timeout=120)
        return self

    def output(self):
        return self._output.read_text()

    def owns(self, address):
        return address in (self.address, self.http_address)

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, how=signal.SIGKILL):
        """Returns the exit status."""
        if self.process is None:
            return None
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its stubs
            self.process.wait()
            self.process = None
            for region in Path("/dev/shm").glob(f"{self._regions}*"):
                region.unlink(missing_ok=True)

    def terminate(self):
        """Sends SIGTERM, and does not wait."""
        self.damaged = True
        self.process.send_signal(signal.SIGTERM)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill_stubs(self, model=""):
        """Those of every model, unless one is named."""
        self.damaged = True
        stubs, wanted = [], f"/{model}/" if model else ""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parent = int(stat.read_text().rpartition(")")[2].split()[1])
                if parent == self.process.pid and wanted in (stat.parent / "cmdline").read_text():
                    stubs.append(int(stat.parent.name))
        assert stubs
        for stub in stubs:
            os.kill(stub, signal.SIGKILL)

    def seen(self, event):
        """The ids of the requests that the sleepy model has "started", "finished" or seen "cancelled"."""
        return [request for what, request in self._lines() if what == event and request not in self._forgotten]

    def count(self, event):
        """Unlike `seen`, this counts requests whose id an earlier test has used."""
        return sum(what == event for what, _ in self._lines())

    def forget(self):
        """Also what is yet to happen to the requests so far, such as a loser of an earlier test being cancelled."""
        self._forgotten |= {request for _, request in self._lines()}
        self._events.write_text("")

    def _lines(self):
        return [line.partition(" ")[::2] for line in self._events.read_text().split("\n")[:-1]]

    def close(self):
        self.stop()
        for reserved in self._reserved:
            reserved.close()


def restore(replicas):
    """Bring servers that an earlier test harmed back to health."""
    harmed = [replica for replica in replicas if replica.damaged or not replica.is_running()]
    for replica in harmed:
        replica.stop()
        replica.start()
    for replica in replicas:
        replica.thaw()
    for replica in replicas:
        replica.wait_ready().forget()
    return replicas
