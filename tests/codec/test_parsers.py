"""Each parser of ours gives what a reference gives, or its own error, whatever the input and however it is cut up."""

import contextlib
import gzip
import json
import struct
import zlib

import h11
import numpy as np
import pytest
import tritonclient.http
from google.protobuf.message import DecodeError
from hypothesis import given, strategies as st
from tritonclient import utils
from tritonclient.grpc import service_pb2

from resilient_infer._codec import inflate, strings, v2_grpc, wire_format
from resilient_infer._codec.errors import Malformed
from resilient_infer._native import events, v2_http
from resilient_infer._transport.base import Reply
from resilient_infer._transport.http1 import Http1Exchange, encode_request
from resilient_infer._transport.http_exchange import PIECE, Request
from resilient_infer._transport.http_origin import Origin
from resilient_infer._transport.http_reply import ReplyBuilder
from resilient_infer._transport.http_terms import (
    JSON_LENGTH,
    MAX_BODY,
    HttpMessage,
    HttpSettings,
    TooLarge,
)
from resilient_infer.discovery._target import parse_url
from resilient_infer.http._result import Response, Result

from ..native.wire import CHUNKED, LAST_CHUNK, chunk, response
from ..support.fuzzing import cuts, edited, edits, in_pieces, seeded

blobs = st.lists(st.binary(max_size=12), max_size=5)
chunks = st.lists(st.binary(min_size=1, max_size=20) | st.just(b"\r\n0\r\n\r\n"), max_size=4)


@seeded
@given(blobs, edits | st.just([]), st.integers(0, 5))
def test_strings(items, changes, missing):
    packed = strings.pack(items)
    assert strings.unpack(memoryview(packed)).tolist() == items
    damaged = edited(packed, changes)[: -missing or None]
    try:
        expected = utils.deserialize_bytes_tensor(damaged).tolist()
    except struct.error:
        with pytest.raises(ValueError, match="middle of a string"):
            strings.unpack(damaged)
    else:
        assert strings.unpack(damaged).tolist() == expected


@seeded
@given(blobs, edits | st.just([]))
def test_splitting_a_message_agrees_with_protobuf(raws, changes):
    kind = service_pb2.ModelInferResponse
    whole = kind(model_name="m", outputs=[{"name": "Y", "shape": [1, 300]}], raw_output_contents=[*raws, bytes(130)])
    body = edited(whole.SerializeToString(), changes)
    try:
        rest, values = wire_format.split_off(body, v2_grpc.RAW_OUTPUTS)
        rebuilt = kind.FromString(rest)
    except (ValueError, DecodeError):
        assert changes
        return
    assert not rebuilt.raw_output_contents
    rebuilt.raw_output_contents.extend(map(bytes, values))
    assert rebuilt == kind.FromString(body)


def read_reply(data, sizes, most=MAX_BODY, builder=None):
    builder = builder or ReplyBuilder(HttpSettings(max_body=most))
    reader = Http1Exchange(Request("GET", "/", ()), builder, memoryview(bytearray(PIECE)))
    for piece in in_pieces(data, sizes):
        while piece:
            count = min(len(piece), len(reader.buffer))
            reader.buffer[:count], piece = piece[:count], piece[count:]
            if reply := reader.received(count):
                return reply
    return reader.received(0)


def body_by_h11(data):
    connection, body = h11.Connection(h11.CLIENT), b""
    connection.send(h11.Request(method="GET", target="/", headers=[("host", "h")]))
    connection.receive_data(data)
    connection.receive_data(b"")
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        body += event.data if isinstance(event, h11.Data) else b""
    return body


def framings(parts):
    body = b"".join(parts)
    yield response(200, body, X_Other="a: b")
    yield response(200, body, X_Folded="a\r\n\tContent-Length: 1\r\n b")
    yield response(200, body, Content_Length=len(body), X_Odd="\x01")
    yield b"HTTP/1.1 200 OK\nContent-Length: %d\n\n" % len(body) + body
    yield CHUNKED + b"".join(chunk(part).replace(b"\r", b" \r", 1) for part in parts) + LAST_CHUNK
    yield b"HTTP/1.1 100 Continue\r\n\r\n" + response(200, body)
    yield CHUNKED + b"".join(map(chunk, parts)) + LAST_CHUNK
    yield CHUNKED + b"".join(map(chunk, parts)) + b"0;last\r\nTrailer: 1\r\n\r\n"


@seeded
@given(chunks, cuts, st.integers(1, 200))
def test_a_reply_is_read_whole_or_not_at_all(parts, sizes, missing):
    body = b"".join(parts)
    assert read_reply(b"HTTP/1.0 200 OK\r\n\r\n" + body, sizes).body == body
    for data in framings(parts):
        assert read_reply(data, sizes, most=len(body)).body == body
        with pytest.raises(ConnectionError):
            read_reply(data[:-missing], sizes)
        if body:
            with pytest.raises(TooLarge):
                read_reply(data, sizes, most=len(body) - 1)


@seeded
@given(chunks, cuts, edits)
def test_a_damaged_reply_is_refused_or_read_as_h11_reads_it(parts, sizes, changes):
    for data in framings(parts):
        damaged = edited(data, changes)
        with contextlib.suppress(ConnectionError, TooLarge, h11.RemoteProtocolError):
            assert read_reply(damaged, sizes).body == body_by_h11(damaged)


@seeded
@given(st.integers(0, 200), cuts)
def test_large_tensors_are_received_aligned(json_length, sizes):
    body = bytes(range(251)) * 300
    reply = read_reply(response(200, body, Inference_Header_Content_Length=json_length), sizes)
    assert bytes(reply.body) == body
    assert np.frombuffer(reply.body[json_length:], np.uint8).ctypes.data % 64 == 0


@seeded
@given(st.text("ab-: \r\n\0é", max_size=4) | st.just("a"), st.text("a: \t\r\n\0\x7f\x85", max_size=6))
def test_a_header_stays_one_header(name, value):
    with contextlib.suppress(ValueError):
        origin = Origin("h:1", HttpSettings(), None)
        (request,) = encode_request(origin.request_for(HttpMessage("GET", "p"), [(name, value)]))
        server = h11.Connection(h11.SERVER)
        server.receive_data(request)
        added = server.next_event().headers[len(origin.default_headers) :]
        assert added == [(name.encode(), value.strip(" \t").encode())]
        assert server.trailing_data[0] == b""


@seeded
@given(chunks, cuts)
def test_chunks_are_restored(parts, sizes):
    for data in framings(parts):
        builder = ReplyBuilder(HttpSettings(), is_streamed=True)
        assert read_reply(data, sizes, builder=builder).body == b""
        assert list(builder.pieces()) == (parts if data.startswith(CHUNKED) or not parts else [b"".join(parts)])


@seeded
@given(st.binary(max_size=40), st.sampled_from([1, 1, 8192]), st.sampled_from(["gzip", "deflate"]), cuts, edits)
def test_inflating(data, repeats, encoding, sizes, changes):
    def inflated(body):
        inflater = inflate.Inflater(encoding)
        pieces = [each for piece in in_pieces(body, sizes) for each in inflater.feed(piece)]
        inflater.end()
        assert max(map(len, pieces), default=0) <= inflate.STEP
        return b"".join(pieces)

    data *= repeats
    body = gzip.compress(data, mtime=0) if encoding == "gzip" else zlib.compress(data)
    assert inflated(body) == data
    with pytest.raises(ValueError, match="Incomplete"):
        inflated(body[:-1])
    with contextlib.suppress(ValueError):
        assert inflated(edited(body, changes)) == data  # it has a checksum


@seeded
@given(edits | st.just([]), st.sampled_from([0, 0, 0, -1, 1]))
def test_a_damaged_inference_is_refused_or_read_as_stock_reads_it(changes, shift):
    outputs = [
        {"name": "A", "datatype": "INT16", "shape": [2], "parameters": {"binary_data_size": 4}},
        {"name": "B", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
        {"name": "C", "datatype": "INT8", "shape": [1, 2], "data": [1, 2]},
    ]
    head = edited(json.dumps({"outputs": outputs}, separators=(",", ":")).encode(), changes)
    body, length = head + b"\1\0\2\0" + strings.pack([b"hi"]), len(head) + shift
    reply, read = Reply("OK", body, headers=[(JSON_LENGTH, str(length))]), []
    with contextlib.suppress(Malformed):
        read += v2_http._decode((), reply).items()
    for name in "ABC":
        with contextlib.suppress(utils.InferenceServerException):
            read.append((name, Result(Response(reply), False, 1).as_numpy(name)))
    assert len(read) == 6 or changes or shift
    for name, array in read:
        if array is not None:
            expected = tritonclient.http.InferResult.from_response_body(body, header_length=length).as_numpy(name)
            assert (array.dtype, array.tolist()) == (expected.dtype, expected.tolist())


def read_events(data, sizes, most=MAX_BODY):
    reader = events.Events(most)
    items = [item for piece in in_pieces(data, sizes) for item in reader.read(piece)]
    return [item if isinstance(item, bytes) else item.status for item in items], reader.end(Reply("OK")).status


@seeded
@given(
    st.lists(st.lists(st.text("ab: é", max_size=5), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r", "\r\n"]),
    cuts,
    edits,
)
def test_events(sent, end, sizes, changes):
    text = "".join(f": note{end}" + "".join(f"data: {line}{end}" for line in lines) + end for lines in sent)
    assert read_events(text.encode(), sizes) == (["\n".join(lines).encode() for lines in sent], "OK")
    damaged = edited(text.encode(), changes)
    assert read_events(damaged, sizes) == read_events(damaged, [])


@pytest.mark.parametrize("endless", [b"data: " + b"x" * 200, b"data:\n" * 200])
def test_an_event_has_a_limit(endless):
    assert "larger than the limit" in str(next(events.Events(100).read(endless)).raised)


_SCHEMES = ("dns:", "k8s://", "lb://", "http://", "https://", "unix:", "file:", "ipv6:")
_PARTS = (*_SCHEMES, *"/:,.[]a0@?%é²\0", "//", "..", "::1", "svc", "80", "65536")


@seeded
@given(st.lists(st.lists(st.sampled_from([*_PARTS, " ", "\r\n", "a:1", "a:1"]), max_size=6).map("".join), max_size=20))
def test_a_target_is_refused_or_can_be_sent(urls):
    for url in urls:
        for http in (False, True):
            try:
                target, base_path, _ = parse_url(url, http=http)
            except ValueError as error:
                assert str(error).startswith("url: ")
                continue
            assert target.addresses or target.finder
            if http:
                settings = HttpSettings(base_path=base_path, authority=target.authority)
                encode_request(Origin("h:1", settings, None).request_for(HttpMessage("GET", "v2"), ()))
