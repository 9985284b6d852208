"""Servers of the V2 protocol differ in what they accept. Each replica is asked what it is before that matters.

Trying one encoding and falling back would not do: TorchServe runs the model on a body that it cannot decode.
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from .._codec.errors import Malformed
from .._codec.tensors import Tensor
from .._protocols.base import is_at_least
from .._protocols.v2 import name_and_version
from .._transport.base import Headers, Reply

# Another kind of server may come to stand behind an address without a connection failing.
ANSWER_HOLDS = 60.0
REFUSAL_HOLDS = 1.0  # a server that is starting, or a token that is stale, soon gives a better answer
FIRST_KSERVE_WITH_BINARY = (0, 14)

# An address and the Host header, if the caller gives one. Behind an ingress, each Host may be another kind of server.
ServerKey = tuple[str, str | None]

_UNROUTED = ("404", "UNIMPLEMENTED")


@dataclass(frozen=True, slots=True)
class Dialect:
    takes_binary: bool | None = None  # None if it has not said
    reads_null_as_nan: bool = False
    drops_float_parameters: bool = False
    lacks_bfloat16: bool = False
    # KServe fills the `data` of an input from a binary tensor, decoding its strings, but never from raw contents.
    reads_inputs_as_lists: bool = False
    has_own_repository: bool = False  # KServe's messages for listing and loading models are not Triton's
    has_content_types: bool = False  # for single inputs, and in a model's settings

    def check_datatypes(self, inputs: Iterable[Tensor]) -> None:
        if self.lacks_bfloat16 and (name := next((each.name for each in inputs if each.datatype == "BF16"), None)):
            raise ValueError(f"input {name!r} is BF16, which this server does not have; send float32")


UNKNOWN = Dialect()


@dataclass(slots=True)
class Step:
    """What to send next. If it is a question, `then` takes the answer, and gives the next step or the attempt's end."""

    message: Any
    headers: Headers = ()
    then: Callable[[Reply], Step | Reply] | None = None


class Choice:
    """A request that depends on the server. It is no `ABC`, for which `isinstance` is several times slower."""

    question: Any  # the message that asks for the server's metadata

    @abstractmethod
    def describe_server(self, reply: Reply) -> dict[str, Any]:
        """The metadata in the reply to `question`. Raises `Malformed`."""

    @abstractmethod
    def encoded_for(self, dialect: Dialect) -> Step:
        """Raises `ValueError` if the request would not arrive as it is."""


def dialect_of(metadata: dict[str, Any]) -> Dialect:
    name, version = name_and_version(metadata)
    name, extensions = name.lower(), metadata.get("extensions")
    is_listed = isinstance(extensions, list) and "binary_tensor_data" in extensions
    in_python = Dialect(is_listed, drops_float_parameters=True, lacks_bfloat16=True)
    if name == "kserve":  # it has the extension, and does not list it
        is_recent = is_at_least(version, FIRST_KSERVE_WITH_BINARY)
        return replace(
            in_python, takes_binary=is_listed or is_recent, reads_inputs_as_lists=True, has_own_repository=True
        )
    if name == "mlserver":
        return replace(in_python, reads_null_as_nan=True, has_content_types=True)
    if name == "torchserve":
        return Dialect(takes_binary=False)
    return Dialect(takes_binary=True if is_listed or name == "triton" else None)


class Dialects:
    """Of the replicas of one target. Threads may race, at the cost of a repeated question."""

    def __init__(self) -> None:
        self._known: dict[ServerKey, tuple[Dialect, float]] = {}

    def get(self, server: ServerKey) -> Dialect | None:
        dialect, until = self._known.get(server, (None, 0.0))
        if dialect is None or (now := monotonic()) < until:
            return dialect
        if now < until + ANSWER_HOLDS:  # one call asks again, and the others do not wait for that
            self._known[server] = dialect, now + REFUSAL_HOLDS
        return None

    def learn(self, server: ServerKey, choice: Choice, reply: Reply) -> Dialect:
        dialect, now = UNKNOWN, monotonic()
        with contextlib.suppress(Malformed):
            dialect = dialect_of(choice.describe_server(reply))
        holds = ANSWER_HOLDS
        if reply.status not in ("OK", *_UNROUTED):  # a refusal is no sign that the server has changed
            holds, dialect = REFUSAL_HOLDS, self._known.get(server, (dialect,))[0]
        fresh = {other: entry for other, entry in self._known.copy().items() if now < entry[1] + ANSWER_HOLDS}
        self._known = fresh | {server: (dialect, now + holds)}
        return dialect

    def forget(self, address: str) -> None:
        self._known = {server: entry for server, entry in self._known.copy().items() if server[0] != address}
