"""What a row is given: its size, and servers and client processes that end with it."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.support import servers
from tests.support.installing import install, program
from tests.support.triton import Triton

from .worker import ROOT, Worker

OUTPUT = ROOT / "build" / "benchmarks"


@dataclass(frozen=True)
class Model:
    """A copy of `timed_model.py`."""

    seconds: float = 0.0  # the mean for one execution, however many requests it batches
    seconds_per_byte: float = 0.0
    sigma: float = 0.0  # of the log-normal spread
    stall_share: float = 0.0  # of executions, which take 20 times as long
    long_every: int = 0  # one request in this many takes 100 times as long, wherever it runs
    slow_on: str = ""  # the replica that takes 10 times as long
    gate: str = ""  # the one execution that finds this file renames it to *.taken, and waits until that is removed
    returns: int | None = None  # how many elements it echoes
    datatype: str = "FP32"
    instances: int = 1
    batch: int = 0

    def write(self, folder):
        (folder / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("timed_model.py"), folder / "1" / "model.py")
        lines = [
            'backend: "python"',
            f"max_batch_size: {self.batch}",
            f'input {{ name: "DATA" data_type: TYPE_{self.datatype} dims: -1 }}',
            f'output {{ name: "OUT" data_type: TYPE_{self.datatype} dims: -1 }}',
            f"instance_group {{ count: {self.instances} kind: KIND_CPU }}",
            f'parameters {{ key: "settings" value {{ string_value: {json.dumps(json.dumps(asdict(self)))} }} }}',
            "dynamic_batching { max_queue_delay_microseconds: 20000 }" if self.batch > 1 else "",
        ]
        (folder / "config.pbtxt").write_text("\n".join(lines))


_HAPROXY = """
global
    maxconn 1000
defaults
    mode http
    timeout connect 1s
    timeout check 2s
    timeout client 5m
    timeout server 5m
    retries 3
    option redispatch 1
    retry-on all-retryable-errors
listen model
    bind fd@{listener} {wire}
    balance leastconn
    option httpchk GET {health}
    http-check send ver HTTP/1.1 hdr host model
    default-server inter 500ms fastinter 100ms fall 2 rise 1
"""
_GRPC_SERVER = "    server {0.name} {0.address} proto h2 check port {0.http_port} check-proto h1\n"
_HTTP_SERVER = "    server {0.name} {0.http_address} check\n"


@dataclass(frozen=True)
class Bench:
    stack: contextlib.ExitStack
    folder: Path
    smoke: bool

    def size(self, full, smoke):
        return smoke if self.smoke else full

    @contextlib.contextmanager
    def part(self):
        """For what should end before the row does."""
        with contextlib.ExitStack() as stack:
            yield Bench(stack, Path(tempfile.mkdtemp(dir=self.folder)), self.smoke)

    def worker(self, kind, *args, **options):
        return self._own(Worker(kind, *args, **options))

    def tritons(self, names, models):
        """Running replicas, each with all of these `Model`s, which are given by name."""
        repository, installation = self.folder / "models", install("triton")
        for name, model in models.items():
            model.write(repository / name)
        flags = [f"--model-repository={repository}"]
        replicas = [self._own(Triton(installation, self.folder, name, models, flags=flags)) for name in names]
        for replica in replicas:
            replica.start()
        return [replica.wait_ready() for replica in replicas]

    def servers(self, kind, names):
        """KServe, TorchServe or llama.cpp, not yet started."""
        return self.stack.enter_context(servers.launched(kind, self.folder, names))

    def haproxy(self, replicas, *, http=False, health="/v2/health/ready"):
        """The address of a new HAProxy, which balances calls by `leastconn`. They are gRPC, unless `http`."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            config = self.folder / f"haproxy-{port}.cfg"
            listed = "".join(map((_HTTP_SERVER if http else _GRPC_SERVER).format, replicas))
            wire = "" if http else "proto h2"
            config.write_text(_HAPROXY.format(listener=listener.fileno(), wire=wire, health=health) + listed)
            command = [program("haproxy"), "-q", "-db", "-f", config]
            process = subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True)
            self.stack.callback(process.wait)
            self.stack.callback(process.kill)
        return f"127.0.0.1:{port}"

    def _own(self, closable):
        self.stack.callback(closable.close)
        return closable


def executions(replicas):
    """How often the servers began each request, by its id."""
    assert all(replica.is_running() for replica in replicas), "a server died during the run"
    return Counter(request for replica in replicas for request in replica.seen("started"))


def interleaved(variants, rounds, measure):
    """The figures of each variant, by name. Every round measures them all, and begins with a different one."""
    names, figures = list(variants), {name: [] for name in variants}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            figures[name].append(measure(variants[name]))
    return figures
