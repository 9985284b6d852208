"""The drop-ins send the bytes that stock sends and return the arrays that it returns, with fewer copies."""

import copy
import gc
import importlib
import pickle
import queue
import tracemalloc

import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from resilient_infer.grpc._result import decode_result
from resilient_infer.testing import Fleet

from ..native.wire import raw_grpc, raw_http, response
from ..support.clients import Clients
from ..support.native_clients import NUMERIC, extremes
from ..support.waiting import PATIENCE

STRINGS = np.array([[b"a\0", "é"], [7, np.bytes_(b"n")], [b"", None]], object)
ARRAYS = [
    *map(extremes, NUMERIC),
    STRINGS,
    STRINGS.T,
    np.array([b"a\0", b"bcd"]),
    np.array(b"one", object),
    np.empty((0, 2), object),
    np.zeros((2, 0), np.int8),
    np.arange(24).reshape(2, 3, 4).T,
    np.ma.array([1.0, 2.0], mask=[0, 1]),
]
# The odd sizes leave what follows them unaligned.
LARGE = {
    "A": np.arange(3, dtype=np.int8),
    "B": np.arange(40_000, dtype=np.float64).reshape(2, -1),
    "C": np.array([b"x" * size for size in range(300)], object),
    "D": np.arange(70_001, dtype=np.int16),
    "E": np.zeros((0, 3), np.float32),
}


@pytest.fixture(scope="module")
def fleet():
    with Fleet(1) as made:
        yield made


def filled(module, array, datatype=None, shape=None):
    made = module.InferInput(
        "X", list(array.shape) if shape is None else shape, datatype or np_to_triton_dtype(array.dtype)
    )
    made.set_data_from_numpy(array)
    return made


@pytest.fixture(params=["grpc", "http"])
def modules(request):
    return [importlib.import_module(f"{package}.{request.param}") for package in ("tritonclient", "resilient_infer")]


def test_inputs_hold_what_stocks_hold(modules):
    for array in ARRAYS:
        stock, ours = (filled(module, array) for module in modules)
        assert vars(ours) == vars(stock), array
        for each in (stock, ours):
            each.set_shared_memory("region", 8, 4)
            each.set_data_from_numpy(array)
        assert vars(ours) == vars(stock), array
        assert ours.set_data_from_numpy(array) is ours


@pytest.mark.parametrize(
    "arguments",
    [
        (np.ones(2), "FP32"),
        (np.ones(2), "BYTES"),
        (np.ones(2), None, [3]),
        (np.ones(2, ">f4"), "FP32"),
        ([1], "INT64", [1]),
    ],
)
def test_inputs_refuse_what_stocks_refuse(modules, arguments):
    errors = set()
    for module in modules:
        with pytest.raises(module.InferenceServerException) as caught:
            filled(module, *arguments)
        errors.add((type(caught.value), str(caught.value)))
    assert len(errors) == 1


def test_the_request_is_stocks(clients):
    def answer(request, context=None):
        if context is not None:
            seen.append(service_pb2.ModelInferRequest.FromString(request))
            return [b""]
        if request.method == "POST":
            seen.append((request.path, request.body, request.headers["inference-header-content-length"]))
        return response(200, b'{"outputs": []}')

    seen, stock = [], clients.stock_module
    with raw_http(answer) if clients.is_http else raw_grpc(ModelInfer=answer) as server:
        address = server[0] if clients.is_http else server
        for client, module in (
            (clients.stock(address), stock),
            *((clients.new(address), each) for each in (stock, clients.module)),
        ):
            inputs = [filled(module, array) for array in LARGE.values()]
            client.infer("m", inputs, "2", [stock.InferRequestedOutput("Y")], "id", priority=3, parameters={"k": "v"})
    assert seen[0] == seen[1] == seen[2]


def test_large_results_are_stocks(fleet, clients):
    inputs = clients.inputs(**LARGE)
    stock, ours = (client.infer("echo", inputs) for client in (clients.stock(fleet), clients.new(fleet)))

    def assert_same_arrays(result):
        assert result.as_numpy("absent") is None
        for name, sent in LARGE.items():
            expected, got = stock.as_numpy(name), result.as_numpy(name)
            assert (type(got), got.dtype, got.shape) == (np.ndarray, sent.dtype, expected.shape)
            assert (got.flags.writeable, got.flags.aligned, got.flags.c_contiguous) == (
                expected.flags.writeable,
                True,
                True,
            )
            np.testing.assert_array_equal(got, sent)

    assert_same_arrays(ours)
    assert_same_arrays(copy.deepcopy(ours))
    assert (ours.get_output("B"), ours.get_response()) == (stock.get_output("B"), stock.get_response())
    assert_same_arrays(ours)
    if clients.is_http:  # protobuf cannot pickle stock's messages
        assert_same_arrays(pickle.loads(pickle.dumps(ours)))
        assert (ours._buffer, ours._output_name_to_buffer_map) == (stock._buffer, stock._output_name_to_buffer_map)


def test_large_results_of_async_infer(fleet):
    with Clients("grpc") as over_grpc, Clients("http") as over_http:
        results = queue.SimpleQueue()
        over_grpc.new(fleet).async_infer("echo", over_grpc.inputs(**LARGE), lambda result, error: results.put(result))
        results.put(over_http.new(fleet).async_infer("echo", over_http.inputs(**LARGE)).get_result())
        for _ in range(2):
            np.testing.assert_array_equal(results.get(timeout=PATIENCE).as_numpy("B"), LARGE["B"])


def test_a_small_output_does_not_keep_a_large_reply_alive():
    def small_output():
        outputs = [{"name": name, "datatype": "UINT8", "shape": [size]} for name, size in (("A", 4), ("B", 1 << 22))]
        message = service_pb2.ModelInferResponse(outputs=outputs, raw_output_contents=[b"1234", bytes(1 << 22)])
        result = decode_result(message.SerializeToString())
        assert np.shares_memory(result.as_numpy("B"), result.as_numpy("B"))
        return result.as_numpy("A")

    tracemalloc.start()
    try:
        kept = small_output()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1 << 21
    finally:
        tracemalloc.stop()
    assert kept.tobytes() == b"1234"


def test_whatever_wraps_the_stub_or_post_sees_the_whole_request(fleet, clients):
    client, sizes = clients.new(fleet), []
    inner = getattr(client, "client", client)
    owner, name = (inner, "_post") if clients.is_http else (inner._client_stub, "ModelInfer")
    original = getattr(owner, name)

    def wrapper(**arguments):
        sizes.append(len(arguments["request_body"]) if clients.is_http else arguments["request"].ByteSize())
        return original(**arguments)

    setattr(owner, name, wrapper)
    np.testing.assert_array_equal(client.infer("echo", clients.inputs(X=LARGE["B"])).as_numpy("X"), LARGE["B"])
    assert len(sizes) == 1 and sizes[0] > LARGE["B"].nbytes


def test_raw_and_typed_outputs_of_one_reply_are_not_mixed_up():
    described = {"datatype": "INT32", "shape": [1]}
    outputs = [{"name": "T", "contents": {"int_contents": [5]}, **described}, {"name": "R", **described}]
    result = decode_result(
        service_pb2.ModelInferResponse(outputs=outputs, raw_output_contents=[b"\7\0\0\0"]).SerializeToString()
    )
    assert (result.as_numpy("T").tolist(), result.as_numpy("R").tolist()) == ([5], [7])


@pytest.mark.parametrize("body", [b"", b'{"error": "no"}', b'{"detail": "no"}', b"[]", b"<html>no</html>", b"\xff"])
def test_an_error_reply_has_stocks_status_and_details(body):
    errors = []
    with raw_http(lambda _: response(400, body)) as (address, _), Clients("http") as clients:
        for client in (clients.stock(address), clients.new(address)):
            with pytest.raises(InferenceServerException) as caught:
                client.infer("m", [])
            errors.append(caught.value)
    stock, ours = errors
    assert (ours.status(), ours.debug_details()) == (stock.status(), stock.debug_details())
    # Where stock finds no message in the body, it reports its own failure to decode, and we show the body.
    assert ours.message() == (body.decode(errors="replace") if "decoding" in stock.message() else stock.message())
