"""What is sent to each kind of V2 server, and which replies are refused."""

import json
import struct
import sys
import tracemalloc

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from resilient_infer import Client, InferenceError
from resilient_infer._codec.decoder import NATIVE
from resilient_infer._native import dialects
from resilient_infer._native.inputs import to_tensors
from resilient_infer._protocols.messages import ModelInferResponse

from ..support.native_clients import NUMERIC, assert_same, extremes
from .wire import raw_grpc, raw_http, response

X = {"X": np.float32([1, 2])}
TRITON, MLSERVER = {"name": "triton"}, {"name": "mlserver", "extensions": []}
EMPTY = response(200, b'{"outputs": []}')


def v2_server(metadata, answer=lambda _: EMPTY):
    def route(request):
        if request.path != "/v2":
            return answer(request)
        return response(metadata) if isinstance(metadata, int) else response(200, json.dumps(metadata).encode())

    return raw_http(route)


def posts(requests):
    return [request for request in requests if request.method == "POST"]


def is_binary(request):
    return "inference-header-content-length" in request.headers


def over_http(reply, **options):
    with v2_server(TRITON, lambda _: reply) as (address, requests), Client(address, "v2-http") as client:
        try:
            return client.infer("m", X, **options)
        finally:
            assert len(posts(requests)) == 1


def json_reply(*outputs, binary=None):
    head = json.dumps({"outputs": [{"name": "Y", "datatype": "FP32", "shape": [2]} | each for each in outputs]})
    length = {} if binary is None else {"Inference_Header_Content_Length": len(head)}
    return response(200, head.encode() + (binary or b""), **length)


def over_grpc(reply):
    body = reply if isinstance(reply, bytes) else ModelInferResponse(**reply).SerializeToString()
    with raw_grpc(ModelInfer=lambda *_: [body]) as address, Client(address) as client:
        return client.infer("m", X)


@pytest.mark.parametrize(
    "array",
    [
        *map(extremes, NUMERIC),
        np.arange(24).reshape(2, 3, 4).T,
        np.arange(6)[::-2],
        np.broadcast_to(np.float32(1), (2, 2)),
        np.float32([np.nan, np.inf, -0.0]),
        np.zeros((2, 0), np.int8),
        np.array(1.5),
        np.array(b"one", object),
        np.empty((0,), object),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_survives_its_raw_form(array):
    assert_same(NATIVE.from_raw(*to_tensors({"X": array})[0]), array)


def test_raw_contents_are_little_endian_and_strings_keep_every_byte():
    number, text = to_tensors({"N": np.array([1], ">u2"), "T": [b"a\0", "é"]})
    assert (number.datatype, bytes(number.raw)) == ("UINT16", b"\1\0")
    assert (text.datatype, text.raw) == ("BYTES", b"\2\0\0\0a\0\2\0\0\0\xc3\xa9")


def test_bfloat16_is_widened_where_numpy_has_no_such_type(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert_same(NATIVE.from_raw("Y", "BF16", [2], b"\xc0\x3f\x00\xc0"), np.float32([1.5, -2]))


@pytest.mark.parametrize(
    ("metadata", "binary"),
    [
        (TRITON, True),
        ({"name": "torchserve", "extensions": ["schedule_policy", "binary_tensor_data"]}, True),  # Triton's --id
        ({"name": "kserve", "version": "0.14.0"}, True),
        ({"name": "kserve", "version": "0.13.1"}, False),
        ({"name": "other", "extensions": ["binary_tensor_data"]}, True),
        ({"name": "other"}, False),
        (MLSERVER, False),
        ([], False),
        (404, False),
    ],
)
def test_the_server_is_asked_once_what_it_takes(native, metadata, binary):
    with v2_server(metadata) as (address, requests):
        for _ in range(3):
            native(address, protocol="v2-http").infer("m", X, headers={"not-a-probe": "1"})
    assert [is_binary(request) for request in posts(requests)] == [binary] * 3
    assert [request.method for request in requests if "not-a-probe" in request.headers] == ["GET", *["POST"] * 3]


def test_each_replica_of_a_mixed_fleet_gets_its_own_encoding(native):
    with v2_server(TRITON) as (one, to_triton), v2_server(MLSERVER) as (other, to_mlserver):
        client = native([one, other], protocol="v2-http")
        while not (posts(to_triton) and posts(to_mlserver)):
            client.infer("m", X)
    assert all(map(is_binary, posts(to_triton)))
    assert json.loads(posts(to_mlserver)[0].body) == {
        "inputs": [{"name": "X", "datatype": "FP32", "shape": [2], "data": [1, 2]}]
    }


@pytest.mark.parametrize("array", [np.float16([1]), np.float32([np.nan]), [b"\xff"]])
def test_an_unknown_server_gets_binary_when_json_would_not_do(array):
    with v2_server(404) as (address, requests), Client(address, "v2-http") as client:
        client.infer("m", {"X": array})
    assert is_binary(posts(requests)[0])


def test_a_server_that_was_replaced_is_asked_again(monkeypatch):
    metadata = dict(TRITON)
    with v2_server(metadata) as (address, requests), Client(address, "v2-http") as client:
        monkeypatch.setattr(dialects, "ANSWER_HOLDS", 0.0)
        client.infer("m", X)
        metadata.update(MLSERVER)
        client.infer("m", X)
    assert [is_binary(request) for request in posts(requests)] == [True, False]


def test_a_question_that_is_cut_off_does_not_count_as_a_run(native):
    def answer(request):
        return request.hang_up() if len(requests) == 1 else EMPTY

    with raw_http(answer) as (address, requests):
        assert native(address, protocol="v2-http").infer("m", X, idempotent=False, timeout=60) == {}
    assert len(posts(requests)) == 1


def test_the_deadline_covers_the_question(native):
    with raw_http(lambda request: request.wait_for_the_client_to_leave()) as (address, requests):
        with pytest.raises(InferenceError) as caught:
            native(address, protocol="v2-http").infer("m", X, timeout=0.1)
        assert caught.value.reason.name == "DEADLINE"
    assert not posts(requests)


def grpc_server(name, received, **methods):
    """Without a name, it does not say what it is."""

    def infer(body, context):
        received.append(service_pb2.ModelInferRequest.FromString(body))
        return [b""]

    if name:
        methods["ServerMetadata"] = lambda *_: [service_pb2.ServerMetadataResponse(name=name).SerializeToString()]
    return raw_grpc(ModelInfer=infer, **methods)


def test_each_replica_of_a_mixed_fleet_gets_its_own_contents(native):
    to_triton, to_kserve = [], []
    with grpc_server("triton", to_triton) as one, grpc_server("kserve", to_kserve) as other:
        client = native([one, other])
        while not (to_triton and to_kserve):
            client.infer("m", X, parameters={"content_type": "pd"})
    assert (to_triton[0].raw_input_contents, to_triton[0].inputs[0].HasField("contents")) == ([X["X"].tobytes()], False)
    assert (to_kserve[0].raw_input_contents, to_kserve[0].inputs[0].contents.fp32_contents) == ([], [1, 2])


def test_arrays_and_large_tensors_go_raw_to_kserve_unless_they_are_a_table(native):
    with grpc_server("kserve", received := []) as address:
        for size, kind in ((10, None), (10, "np"), (10_000, None), (10_000, "pd")):
            native(address).infer("m", {"X": np.ones(size)}, parameters=kind and {"content_type": kind})
        native(address).infer("m", {"X": [b"a" * 100_000]})
    assert [bool(request.raw_input_contents) for request in received] == [False, True, True, False, False]


def test_a_gateway_that_withholds_metadata_fails_no_inference(native):
    def refuse(body, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "no route")

    with grpc_server(None, received := [], ServerMetadata=refuse) as address:
        native(address).infer("m", X, timeout=10)
    assert len(received) == 1


def test_a_server_that_will_not_say_again_what_it_is_has_not_changed(native, monkeypatch):
    asked = []

    def metadata(body, context):
        asked.append(body)
        if len(asked) > 1:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "later")
        return [service_pb2.ServerMetadataResponse(name="kserve").SerializeToString()]

    monkeypatch.setattr(dialects, "ANSWER_HOLDS", 0.0)
    with grpc_server(None, received := [], ServerMetadata=metadata) as address:
        for _ in range(2):
            native(address).infer("m", X)
    assert len(asked) > 1 and not any(request.raw_input_contents for request in received)


def test_an_unknown_server_gets_a_content_type_in_a_form_that_suits_any(native):
    with grpc_server(None, received := []) as address:
        client = native(address)
        client.infer("m", {"X": ["a"]})
        client.infer("m", {"X": ["a"]}, parameters={"content_type": "pd"})
    plain, table = received
    assert (plain.raw_input_contents, dict(plain.inputs[0].parameters)) == ([b"\1\0\0\0a"], {})
    assert table.inputs[0].contents.bytes_contents == [b"a"]
    assert table.inputs[0].parameters["content_type"].string_param == "str"


def test_strings_wait_for_the_settings_of_mlservers_model(native):
    def refuse(body, context):
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "no metadata for you")

    with grpc_server("mlserver", received := [], ModelMetadata=refuse) as address:
        client = native(address)
        with pytest.raises(InferenceError, match="no metadata for you"):
            client.infer("m", {"X": ["a"]}, parameters={"content_type": "pd"})
        assert received == []
        client.infer("m", {"X": ["a"], "Y": [1]}, input_parameters={"X": {"content_type": "base64"}})
        client.infer("m", {"X": ["a"]})
    assert received[0].inputs[0].parameters["content_type"].string_param == "base64"
    assert not received[1].inputs[0].parameters


def test_an_array_that_is_changed_during_the_question_is_sent_as_it_was(native):
    def metadata(*_):
        array[:] = 0
        return [service_pb2.ServerMetadataResponse(name="kserve").SerializeToString()]

    array = np.int8([1, -2])
    with grpc_server(None, received := [], ServerMetadata=metadata) as address:
        native(address).infer("m", {"X": array})
    assert (array.tolist(), received[0].inputs[0].contents.int_contents) == ([0, 0], [1, -2])


def test_metadata_has_the_properties_of_a_model(native):
    named = service_pb2.ModelMetadataResponse(name="m").SerializeToString()
    properties = b"\x32\x0b\x0a\x04team\x12\x03ads"  # field 6, which Triton's schema lacks
    with raw_grpc(ModelMetadata=lambda *_: [named + properties]) as address:
        assert native(address).metadata("m")["properties"] == {"team": "ads"}


@pytest.mark.parametrize("method", ["infer", "predict", "metadata", "is_ready"])
def test_a_v2_reply_that_is_only_an_error_is_raised_whatever_its_status(native, method):
    words = "Server not ready"  # with another status, these would be sent again
    with raw_http(lambda _: response(200, json.dumps({"error": words}).encode()), pings=True) as (address, _):
        call = getattr(native(address, protocol="v2-http"), method)
        with pytest.raises(InferenceError) as caught:
            call("m", *[X] * (method in ("infer", "predict")))
    assert (caught.value.message(), caught.value.status(), len(caught.value.attempts)) == (words, "200", 1)


@pytest.mark.parametrize("protocol", ["kserve-v1", "torchserve-http"])
def test_a_prediction_of_any_form_may_look_like_an_error(native, protocol):
    with raw_http(lambda _: response(200, b'{"error": "0.25"}')) as (address, _):
        assert native(address, protocol=protocol).predict("m", {}).json() == {"error": "0.25"}


def test_json_and_binary_outputs_may_be_mixed():
    binary = {"name": "B", "parameters": {"binary_data_size": 8}}
    nested = {"name": "N", "datatype": "UINT64", "shape": [1, 2], "data": [[2**64 - 1, 1.0]]}
    got = over_http(json_reply({"data": [1, float("inf")]}, binary, nested, binary=struct.pack("<2f", 3, 4)))
    assert_same(got["Y"], np.float32([1, np.inf]))
    assert_same(got["B"], np.float32([3, 4]))
    assert_same(got["N"], np.uint64([[2**64 - 1, 1]]))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (response(200, b"<html>"), "not a JSON object"),
        (response(200, b'{"predictions": []}'), "no list of outputs"),
        (response(200, b"{}", Inference_Header_Content_Length=9), "says that 9"),
        (json_reply({}), "lacks its name"),
        (json_reply({"data": [1]}), "has 1 values"),
        (json_reply({"data": [[1], [2]]}), "data of shape"),
        (json_reply({"data": [1, [2]]}), "not FP32"),
        (json_reply({"data": [1, 2], "shape": [-1]}), "impossible shape"),
        (json_reply({"data": [], "shape": [0, 2**70]}), "impossible shape"),
        (json_reply({"data": [1, None]}), "a null"),
        (json_reply({"data": ["1", "2"]}), "not FP32"),
        (json_reply({"data": [1, 1e300]}), "not FP32"),
        (json_reply({"data": [1, 1.5], "datatype": "INT32"}), "not INT32"),
        (json_reply({"data": [1, 256], "datatype": "UINT8"}), "not UINT8"),
        (json_reply({"data": [1, 2], "datatype": "BOOL"}), "not BOOL"),
        (json_reply({"data": [1, 2], "datatype": "BYTES"}), "not BYTES"),
        (json_reply({"data": ["\ud800", ""], "datatype": "BYTES"}), "not BYTES"),
        (json_reply({"data": [1, 2], "datatype": "FP8"}), "unknown datatype"),
        (json_reply({"data": [1, 2]}, {"data": [3, 4]}), "two outputs named"),
        (json_reply({"data": [1, 2], "name": "Z"}), "lacks the output 'Y'"),
        (json_reply({"parameters": {"binary_data_size": 8}}, binary=b"1234"), "lacks its name"),
        (json_reply({"parameters": {"binary_data_size": 4}}, binary=b"1234"), "has 4 bytes"),
        (json_reply({"parameters": {"binary_data_size": 8}}, binary=b"123456789"), "belong to no output"),
        (json_reply({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, binary=b"\2\0\0\0a"), "middle of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_http_reply_is_an_error(reply, problem):
    with pytest.raises(InferenceError, match=f"the reply of 127.* cannot be used: .*{problem}"):
        over_http(reply, outputs=["Y"])


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        *[("BOOL", "bool"), ("INT8", "int"), ("INT16", "int"), ("INT32", "int"), ("INT64", "int64")],
        *[("UINT8", "uint"), ("UINT16", "uint"), ("UINT32", "uint"), ("UINT64", "uint64")],
        *[("FP32", "fp32"), ("FP64", "fp64")],
    ],
)
def test_typed_contents_beside_raw_ones(datatype, field):
    sent = extremes(datatype)
    typed = {
        "name": "T",
        "datatype": datatype,
        "shape": [2, 2],
        "contents": {f"{field}_contents": sent.ravel().tolist()},
    }
    text = {"name": "S", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"a\0"]}}
    raw = {"name": "R", "datatype": "FP16", "shape": []}
    got = over_grpc({"outputs": [typed, raw, text], "raw_output_contents": [np.float16(2).tobytes()]})
    assert_same(got["T"], sent)
    assert_same(got["R"], np.array(2, np.float16))
    assert got["S"].tolist() == [b"a\0"]


@pytest.mark.parametrize("unknown_field", [b"", b"\x78\x01", b"\x7a\x01a"])
def test_large_raw_contents_may_stand_anywhere_in_a_reply(unknown_field):
    sent = {"A": np.arange(50_000, dtype=np.float32), "B": np.float32([]), "C": np.float32([1])}
    parts = [
        ModelInferResponse(raw_output_contents=[array.tobytes()]).SerializeToString()
        + ModelInferResponse(outputs=[{"name": name, "datatype": "FP32", "shape": array.shape}]).SerializeToString()
        for name, array in sent.items()
    ]
    got = over_grpc(unknown_field.join(parts))
    for name, array in sent.items():
        assert_same(got[name], array)
    with pytest.raises(InferenceError, match="not a ModelInferResponse"):
        over_grpc(parts[0][:100_000])


INT8 = {"name": "Y", "datatype": "INT8", "shape": [1]}


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"\xff\xff", "not a ModelInferResponse"),
        ({"outputs": [INT8]}, "has 0 values"),
        ({"outputs": [INT8], "raw_output_contents": [b"12"]}, "has 2 bytes"),
        ({"outputs": [INT8], "raw_output_contents": [b"1", b"2"]}, "2 raw contents for 1 outputs"),
        ({"outputs": [INT8 | {"contents": {"int_contents": [128]}}]}, "not INT8"),
        ({"outputs": [INT8 | {"contents": {"fp32_contents": [1]}}]}, "has 0 values"),
    ],
)
def test_a_malformed_grpc_reply_is_an_error(reply, problem):
    with pytest.raises(InferenceError, match=problem):
        over_grpc(reply)


def test_strings_may_be_mixed_with_bytes_that_are_not_text():
    (tensor,) = to_tensors({"X": [(b"\xff", "ü")]})
    assert NATIVE.from_raw(*tensor).tolist() == [[b"\xff", "ü".encode()]]


def test_short_strings_are_not_padded_to_the_longest():
    texts = [["a"] * 500 + ["x" * 100_000]]
    tracemalloc.start()
    try:
        (tensor,) = to_tensors({"X": texts})
        assert tracemalloc.get_traced_memory()[1] < 10 * len(tensor.raw)
    finally:
        tracemalloc.stop()
