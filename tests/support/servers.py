"""Runs real KServe, MLServer, TorchServe and llama.cpp on loopback. Their models are described in `servers/models`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
from unittest import mock

import httpx

from .installing import SERVERS, install
from .waiting import wait_until

# Without bytecode, every start would compile the server anew.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
_direct = httpx.Client(trust_env=False, timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


class ModelServer:
    """One replica, which keeps its ports through restarts. `address` is for gRPC."""

    script = ""
    port_count = 2

    def __init__(self, installation, folder, name, flags=(), environment=None):
        self.name, self.folder = name, folder / name
        self._installation, self._flags, self._environment = installation, flags, environment or {}
        # Bound but not listening, so that nothing else takes these ports while the server is down.
        self._reserved = [socket.socket() for _ in range(self.port_count)]
        for reserved in self._reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
        self._ports = [reserved.getsockname()[1] for reserved in self._reserved]
        self.http_address, self.address = (f"127.0.0.1:{port}" for port in (self._ports * 2)[:2])
        self.folder.mkdir()
        self._events, self._output, self._gate = (self.folder / each for each in ("events", "output", "gate"))
        self._events.touch()
        self._forgotten = 0
        self.process = None
        self.damaged = False  # set it to have the next test get a new process

    def address_for(self, protocol):
        return self.address if protocol.endswith("grpc") else self.http_address

    def owns(self, address):
        return address in (self.address, self.http_address)

    def start(self, *, held=False):
        """If `held`, its models go on loading until `release`."""
        assert not self.is_running()
        (self.hold if held else self.release)()
        command = ["bash", SERVERS / f"{self.script}.sh", "serve", self._installation, *map(str, self._ports)]
        own = {"REPLICA": self.name, "EXEC_LOG": str(self._events), "LOAD_GATE": str(self._gate)}
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [*command, *self._flags],
                env=inherited | own | self._environment,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.damaged = False
        return self

    def hold(self):
        self._gate.touch()

    def release(self):
        self._gate.unlink(missing_ok=True)

    def wait_listening(self):
        return self._wait(self._is_listening, "listens")

    def wait_ready(self):
        return self._wait(lambda: self._is_listening() and self._is_ready(), "is ready")

    def _wait(self, condition, what):
        def met():
            assert self.is_running(), f"{self.script} exited:\n{self._output.read_text()[-2000:]}"
            with contextlib.suppress(OSError, httpx.TransportError):
                if condition():
                    return True
            time.sleep(0.05)  # asking any more often would slow the start
            return False

        wait_until(met, f"{self.script} {self.name} {what}", timeout=120)
        return self

    def _is_listening(self):
        for port in self._ports[:2]:
            socket.create_connection(("127.0.0.1", port)).close()
        return True

    def _is_ready(self):
        paths = (f"v2/models/{model}/ready" for model in ("async", "blocking"))
        return all(_direct.get(f"http://{self.http_address}/{path}").is_success for path in paths)

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        if self.process is None:
            return None
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its workers
            self.process.wait()
            self.process = None

    def kill(self):
        return self.stop(signal.SIGKILL)

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        return self.start().wait_ready()

    def seen(self, event):
        """The tags of the requests that a model has "started" or "finished", or ended with an exception so named."""
        return [tag for what, _, tag in self._lines()[self._forgotten :] if what == event]

    def forget(self):
        self._forgotten = len(self._lines())

    def _lines(self):
        return [line.split(" ", 2) for line in self._events.read_text().split("\n")[:-1]]

    def close(self):
        self.kill()
        for reserved in self._reserved:
            reserved.close()


class KServe(ModelServer):
    script = "kserve"


class MLServer(ModelServer):
    script = "mlserver"

    def kill_worker(self):
        """With WORKERS. It is the one that ran the last request."""
        worker = int(self._lines()[-1][1])
        assert worker != self.process.pid
        os.kill(worker, signal.SIGKILL)


class TorchServe(ModelServer):
    """`seen("loaded")` has an entry for each worker that has started."""

    script = "torchserve"
    port_count = 5

    def address_for(self, protocol):
        is_management = protocol == "torchserve-management"
        return f"127.0.0.1:{self._ports[2]}" if is_management else super().address_for(protocol)

    def key(self, kind="inference"):
        """With TOKEN_AUTH. Each start makes new ones."""
        return json.loads((self.folder / "key_file.json").read_text())[kind]["key"]

    def scale(self, workers):
        """Returns once it has that many."""
        query = {"min_worker": workers, "max_worker": workers, "synchronous": "true"}
        self._manage("PUT", query).raise_for_status()

    def queued(self):
        return self._manage("GET").json()[0]["jobQueueStatus"]["pendingRequests"]

    def kill_worker(self):
        """TorchServe starts another, after a pause that grows with each death that comes before any answer."""
        os.kill(wait_until(self._worker, f"{self.name} has a worker"), signal.SIGKILL)

    def _worker(self):
        reply = self._manage("GET")
        workers = reply.json()[0]["workers"] if reply.is_success else []
        return next((each["pid"] for each in workers if each["status"] == "READY" and _is_alive(each["pid"])), None)

    def _is_ready(self):
        return self._worker() is not None

    def _manage(self, method, query=None):
        headers = {"Authorization": f"Bearer {self.key('management')}"} if "TOKEN_AUTH" in self._environment else {}
        return _direct.request(method, f"http://127.0.0.1:{self._ports[2]}/models/echo", params=query, headers=headers)


class Llama(ModelServer):
    """llama.cpp with a small model named "chat". It has one port, whose address is `http_address`."""

    script = "llama"
    port_count = 1

    def _is_ready(self):
        return _direct.get(f"http://{self.http_address}/health").is_success

    def metric(self, name):
        """Such as "requests_processing" or "prompt_tokens_total"."""
        lines = _direct.get(f"http://{self.http_address}/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"llamacpp:{name} "))

    @contextlib.contextmanager
    def signalled(self, how):
        """Afterwards it has thawed, or else gone."""
        self.process.send_signal(how)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT) if how == signal.SIGSTOP else self.kill()


def _is_alive(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


@contextlib.contextmanager
def launched(kind, folder, names, flags=(), environment=None):
    """One replica of that class for each name, not yet started."""
    # The scripts look for uv, which is among the test requirements, and twenty times as fast as pip.
    with mock.patch.dict(os.environ, PATH=os.environ["PATH"] + os.pathsep + sysconfig.get_path("scripts")):
        installation = install(kind.script)
    with contextlib.ExitStack() as stack:
        made = [kind(installation, folder, name, flags, environment) for name in names]
        for replica in made:
            stack.callback(replica.close)
        yield made


def restore(replicas):
    """Starts servers, and brings those that an earlier test harmed back to health."""
    for replica in replicas:
        replica.release()
        if replica.damaged or not replica.is_running():
            replica.kill()
            replica.start()
    for replica in replicas:
        replica.wait_ready().forget()
    return replicas


def url(replicas, protocol):
    return ",".join(replica.address_for(protocol) for replica in replicas)
