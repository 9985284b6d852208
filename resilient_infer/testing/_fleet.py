"""The fleet and its replicas, as a test controls them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from . import _grpc, _http
from ._language import LanguageModel, LanguageModels
from ._port import HOST, Network, Port, relay_to
from ._server import FAILURES, Counts, Failure, Model, Process

EXIT_TIMEOUT = 30.0  # Triton's own


def _echo(inputs: Any) -> Any:
    return inputs


class FakeReplica:
    """One fake Triton. It keeps its address through every fault. `Fleet` makes these."""

    def __init__(
        self,
        network: Network,
        models: Mapping[str, Model],
        latency: float,
        version: str,
        language_models: LanguageModels | None = None,
    ) -> None:
        self._network = network
        self._settings = (models, latency, version, language_models or LanguageModels({}))
        self._counts = Counts()
        self._ports = (Port(), Port())  # gRPC, HTTP
        self._server: Any = None
        self._process = Process(*self._settings, self._counts)
        self.start()

    @property
    def address(self) -> str:
        """The address of the gRPC port."""
        return f"{HOST}:{self._ports[0].number}"

    @property
    def http_address(self) -> str:
        """The address of the HTTP port."""
        return f"{HOST}:{self._ports[1].number}"

    @property
    def executions(self) -> int:
        """How many requests have reached a model here."""
        return self._counts.executions

    @property
    def cancellations(self) -> int:
        """How many of those the client gave up while they ran."""
        return self._counts.cancellations

    def start(self) -> None:
        """Start afresh after `stop` or `crash`."""
        if self._server is not None:
            raise RuntimeError(f"{self.address} is running already; call stop() or crash() first")
        self._process = Process(*self._settings, self._counts)
        self._server, upstream = _grpc.serve(self._process)
        self._network.run(self._ports[0].open(relay_to(upstream)))
        self._network.run(self._ports[1].open(_http.serve(self._process)))

    def drain(self) -> None:
        """As after SIGTERM: gRPC inference gets NOT_FOUND. HTTP resets new connections and serves old ones."""
        self._running().draining = True

    def stop(self) -> None:
        """Drain, let running requests finish, and exit. Does nothing if it is down already."""
        if self._server is None:
            return
        self._set_frozen(False)
        self.drain()
        self._process.exiting = True
        with self._process.changed:
            self._process.changed.wait_for(lambda: not self._process.running, EXIT_TIMEOUT)
        for port in self._ports:
            self._network.run(port.refuse())
        self._exit(grace=1.0)
        for port in self._ports:
            # The grace period lets the last replies leave.
            self._network.run(port.cut(grace=0.2))

    def crash(self) -> None:
        """As after SIGKILL: connections are cut and running requests are lost."""
        if self._server is not None:
            for port in self._ports:
                self._network.run(port.cut())
            self._exit(grace=None)

    def freeze(self) -> None:
        """As after SIGSTOP: connections are accepted, and nothing is answered until `recover`."""
        self._running()
        self._set_frozen(True)

    def slow(self, seconds: float) -> None:
        """Make each inference, or each token, take this long, until `recover`."""
        self._running().latency = _seconds("seconds", seconds)

    def fail(self, failure: Failure = "model error", *, times: int | None = None) -> None:
        """Fail inferences, the next `times` or all until `recover`, while health methods still say ready.

        An answer that is being generated fails at its next token, except by "queue full".
        """
        if failure not in FAILURES:
            raise ValueError(f"failure must be one of {', '.join(map(repr, FAILURES))}, not {failure!r}")
        if times is not None and (not isinstance(times, int) or times < 0):
            raise ValueError(f"times must be a whole number or None, not {times!r}")
        self._running().fail(failure, times)

    def recover(self) -> None:
        """Undo `drain`, `freeze`, `slow` and `fail`."""
        process = self._running()
        process.draining, process.latency = False, self._settings[1]
        process.fail(None, None)
        self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> None:
        for port in self._ports:
            self._network.run(port.set_frozen(frozen))

    def _running(self) -> Process:
        if self._server is None:
            raise RuntimeError(f"{self.address} is down; call start() first")
        return self._process

    def _exit(self, grace: float | None) -> None:
        server, self._server = self._server, None
        self._process.killed.set()
        server.stop(grace).wait()


class Fleet:
    """Fake Triton replicas in this process. Index it or iterate over it to reach them.

    `models` maps names to functions from a dict of arrays to a dict of arrays. By default there is
    one, "echo", which returns its inputs. Each inference takes `latency` seconds, and they do not queue.
    `version` is the Triton release that the replicas claim to be.

    `language_models` are served over OpenAI's protocol, at `http_url + "/v1"`. Each is a function from the prompt,
    which in a chat is the user's last message, to the answer's text, or a generator of that text in pieces.
    A token is a word, and takes `latency` seconds.
    """

    def __init__(
        self,
        replicas: int = 3,
        *,
        models: Mapping[str, Model] | None = None,
        language_models: Mapping[str, LanguageModel] | None = None,
        latency: float = 0.0,
        version: str = "2.51.0",
    ) -> None:
        if not isinstance(replicas, int) or replicas < 1:
            raise ValueError(f"replicas must be a whole number of at least 1, not {replicas!r}")
        models = {"echo": _echo} if models is None else dict(models)
        language_models = dict(language_models or {})
        for name, model in (*models.items(), *language_models.items()):
            if not callable(model):
                raise TypeError(f"the model {name!r} must be a function, not {model!r}")
        latency = _seconds("latency", latency)
        self._network: Network | None = Network()
        shared = LanguageModels(language_models)
        self._replicas = [FakeReplica(self._network, models, latency, version, shared) for _ in range(replicas)]

    @property
    def url(self) -> str:
        """The target for a gRPC client, ours or stock."""
        return "ipv4:" + ",".join(replica.address for replica in self)

    @property
    def http_url(self) -> str:
        """The target for one of our HTTP clients. Stock's take one replica's `http_address`."""
        return ",".join(replica.http_address for replica in self)

    def __getitem__(self, index: int) -> FakeReplica:
        return self._replicas[index]

    def __iter__(self) -> Iterator[FakeReplica]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    def close(self) -> None:
        if self._network is None:
            return
        for replica in self:
            replica.crash()
            for port in replica._ports:
                port.release()
        self._network.close()
        self._network = None

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1e6:
        raise ValueError(f"{name} must be a number of seconds, not {value!r}")
    return value
