"""A reply as stock reads it, and the result of an inference."""

from __future__ import annotations

import io
from typing import Any

import rapidjson
from tritonclient.http import InferResult
from tritonclient.utils import raise_error

from .._codec.decoder import DROP_IN, Decoder
from .._codec.errors import Malformed
from .._codec.inflate import ENCODINGS, Inflater
from .._codec.v2_http import binary_offsets, read_output, split_body
from .._error_types import MalformedReplyError
from .._failures import stock_decoding_error
from .._transport.base import Reply
from .._transport.http_terms import JSON_LENGTH


class Response:
    """A whole reply, with the parts of geventhttpclient's response that stock reads."""

    def __init__(self, reply: Reply) -> None:
        self.status_code = 200 if reply.status == "OK" else int(reply.status)
        self.headers = {name.lower(): value for name, value in reply.headers}
        self.body: bytes | memoryview = reply.body
        self._offset = 0

    def get(self, name: str, default: Any = None) -> Any:
        return self.headers.get(name.lower(), default)

    def read(self, length: int | None = None) -> bytes:
        start = self._offset
        self._offset = len(self.body) if length is None or length < 0 else start + length
        return bytes(self.body[start : self._offset])

    def __repr__(self) -> str:
        shown = {name: value for name, value in self.headers.items() if name.startswith(("content-", "inference-"))}
        return f"<Response status={self.status_code} headers={shown}>"


class Result(InferResult):
    """Makes arrays that are views of the reply, once it has checked that the sizes of the tensors add up."""

    def __init__(self, response: Any, verbose: bool, max_response_size: int, decoder: Decoder = DROP_IN) -> None:
        """`response` is ours, or whatever a subclass's `_post` returns in its place."""
        body = response.body if type(response) is Response else response.read()
        if (encoding := response.get("Content-Encoding")) in ENCODINGS:
            body = _inflated(body, encoding, max_response_size)
        try:
            document, self._binary = split_body(body, response.get(JSON_LENGTH.title()))
            if verbose:
                print(document)
            self._result, self._decoder = _parsed(document), decoder
            outputs = self._result.get("outputs")
            self._output_name_to_buffer_map = binary_offsets([] if outputs is None else outputs, self._binary)
        except Malformed as problem:
            raise stock_decoding_error(problem) from None

    @property
    def _buffer(self) -> bytes:
        return bytes(self._binary)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_binary": self._buffer}  # a memoryview cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _binary=memoryview(state["_binary"]))

    def as_numpy(self, name: str) -> Any:
        """The named output as an array, or None if there is no such output."""
        try:
            for output in self._result.get("outputs") or ():
                if output["name"] == name:
                    return read_output(output, self._binary, self._output_name_to_buffer_map, self._decoder)
        except Malformed as problem:
            raise stock_decoding_error(problem) from None
        return None


def _inflated(body: bytes | memoryview, encoding: str, limit: int) -> bytes:
    if type(limit) is not int or limit <= 0:
        raise_error("max_response_size must be a positive integer")
    inflater, inflated = Inflater(encoding), io.BytesIO()
    try:
        for piece in inflater.feed(bytes(body)):
            if inflated.tell() + len(piece) > limit:
                raise ValueError(f"Decompressed response exceeds max_response_size ({limit} bytes)")
            inflated.write(piece)
        inflater.end()
    except ValueError as problem:
        inflated.close()  # or the traceback would keep its memory in use
        raise MalformedReplyError(str(problem)) from None
    return inflated.getvalue()


def _parsed(document: bytes) -> dict[str, Any]:
    try:
        result = rapidjson.loads(document)
    except UnicodeDecodeError as error:
        raise_error(
            "Failed to encode using UTF-8. Please use binary_data=True, if you want to pass a byte array. "
            f"UnicodeError: {error}"
        )
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not JSON ({error})") from None
    if not isinstance(result, dict):
        raise Malformed("it is not a JSON object")
    return result
