"""What every result of the native client tells besides the model's output: who gave it, and after which attempts."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from .._core.terms import Ending
from .._records import Attempt
from .._transport.base import Headers, Reply

Details = tuple[str, str, Mapping[str, Any] | None]  # the id, model version and parameters of a V2 response


class _AnyCase(dict[str, Any]):
    """Its names are in lower case, and are found in any."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class Result:
    """Most callers want only the output, so the rest is kept as it came, and put in shape when it is asked for."""

    _ending: Ending | None = None
    _metadata: tuple[Headers, ...] = ()
    _details: Details = ("", "", None)

    @property
    def replica(self) -> str:
        """The address of the replica that answered."""
        return "" if self._ending is None else self._ending.address

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Every attempt of the call. The one that answered is last."""
        return () if self._ending is None else self._ending.all_attempts()

    @property
    def headers(self) -> Mapping[str, str | bytes]:
        """The reply's headers, by their names in any case. Over gRPC, its initial and trailing metadata."""
        found = _AnyCase()
        for name, value in (pair for each in self._metadata for pair in each):
            is_repeated = (name := name.lower()) in found and isinstance(value, str)
            found[name] = f"{found[name]}, {value}" if is_repeated else value
        return found

    @property
    def id(self) -> str:
        """The request's id as the server gave it back, or empty."""
        return self._read_details()[0]

    @property
    def model_version(self) -> str:
        """The version that answered, or empty if the server does not say."""
        return self._read_details()[1]

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The parameters of a V2 response."""
        return copy.deepcopy(self._read_details()[2] or {})  # responses that are alike share one parse

    def _read_details(self) -> Details:
        return self._details

    def _came_by(self, ending: Ending) -> None:
        """Keeps no hold on the reply's body, which may be large."""
        fields = self.__dict__  # since a `Prediction` is frozen
        fields["_ending"] = Ending(None, None, (), ending.address, ending.duration, False, ending.kind, ending.others)
        if isinstance(reply := ending.reply, Reply):
            fields["_metadata"] = reply.headers or (), reply.trailers or ()


def details_in(document: Mapping[str, Any]) -> Details:
    """Of a response in JSON, where servers write null for what they lack."""
    parameters = document.get("parameters")
    request_id, version = str(document.get("id") or ""), str(document.get("model_version") or "")
    return request_id, version, parameters if isinstance(parameters, dict) else None
