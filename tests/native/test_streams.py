"""Streams, against servers that pause, break and misframe on demand."""

import contextlib
import gc
import gzip
import itertools
import threading
from codecs import BOM_UTF8 as BOM

import pytest

from resilient_infer import CancelToken, Client, InferenceError, Reason
from resilient_infer._protocols.messages import ModelStreamInferResponse, PredictionResponse
from resilient_infer._runtime.body import MAX_QUEUED

from ..support.waiting import PATIENCE, all_leftovers, our_threads, wait_until
from .wire import CHUNKED, LAST_CHUNK, chunk, raw_grpc, raw_http, refusing, response


def contents(stream):
    return [item.content for item in stream]


def until_error(stream):
    got = []
    with pytest.raises(InferenceError) as caught:
        got.extend(stream)
    return got, caught.value


def v2_item(is_final):
    output = {"name": "Y", "datatype": "INT8", "shape": [1], "contents": {"int_contents": [1]}}
    item = ModelStreamInferResponse(infer_response={"outputs": [output]})
    item.infer_response.parameters["triton_final_response"].bool_param = is_final
    return item.SerializeToString()


@pytest.fixture(params=["torchserve-http", "v2-grpc"])
def endless(request):
    """A protocol, a server that sends one item and waits, and the event of its being left."""
    left = threading.Event()

    def over_http(request):
        request.send(CHUNKED + chunk(b"1"))
        request.wait_for_the_client_to_leave()
        left.set()

    def over_grpc(body, context):
        context.add_callback(left.set)
        yield v2_item(False)
        left.wait(PATIENCE)

    with raw_http(over_http) as (http_address, _), raw_grpc(ModelStreamInfer=over_grpc) as address:
        yield (address if request.param == "v2-grpc" else http_address, request.param), left


def test_each_chunk_is_one_item_on_new_and_reused_sockets(native):
    sent = [b"a", b"b" * 200_000, b"c", *(b"%d" % number * 999 for number in range(300))]
    with raw_http(lambda _: CHUNKED + b"".join(map(chunk, sent)) + LAST_CHUNK) as (address, requests):
        client = native(address, protocol="torchserve-http")
        assert contents(client.stream("m", b"")) == contents(client.stream("m", b"")) == sent
    assert requests[0].socket is requests[1].socket


def test_the_chunks_before_a_malformed_one_are_delivered(native):
    with raw_http(lambda _: CHUNKED + chunk(b"1") + chunk(b"2") + b"zz\r\n") as (address, _):
        got, error = until_error(native(address, protocol="torchserve-http").stream("m", b""))
    assert (contents(got), "malformed chunk" in str(error)) == ([b"1", b"2"], True)


def test_a_compressed_stream_is_read_and_must_be_whole(native):
    whole = gzip.compress(b"data: 1\n\ndata: 2\n\n")
    bodies = [whole, whole[:-4]]
    with raw_http(lambda _: response(200, bodies.pop(0), Content_Encoding="gzip")) as (address, _):
        client = native(address, protocol="v2-http")
        assert contents(client.stream("m", {})) == [b"1", b"2"]
        got, error = until_error(client.stream("m", {}))
    assert (contents(got), "Incomplete gzip" in str(error)) == ([b"1", b"2"], True)


@pytest.mark.parametrize("step", [1, 1000])
def test_events_are_framed_by_their_own_rules(native, step):
    events = b': ping\n\ndata: {"a": 1}\n\nevent: x\r\ndata:b\r\ndata: c\r\n\r\ndata: {"error": "", "text": "d"}\r\r'
    body = b"".join(chunk(events[start : start + step]) for start in range(0, len(events), step))
    with raw_http(lambda _: CHUNKED + body + LAST_CHUNK) as (address, _):
        got = contents(native(address, protocol="v2-http").stream("m", {}))
    assert got == [b'{"a": 1}', b"b\nc", b'{"error": "", "text": "d"}']


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (BOM + b"data: 1\n\n", [b"1"]),
        (BOM + b"data: 1\n\n" + BOM + b"data: 2\n\ndata: " + BOM + b"\n\n", [b"1", BOM]),
        (b"trace: a\ndata: 1\nData: 2\nflag\nid: 3\nretry: x\n\ntrace: b\n\ndata\n\n", [b"1", b""]),
        (b": ping\ntrace: a\n\n", []),
        (BOM, []),
    ],
)
def test_a_byte_order_mark_and_unknown_fields_are_ignored(native, step, events, expected):
    body = b"".join(chunk(events[start : start + step]) for start in range(0, len(events), step))
    with raw_http(lambda _: CHUNKED + body + LAST_CHUNK) as (address, _):
        assert contents(native(address, protocol="v2-http").stream("m", {})) == expected


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b"<!DOCTYPE html>\n<script>\ndata: 1\n\n", "not a stream of events"),
        (b"Down for maintenance\n", "not a stream of events"),
        (b'{"text": "a"}', "not a stream of events"),
        (b'{"error": "it broke"}', "it broke"),
        (b'{"error": "it broke"}\n', "it broke"),
        (b'data: {"error": {"message": "it broke"}}\n\n', "it broke"),
    ],
)
def test_another_reply_does_not_pass_for_a_stream_of_no_events(native, body, problem):
    with raw_http(lambda _: response(200, body)) as (address, requests):
        got, error = until_error(native(address, protocol="v2-http").stream("m", {}))
    assert got == []
    assert problem in error.message()
    assert [request.method for request in requests].count("POST") == 1


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        (chunk(b"data: cut") + LAST_CHUNK, "in the middle of an event"),
        (chunk(b"<html>\n") + LAST_CHUNK, "not a stream of events"),
        (chunk(b'data: {"error": "it broke"}\n\ndata: 2\n\n') + LAST_CHUNK, "it broke"),
        (b"", "closed connection"),
    ],
)
def test_a_stream_that_goes_wrong_raises_and_is_not_repeated(native, rest, problem):
    def answer(request):
        request.send(CHUNKED + chunk(b"data: 1\n\n") + rest)
        request.hang_up()

    with raw_http(answer) as (address, requests):
        got, error = until_error(native(address, protocol="v2-http").stream("m", {}))
    assert contents(got) == [b"1"]
    assert problem in str(error)
    assert [request.method for request in requests].count("POST") == 1


def test_a_grpc_stream_that_ends_before_its_last_response_raises(native):
    with raw_grpc(ModelStreamInfer=lambda *_: [v2_item(False)]) as address:
        got, error = until_error(native(address).stream("m", {}))
    assert (len(got), error.reason, len(error.attempts)) == (1, Reason.NOT_IDEMPOTENT, 1)


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_stream_that_breaks_before_its_first_item_is_resent_if_idempotent(native, idempotent):
    def answer(request):
        if len(requests) > 1:
            return CHUNKED + chunk(b"whole") + LAST_CHUNK
        request.send(CHUNKED + chunk(b"partial")[:5])
        return request.hang_up()

    with raw_http(answer) as (address, requests):
        stream = native(address, protocol="torchserve-http").stream("m", b"", idempotent=idempotent, timeout=PATIENCE)
        if idempotent:
            assert contents(stream) == [b"whole"]
        else:
            assert until_error(stream)[1].reason is Reason.NOT_IDEMPOTENT
    assert len(requests) == 1 + idempotent


def test_a_stream_passes_over_a_replica_that_is_down(native):
    with raw_http(lambda _: response(200, b"one")) as (address, _), refusing() as down:
        client = native([address, down], protocol="torchserve-http")
        assert [contents(client.stream("m", b"", idempotent=False)) for _ in range(4)] == [[b"one"]] * 4


@pytest.mark.parametrize("winner", ["first", "copy"])
def test_a_stream_on_a_silent_replica_gets_a_copy_and_only_the_first_to_respond_is_heard(native, winner):
    def answer(request):
        if request.method == "GET":
            is_silent = any(first.socket.getsockname() == request.socket.getsockname() for first in streams[:1])
            return request.wait_for_the_client_to_leave() if is_silent else response()
        request.send(CHUNKED)
        streams.append(request)  # only now, since the test then writes the body
        return request.wait_for_the_client_to_leave()

    streams = []
    with raw_http(answer, pings=True) as (one, _), raw_http(answer, pings=True) as (other, _):
        stream = native([one, other], protocol="torchserve-http").stream("m", b"")
        wait_until(lambda: len(streams) == 2, "the copy has arrived")
        won, lost = streams if winner == "first" else reversed(streams)
        won.send(chunk(b"won 1"))
        assert next(stream).content == b"won 1"
        with contextlib.suppress(OSError):
            lost.send(chunk(b"lost") + LAST_CHUNK)
        won.send(chunk(b"won 2") + LAST_CHUNK)
        assert contents(stream) == [b"won 2"]


@pytest.mark.parametrize("how", ["break", "exception", "close", "drop", "cycle", "client"])
def test_leaving_cancels(native, endless, how):
    (address, protocol), left = endless
    client = native(address, protocol=protocol)
    stream = client.stream("m", {})
    if how in ("break", "exception"):
        with contextlib.suppress(ZeroDivisionError):
            for _ in stream:
                assert how == "break" or 1 / 0
                break
    else:
        next(stream)
    if how in ("close", "client"):
        (stream if how == "close" else client).close()
    elif how in ("drop", "cycle"):
        cycle = [stream]
        cycle += [cycle] * (how == "cycle")
        stream = cycle = None
        gc.collect()
    assert left.wait(PATIENCE)
    if stream is not None:
        assert until_error(stream)[1].reason is (Reason.CLOSED if how == "client" else Reason.CANCELLED)


def test_the_deadline_ends_a_stream_that_nobody_is_reading(native, endless):
    (address, protocol), left = endless
    stream = native(address, protocol=protocol).stream("m", {}, timeout=1)
    assert left.wait(PATIENCE)
    assert until_error(stream)[1].reason is Reason.DEADLINE


def test_a_token_ends_a_blocked_read_and_leaves_no_thread(endless):
    (target, left), token, before = endless, CancelToken(), our_threads()
    with Client(*target) as client, client.stream("m", {}, cancel=token) as stream:
        next(stream)
        (firing := threading.Timer(0.05, token.cancel)).start()
        assert until_error(stream)[1].reason is Reason.CANCELLED
        firing.join()
        assert until_error(client.stream("m", {}, cancel=token))[1].attempts == ()
    assert left.wait(PATIENCE)
    assert not token._watchers
    wait_until(lambda: not any("resilient" in each.name for each in our_threads() - before), "its threads have ended")
    assert not all_leftovers()


def test_a_slow_consumer_holds_the_server_back(native):
    is_blocked, piece = threading.Event(), chunk(b"x" * 100_000)

    def answer(request):
        request.send(CHUNKED)
        request.socket.settimeout(0.3)
        with contextlib.suppress(TimeoutError):
            for _ in range(2000):
                request.send(piece)
            return
        is_blocked.set()

    with raw_http(answer) as (address, _):
        stream = native(address, protocol="torchserve-http").stream("m", b"")
        assert is_blocked.wait(PATIENCE)
        assert len(list(itertools.islice(stream, MAX_QUEUED + 1))) == MAX_QUEUED + 1


def test_a_torchserve_grpc_stream_that_is_left_is_read_to_its_end(native):
    was_left, finished = threading.Event(), threading.Event()

    def answer(body, context):
        for number in range(200):
            yield PredictionResponse(prediction=b"x" * 100_000).SerializeToString()
            assert number or was_left.wait(PATIENCE)
        finished.set()

    with raw_grpc(StreamPredictions=answer) as address:
        stream = native(address, protocol="torchserve-grpc").stream("m", b"")
        next(stream)
        stream.close()
        assert until_error(stream)[1].reason is Reason.CANCELLED
        was_left.set()
        assert finished.wait(PATIENCE)
        wait_until(lambda: not all_leftovers(), "it is no longer counted")
