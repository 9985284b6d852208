"""One gRPC connection: telling when a request has been written, and ending one blocked call among several."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2

from resilient_infer import Outcome, Reason
from resilient_infer._core.terms import Route
from resilient_infer._protocols import grpc_status
from resilient_infer._runtime import registry
from resilient_infer._transport.grpc import GrpcMessage, GrpcTransport, TlsFiles
from resilient_infer.testing import Fleet

from ..native.wire import raw_grpc, refusing
from ..safety import kinds
from ..support.certificates import Authority
from ..support.native_clients import background_loop
from ..support.waiting import PATIENCE, wait_until

LARGE = 32 << 20  # more than gRPC's window and the sockets' buffers hold
TRANSPORT = GrpcTransport({"grpc.max_send_message_length": -1, "grpc.max_receive_message_length": -1}, None, None)


def inference(size, model="echo"):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[bytes(size)])
    request.inputs.add(name="X", datatype="UINT8", shape=[size])
    return GrpcMessage("/inference.GRPCInferenceService/ModelInfer", request.SerializeToString())


@pytest.fixture(params=["call", "start", "asyncio"])
def connect(request):
    """Gives `send(message, headers, timeout, sent)` for an address. That blocks, whichever way it sends."""

    async def connect_async(route):
        return TRANSPORT.connect_async(route)

    def connect(address):
        if request.param == "asyncio":
            connection = run(connect_async(Route(address)))
            stack.callback(lambda: run(connection.close()))
        else:
            connection = stack.enter_context(contextlib.closing(TRANSPORT.connect(Route(address))))

        def send(message, headers=(), timeout=PATIENCE, sent=None):
            if request.param == "start":
                connection.start(message, headers, timeout, (replies := queue.SimpleQueue()).put, sent)
                return replies.get(timeout=PATIENCE)
            reply = connection.call(message, headers, timeout, sent=sent)
            return run(reply) if request.param == "asyncio" else reply

        return send

    with background_loop() as run, contextlib.ExitStack() as stack:
        yield connect


def test_a_request_is_sent_once_the_server_has_taken_it_and_before_it_answers(connect):
    sent, may_answer = threading.Event(), threading.Event()
    with Fleet(1, models={"echo": dict, "held": lambda _: may_answer.wait(PATIENCE) and {}}) as fleet:
        send = connect(fleet[0].address)
        assert send(inference(1)).status == "OK"
        fleet[0].freeze()
        with ThreadPoolExecutor(1) as elsewhere:
            reply = elsewhere.submit(send, inference(LARGE, "held"), sent=sent.set)
            assert not sent.wait(0.2)
            fleet[0].recover()
            assert sent.wait(PATIENCE) and not reply.done()
            may_answer.set()
            assert reply.result(PATIENCE).status == "OK"


def test_a_request_that_is_watched_is_still_compressed(connect):
    """Only compressed does it fit into what a frozen server takes."""
    message, sent = replace(inference(LARGE), compression=grpc.Compression.Gzip), threading.Event()
    with Fleet(1) as fleet, ThreadPoolExecutor(1) as elsewhere:
        send = connect(fleet[0].address)
        send(inference(1))
        fleet[0].freeze()
        reply = elsewhere.submit(send, message, sent=sent.set)
        was_sent = sent.wait(PATIENCE)
        fleet[0].recover()
        assert was_sent and reply.result(PATIENCE).status == "OK"


def outcome(send, *args, **options):
    try:
        reply = send(*args, **options)
    except ValueError as error:
        return type(error)
    return reply.status, reply.message, reply.source


@pytest.mark.parametrize("failure", ["refused", "no model", "no method", "too large", "bad header"])
def test_a_request_that_is_watched_fails_in_the_same_words(connect, failure):
    with Fleet(1) as fleet, refusing() as closed, raw_grpc(ModelInfer=lambda *_: [b""]) as limited:
        send = connect({"refused": closed, "too large": limited}.get(failure, fleet[0].address))
        message = inference(8 << 20, "absent" if failure == "no model" else "echo")
        options = {"headers": [("a b", "c")]} if failure == "bad header" else {}
        if failure == "no method":
            message = replace(message, method="/absent/Absent")
        expected = outcome(send, message, **options)
        assert [outcome(send, message, sent=list, **options) for _ in range(10)] == [expected] * 10


def test_a_request_that_is_watched_is_lost_if_its_server_crashes_while_it_is_written(connect):
    with Fleet(1) as fleet, ThreadPoolExecutor(1) as elsewhere:
        send, sent = connect(fleet[0].address), threading.Event()
        send(inference(1))
        fleet[0].freeze()
        reply = elsewhere.submit(send, inference(LARGE), sent=sent.set)
        assert not sent.wait(0.2)
        fleet[0].crash()
        assert grpc_status.classify(reply.result(PATIENCE)).outcome in (Outcome.LOST, Outcome.NOT_SENT)


def test_a_frozen_server_that_holds_up_a_write_delays_neither_the_deadline_nor_closing():
    with Fleet(1) as fleet, ThreadPoolExecutor(1) as elsewhere, kinds.new("grpc", fleet.url) as client:
        kinds.echo(client)
        fleet[0].freeze()
        call = elsewhere.submit(kinds.echo, client, size=LARGE // 8, client_timeout=0.5)
        try:
            assert call.exception(PATIENCE).reason is Reason.DEADLINE
            (runtime,) = registry.current.runtimes()
            runtime.connections.disconnect()
            runtime.monitor.close_soon(SimpleNamespace(close=(closed := threading.Event()).set))
            assert closed.wait(PATIENCE)
        finally:
            fleet[0].crash()


def test_ending_a_blocked_call_leaves_the_socket_and_the_other_calls_alone():
    def answer(body, context):
        peers.append(context.peer())
        if body:
            released.wait(PATIENCE)
        return [b""]

    def call(body):
        return connection.call(GrpcMessage("/any/Call", body), (), None, cancels.append)

    peers, cancels, released = [], [], threading.Event()
    with raw_grpc(Call=answer) as address, ThreadPoolExecutor(2) as callers:
        with contextlib.closing(TRANSPORT.connect(Route(address))) as connection:
            blocked = []
            for count in (1, 2):
                blocked.append(callers.submit(call, b"held"))
                wait_until(lambda count=count: len(peers) == count, "it is being served")
            cancels[0]()
            assert blocked[0].result(PATIENCE).status == "CANCELLED" and not blocked[1].done()
            cancels[1]()
            assert blocked[1].result(PATIENCE).status == "CANCELLED"
            assert call(b"").status == "OK"
            cancels[2]()  # too late, so it must not touch the next call
            assert call(b"").status == "OK"
            assert len(set(peers)) == 1
            with contextlib.closing(TRANSPORT.connect(Route(address))) as connection:
                assert call(b"").status == "OK"
            assert len(set(peers)) == 2, "another connection has a socket of its own"
        released.set()


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "TLS"])
def test_every_way_to_call_uses_the_one_socket(has_tls, tmp_path):
    """Behind a balancer, another socket could lead to a server without the caller's sequences."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda _, context: (together.wait(), context.peer().encode())[1])

    authority, together = Authority(tmp_path, "ca"), threading.Barrier(4, timeout=PATIENCE)
    certificate, key = (Path(each).read_bytes() for each in authority.issue("localhost"))
    transport = GrpcTransport({}, TlsFiles(authority.path, None, None) if has_tls else None, None)
    message, started = GrpcMessage("/any/Peer", b""), queue.SimpleQueue()
    offer = None if transport.cancels_on_own_socket else id
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(threads, [Handler()], options=[("grpc.so_reuseport", 0)])
        if has_tls:
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with contextlib.closing(transport.connect(Route(f"localhost:{port}"))) as connection:
                connection.start(message, (), PATIENCE, started.put)
                replies = list(threads.map(lambda _: connection.call(message, (), PATIENCE, offer), range(3)))
                replies.append(started.get(timeout=PATIENCE))
        finally:
            server.stop(0).wait()
    assert len({reply.body for reply in replies}) == 1 and {reply.status for reply in replies} == {"OK"}
