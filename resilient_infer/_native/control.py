"""From the arguments of the methods that manage models to requests. They reach a fleet as the drop-ins' do."""

from __future__ import annotations

from typing import Any, TypeVar

from .._core.terms import Ending, Kind
from .._protocols.base import replies_in
from .._records import Attempt, Outcome, Reason
from .._transport.base import Reply
from .._triton.core.terms import Operation, TritonSpec
from .calls import Calls, Options, Prepared, checked_count, checked_parameters
from .codec import Encoded

T = TypeVar("T")


class _Change(Prepared[None]):
    def conclude(self, ending: Ending) -> None:
        """A replica that had no need of the change has passed, but if none had, the caller has made a mistake."""
        if ending.reason is None and isinstance(ending.reply, Reply):
            replies = replies_in(ending.reply)
            if not any(each.status == "OK" for each in replies):
                refused = Attempt(ending.address, ending.kind, ending.duration, Outcome.CALLER_ERROR)
                ending = Ending(Reason.CALLER_ERROR, replies[0], (refused,))
        super().conclude(ending)


class Control:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._codec = calls, calls.codec

    def list_models(self, options: Options) -> Prepared[list[str]]:
        spec = TritonSpec(Kind.QUERY, operation=Operation.MERGE, subject="index")
        return self._calls.prepare(spec, self._codec.list_models(), options)

    def model_config(self, model: str, options: Options) -> Prepared[dict[str, Any]]:
        spec = self._calls.spec(Kind.QUERY, _named(model), options)
        return self._calls.prepare(spec, self._codec.model_config(spec.model, spec.version), options)

    def load_model(self, model: str, parameters: object, options: Options) -> Prepared[None]:
        spec = self._calls.spec(Kind.CONTROL, _named(model), options)
        encoded = self._codec.load_model(spec.model, checked_parameters(parameters, ours=()))
        return self._change(Operation.LOAD, model, encoded, options)

    def unload_model(self, model: str, options: Options) -> Prepared[None]:
        spec = self._calls.spec(Kind.CONTROL, _named(model), options)
        encoded = self._codec.unload_model(spec.model, spec.version)
        return self._change(Operation.UNLOAD, model, encoded, options, spec.version)

    def scale_workers(self, model: str, least: int, most: int | None, options: Options) -> Prepared[None]:
        spec = self._calls.spec(Kind.CONTROL, _named(model), options)
        least = checked_count("min_workers", least, least=0)
        most = least if most is None else checked_count("max_workers", most, least=least)
        encoded = self._codec.scale_workers(spec.model, spec.version, least, most)
        return self._change(Operation.SETTINGS, f"workers/{spec.model}/{spec.version}", encoded, options)

    def _change(
        self, operation: Operation, subject: str, encoded: Encoded[None], options: Options, version: str = ""
    ) -> _Change:
        spec = TritonSpec(Kind.CONTROL, version=version, operation=operation, subject=subject, may_lack_index=True)
        prepared = self._calls.prepare(spec, encoded, options)
        return _Change(prepared.request, encoded, prepared.calls)


def _named(model: str | None) -> str:
    return "" if model is None else model  # which is then refused as a name
