"""The drop-ins and the native client read a reply alike, but for the loose forms that stock has always taken."""

import importlib.util
import json

import numpy as np
import pytest
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

import resilient_infer.grpc
import resilient_infer.http
from resilient_infer import Client, InferenceError

from ..native.wire import raw_grpc, raw_http, response

TWO = np.float32([1, 2])


class Readers:
    """Each client's reading of the output Y, from a server that sends the reply that it was last given."""

    def __init__(self):
        self.document = self.binary = b""

    def reply_with(self, binary=b"", **described):
        output = {"name": "Y", "datatype": "FP32", "shape": [2], **described}
        self.document, self.binary = json.dumps({"outputs": [output]}).encode(), binary

    def answer(self, request):
        if request.method == "GET":
            return response(200, b'{"name": "triton"}')
        return response(200, self.document + self.binary, Inference_Header_Content_Length=len(self.document))

    def stock(self):
        body = self.document + self.binary
        return tritonclient.http.InferResult.from_response_body(body, header_length=len(self.document)).as_numpy("Y")

    def drop_in(self):
        with resilient_infer.http.InferenceServerClient(self.address) as client:
            return client.infer("m", []).as_numpy("Y")

    def native(self):
        with Client(self.address, "v2-http") as client:
            return client.infer("m", {})["Y"]


@pytest.fixture(scope="module")
def readers():
    made = Readers()
    with raw_http(made.answer) as (made.address, _):
        yield made


def assert_equal(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"data": [], "parameters": {"binary_data_size": 8}, "binary": TWO.tobytes()}, TWO),
        ({"data": [1, 2], "parameters": {"binary_data_size": 8}}, TWO),
        ({"data": 1.5, "shape": [1]}, np.float32([1.5])),
        ({"data": [True, 2]}, TWO),
        ({"data": [3.4028235e38, float("-inf")]}, np.float32([np.finfo(np.float32).max, -np.inf])),
        ({"data": [[1.0], [2**63 - 1]], "shape": [2, 1], "datatype": "INT64"}, np.int64([[1], [2**63 - 1]])),
    ],
    ids=["binary beside empty data", "a stale size", "a bare value", "a bool", "the limits", "a whole float"],
)
def test_what_has_one_meaning_is_read_by_both(readers, output, expected):
    readers.reply_with(**output)
    assert_equal(readers.drop_in(), expected)
    assert_equal(readers.native(), expected)


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ({"data": [1, 1e300]}, "not FP32"),
        ({"data": [1, 70000], "datatype": "FP16"}, "not FP16"),
        ({"data": [[1], [2, 3]], "shape": [3]}, "not FP32|data of shape"),
        ({"data": None, "shape": [1]}, "has no data"),
        ({"data": [1, 2], "datatype": ["FP32"]}, "a string for its datatype"),
        ({"parameters": {"binary_data_size": True}, "binary": b"1", "datatype": "INT8", "shape": [1]}, "impossible"),
    ],
    ids=["beyond FP32", "beyond FP16", "ragged", "null for the data", "a list for the datatype", "a bool for the size"],
)
def test_what_would_give_other_values_is_refused_by_both(readers, output, problem):
    readers.reply_with(**output)
    with pytest.raises(InferenceError, match=problem) as caught:
        readers.drop_in()
    assert isinstance(caught.value, ValueError)
    with pytest.raises(InferenceError, match=problem):
        readers.native()


@pytest.mark.parametrize(
    "output",
    [
        {"data": [1, 2], "shape": [-1, 1]},
        {"parameters": {"binary_data_size": 8}, "binary": TWO.tobytes(), "shape": [-1]},
        {"data": [[1], [2]]},
        {"data": [1, None]},
        {"data": ["1.5", "NaN"]},
        {"data": [{"label": "cat"}, 7], "datatype": "BYTES"},
    ],
    ids=["an open shape", "an open shape, binary", "other nesting", "null", "text", "objects"],
)
def test_only_the_drop_ins_take_the_loose_forms_that_stock_takes(readers, output):
    readers.reply_with(**output)
    assert_equal(readers.drop_in(), readers.stock())
    with pytest.raises(InferenceError, match="cannot be used"):
        readers.native()


def test_strings_in_json_are_text_only_in_the_drop_ins(readers):
    readers.reply_with(datatype="BYTES", data=["é", ""])
    assert readers.drop_in().tolist() == readers.stock().tolist() == ["é", ""]
    assert readers.native().tolist() == ["é".encode(), b""]


def test_bfloat16_has_the_same_dtype_in_json_as_in_binary(readers):
    native_dtype = (
        importlib.import_module("ml_dtypes").bfloat16 if importlib.util.find_spec("ml_dtypes") else np.float32
    )
    for form in ({"data": [1.5, -2]}, {"parameters": {"binary_data_size": 4}, "binary": b"\xc0\x3f\x00\xc0"}):
        readers.reply_with(datatype="BF16", **form)
        assert_equal(readers.drop_in(), np.array([1.5, -2], triton_to_np_dtype("BF16")))
        assert_equal(readers.native(), np.array([1.5, -2], native_dtype))


def test_an_output_without_data_raises_what_stock_raises(readers):
    readers.reply_with(parameters={"shared_memory_region": "r"})
    for read in (readers.stock, readers.drop_in):
        with pytest.raises(KeyError):
            read()


def test_raw_contents_that_belong_to_no_output_are_refused_by_both():
    typed = {"name": "Y", "datatype": "INT8", "shape": [1], "contents": {"int_contents": [1]}}
    reply = service_pb2.ModelInferResponse(outputs=[typed], raw_output_contents=[b"1", b"2"]).SerializeToString()
    with raw_grpc(ModelInfer=lambda *_: [reply]) as address:
        with Client(address) as client, pytest.raises(InferenceError, match="2 raw contents for 1 outputs"):
            client.infer("m", {})
        with resilient_infer.grpc.InferenceServerClient(address) as client:
            result = client.infer("m", [])
    with pytest.raises(InferenceError, match="2 raw contents for 1 outputs"):
        result.as_numpy("Y")


def test_of_two_outputs_with_one_name_the_drop_ins_give_the_first(readers):
    output = {"name": "Y", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}
    readers.document, readers.binary = json.dumps({"outputs": [output, output]}).encode(), TWO.tobytes()
    assert readers.drop_in().tolist() == [1]
    with pytest.raises(InferenceError, match="two outputs named"):
        readers.native()
