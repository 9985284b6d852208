"""From a method's arguments to a request, and from the end of its call to a result. Shared by sync and asyncio."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np

from .._cancel import CancelToken
from .._codec.errors import Malformed
from .._conditions import Condition
from .._core.affinity import Affinity, key_for
from .._core.terms import CallSpec, Ending, Kind, Question
from .._failures import native_decoding_error, native_error
from .._protocols.http_status import error_text
from .._protocols.paths import is_segment
from .._records import Reason
from .._runtime.body import Body
from .._runtime.request import Request, checked_timeout
from .._runtime.session import Session
from .._transport.base import Headers, Reply, host_in, peek
from .._triton.core.terms import SequenceStep, TritonSpec
from . import advice, headers
from .codec import Ask, Codec, Encoded, checked_query, no_web_page
from .headers import GivenHeaders
from .outputs import Outputs
from .payloads import EXPLAIN, SEQUENCE_HEADERS
from .prediction import Prediction
from .results import Result

T = TypeVar("T")
Query = Mapping[str, str | int | float | bool | Sequence[str | int | float | bool]]

_VERSION = re.compile(r"(\w[\w.+-]*)?")
# The client sets these parameters itself. A sequence that a caller named through them would not stay on its replica.
_OURS = ("sequence_id", "sequence_start", "sequence_end", "binary_data_output", "triton_enable_empty_final_response")
# These say where an input's data is.
_OURS_OF_AN_INPUT = ("binary_data_size", "shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")


@dataclass(slots=True)
class Options:
    """What every method takes."""

    version: str | int | None
    timeout: float | None
    headers: GivenHeaders


@dataclass(slots=True)
class Inference:
    """What the methods that run a model take besides."""

    idempotent: bool | None
    sequence_id: int | str | None
    sequence_start: bool
    sequence_end: bool
    outputs: Sequence[str] | None = None
    parameters: Mapping[str, Any] | None = None
    input_parameters: Mapping[str, Mapping[str, Any]] | None = None
    request_id: str = ""
    affinity: Affinity = None
    query_params: Query | None = None


@dataclass(slots=True)
class Prepared(Generic[T]):
    request: Request
    encoded: Encoded[T]
    calls: Calls

    def conclude(self, ending: Ending) -> T:
        if ending.reason is not None:
            raise self.error(ending)
        return self.decode(ending.reply, ending)

    def decode(self, item: Any, source: Ending) -> T:
        try:
            result = self.encoded.decode(item)
        except Malformed as problem:
            raise native_decoding_error(problem, source) from None
        if isinstance(result, Result):
            result._came_by(source)
        return result

    def new_body(self, condition: Condition) -> Body:
        assert self.encoded.new_reader is not None
        return Body(self.encoded.new_reader, condition)

    def error(self, ending: Ending) -> Exception:
        codec, reply, words = self.calls.codec, ending.reply, ""
        if isinstance(reply, Reply) and ending.reason is not Reason.UNKNOWN_MODEL:
            words = advice.on_words(error_text(reply)) or advice.advise(
                codec.name, codec.base_path, self.encoded.message, reply
            )
        return native_error(ending, is_grpc=self.calls.is_grpc, advice=words)


class Readiness(Prepared[bool]):
    def conclude(self, ending: Ending) -> bool:
        return False if ending.reason in (Reason.OUTAGE, Reason.DEADLINE) else super().conclude(ending)


class Calls:
    def __init__(self, session: Session, codec: Codec, given: GivenHeaders, *, is_async: bool) -> None:
        self.session, self.codec = session, codec
        self._source = partial(headers.source, may_await=is_async)
        self._headers = self._source(given)
        self.is_grpc = session.runtime.protocol.is_grpc

    def infer(self, model: str, inputs: Any, options: Options, inference: Inference) -> Prepared[Outputs]:
        return self._run_model(Kind.INFER, self.codec.infer, model, inputs, options, inference)

    def predict(self, model: str, payload: Any, options: Options, inference: Inference) -> Prepared[Prediction]:
        return self._run_model(Kind.INFER, self.codec.predict, model, payload, options, inference)

    def explain(self, model: str, payload: Any, options: Options, inference: Inference) -> Prepared[Prediction]:
        return self._run_model(EXPLAIN, self.codec.explain, model, payload, options, inference)

    def stream(self, model: str, payload: Any, options: Options, inference: Inference) -> Prepared[Any]:
        return self._run_model(Kind.STREAM, self.codec.stream, model, payload, options, inference)

    def for_each(self, model: str, options: Options, inference: Inference) -> Callable[[Any], Prepared[Any]]:
        """What prepares each request of a `map`. The arguments that they share are checked now."""
        _, ask = self._ask(Kind.INFER, model, None, options, inference)
        self._source(options.headers)
        if not self.codec.has_infer:
            self.codec.refuse_tensor_options(ask, "map")
            if ask.request_id:
                self.codec.lacks("request_id=", "put it in the payload or a header")
        # As checked, since the caller's own may be iterators, or change while the job runs.
        checked = replace(
            inference,
            outputs=ask.outputs,
            parameters=ask.parameters,
            input_parameters=ask.input_parameters,
            query_params=ask.query or None,
        )
        return partial(self.infer if self.codec.has_infer else self.predict, model, options=options, inference=checked)

    def is_ready(self, model: str | None, options: Options) -> Readiness:
        spec, protocol = self.spec(Kind.CHECK, model, options), self.session.runtime.protocol
        self.codec.check_readiness(spec.model)
        spec.heeds_failures = True
        question = Question.MODEL_READY if spec.model else Question.SERVER_READY
        message = protocol.question(question, spec.model, spec.version)
        encoded = Encoded(message, lambda reply: bool(protocol.answer(question, no_web_page(reply))))
        return Readiness(self._request(spec, encoded, options), encoded, self)

    def metadata(self, model: str | None, options: Options) -> Prepared[dict[str, Any]]:
        spec = self.spec(Kind.QUERY, model, options)
        return self.prepare(spec, self.codec.metadata(spec.model, spec.version), options)

    def prepare(self, spec: CallSpec, encoded: Encoded[T], options: Options) -> Prepared[T]:
        return Prepared(self._request(spec, encoded, options), encoded, self)

    def _run_model(
        self,
        kind: Kind,
        encode: Callable[[Ask], Encoded[T]],
        model: str,
        payload: Any,
        options: Options,
        inference: Inference,
    ) -> Prepared[T]:
        spec, ask = self._ask(kind, model, payload, options, inference)
        encoded = encode(ask)
        spec.size = len(encoded.message.body)
        return self.prepare(spec, encoded, options)

    def _ask(
        self, kind: Kind, model: str, payload: Any, options: Options, inference: Inference
    ) -> tuple[CallSpec, Ask]:
        spec = self.spec(kind, "" if model is None else model, options)
        if inference.idempotent is not None and not isinstance(inference.idempotent, bool):
            raise TypeError(f"idempotent must be True, False or None, not {inference.idempotent!r}")
        if not isinstance(inference.request_id, str):
            raise TypeError(f"request_id must be a string, not {inference.request_id!r}")
        spec.idempotent, step = inference.idempotent, _step(inference, self.codec)
        if inference.affinity is not None:
            spec.affinity = key_for(inference.affinity)
        if step is not None:
            spec = replace(TritonSpec.of(spec), sequence=step)
        outputs = () if inference.outputs is None else _outputs(inference.outputs)
        parameters = {} if inference.parameters is None else checked_parameters(inference.parameters)
        of_inputs = {} if inference.input_parameters is None else _of_inputs(inference.input_parameters)
        if inference.query_params is not None and self.is_grpc:
            self.codec.lacks("query_params=", "use parameters= or headers=")
        query = {} if inference.query_params is None else checked_query(inference.query_params)
        return spec, Ask(
            model, spec.version, payload, step, outputs, parameters, of_inputs, inference.request_id, query
        )

    def spec(self, kind: Kind, model: str | None, options: Options) -> CallSpec:
        if model is not None and not isinstance(model, str):
            raise TypeError(f"model must be a name, not a {type(model).__name__}")
        if model == "" or (model and not self.is_grpc and not is_segment(model)):
            raise ValueError(f"{model!r} cannot be the name of a model")
        if (version := options.version) is None:
            return CallSpec(kind, model or "")
        if isinstance(version, bool) or not isinstance(version, (str, int, np.integer)):
            raise TypeError(f"version must be a string or an integer, not {version!r}")
        version = str(version)
        if not _VERSION.fullmatch(version) or (version and model is None):
            raise ValueError(f"{version!r} is not a version of a model")
        return CallSpec(kind, model or "", version)

    def _request(self, spec: CallSpec, encoded: Encoded[Any], options: Options) -> Request:
        if (timeout := options.timeout) is not None:
            timeout, spec.has_own_timeout = checked_timeout("timeout", timeout), True
        if (pasted := self.codec.pasted) and spec.model and not pasted.endswith(f"/{quote(spec.model)}"):
            encoded.message = replace(encoded.message, path=f"{pasted}/{encoded.message.path}")
        own, defaults = self._headers, encoded.headers
        if own is tuple and options.headers is None:  # neither the client nor the call has headers
            return Request(spec, encoded.message, partial(tuple, defaults) if defaults else tuple, timeout)
        given = self._source(options.headers)

        def combined(*layers: Headers) -> Headers:
            chosen = headers.merge(*layers)
            for name, _ in chosen:
                if name in SEQUENCE_HEADERS:
                    raise ValueError(f"pass {SEQUENCE_HEADERS[name]}= in place of the header {name}")
            return headers.merge(defaults, chosen) if chosen else defaults

        request = Request(spec, encoded.message, lambda: combined(own(), given()), timeout)
        if isinstance(own, headers.Awaited) or isinstance(given, headers.Awaited):
            # Kept for this call alone, since a token may be that of the user whose request it serves.
            latest = [combined(*(each() for each in (own, given) if not isinstance(each, headers.Awaited)))]

            async def refresh() -> None:
                of_call = await headers.fetch(given)
                latest[0] = combined(await headers.fetch(own), of_call)

            if spec.kind is not Kind.CONTROL:  # which may be sent again much later, and then needs the newest token
                request.headers = lambda: latest[0]
            request.refresh = refresh
            request.host = None if self.is_grpc else host_in(latest[0])
        elif not self.is_grpc:
            first, request.headers = peek(request.headers)
            request.host = host_in(first)
        if own is not tuple:
            self.session.runtime_for(request.host).probe_headers = own
        return request


def checked_token(cancel: object) -> CancelToken | None:
    if cancel is not None and not isinstance(cancel, CancelToken):
        raise TypeError(f"cancel must be a resilient_infer.CancelToken, not {cancel!r}")
    return cancel


def checked_count(name: str, value: object, *, least: int, wanted: str = "a whole number") -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def _step(inference: Inference, codec: Codec) -> SequenceStep | None:
    given: object = inference.sequence_id
    if given is None:
        if inference.sequence_start or inference.sequence_end:
            raise ValueError("sequence_start and sequence_end need a sequence_id")
        return None
    if isinstance(given, np.integer):
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, int | str):
        raise TypeError(f"sequence_id must be an integer or a string, not {given!r}")
    if not given or (isinstance(given, int) and given < 0):  # to Triton, 0 and "" mean that there is no sequence
        raise ValueError(f"sequence_id must be a positive integer or a string that is not empty, not {given!r}")
    return SequenceStep(codec.sequence_id(given), bool(inference.sequence_start), bool(inference.sequence_end))


def _outputs(given: Any) -> tuple[str, ...]:
    names = (None,) if isinstance(given, str) or not hasattr(given, "__iter__") else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"outputs must be a list of names, not {given!r}")
    return tuple(dict.fromkeys(map(str, names)))


def _of_inputs(given: object) -> dict[str, dict[str, Any]]:
    if not isinstance(given, Mapping):
        raise TypeError(f"input_parameters must map inputs to their parameters, not be a {type(given).__name__}")
    return {
        name: checked_parameters(each, f"input_parameters[{name!r}]", _OURS_OF_AN_INPUT) for name, each in given.items()
    }


def checked_parameters(given: object, argument: str = "parameters", ours: Sequence[str] = _OURS) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must map names to values, not be this {type(given).__name__}")
    for name in ours:
        if name in given:
            advice = f"; pass {name}= to the method" if name.startswith("sequence") else ""
            raise ValueError(f"the client sets the parameter {name!r} itself{advice}")
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
