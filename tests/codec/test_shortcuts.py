"""What is remembered or deferred to save CPU gives the results that the long way gives."""

import copy
import gc
import importlib
import random
import tracemalloc

import numpy as np
import pytest
import tritonclient.grpc as stock
import tritonclient.http
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

import resilient_infer.grpc as ours
from resilient_infer._codec import layouts, strings
from resilient_infer._native.codec import Ask
from resilient_infer._native.v2_grpc import V2GrpcCodec
from resilient_infer._native.v2_http import V2HttpCodec
from resilient_infer.grpc import _common
from resilient_infer.grpc._result import decode_result

from ..native.wire import raw_grpc

parse = service_pb2.ModelInferResponse.FromString
parse_request = service_pb2.ModelInferRequest.FromString


def response(first=b"abcd", second=b"ef", **fields):
    outputs = [{"name": name, "datatype": "UINT8", "shape": [len(raw)]} for name, raw in (("A", first), ("B", second))]
    message = service_pb2.ModelInferResponse(outputs=outputs, raw_output_contents=[first, second], **fields)
    return message.SerializeToString()


def taught(body):
    """A reader that has had every chance to learn this response, and the list of what it has parsed since."""
    parsed = []
    reader = layouts.ResponseReader(lambda data: parsed.append(data) or parse(data))
    for _ in range(layouts.LEARN_EVERY):
        reader.read(body)
    parsed.clear()
    return reader, parsed


def contents(outputs, raws):
    return [(each.name, each.datatype, list(each.shape)) for each in outputs], list(map(bytes, raws))


def assert_reads_as_protobuf(reader, body):
    try:
        expected = parse(body)
    except DecodeError:
        with pytest.raises(DecodeError):
            reader.read(body)
    else:
        assert contents(*reader.read(body)[:2]) == contents(expected.outputs, expected.raw_output_contents)


@pytest.mark.parametrize("size", [0, 4, layouts.VIEWS_FROM])
def test_a_response_that_differs_only_in_its_tensors_is_not_parsed(size):
    reader, parsed = taught(response(bytes(size), model_name="m"))
    assert_reads_as_protobuf(reader, response(b"x" * size, b"yz", model_name="m"))
    assert not parsed


RAW_FIRST = b"\x32\x02xy" + service_pb2.ModelInferResponse(outputs=[{"name": "A"}]).SerializeToString()


@pytest.mark.parametrize("body", [response(model_name="m", id="7"), RAW_FIRST], ids=["usual", "raw contents first"])
def test_no_change_to_one_byte_gets_past_a_known_layout(body):
    reader, _ = taught(body)
    for index in range(len(body)):
        for value in range(256):
            assert_reads_as_protobuf(reader, body[:index] + bytes([value]) + body[index + 1 :])


def test_responses_that_never_repeat_fill_no_memory(monkeypatch):
    monkeypatch.setattr(layouts, "LEARN_EVERY", 1)
    reader = layouts.ResponseReader(parse)
    for size in range(3 * layouts.MOST_LAYOUTS):
        assert_reads_as_protobuf(reader, response(bytes(size)))
        assert len(reader._layouts) <= layouts.MOST_LAYOUTS


def test_a_result_follows_changes_to_its_message_and_no_other_result_does():
    *_, other, result = (decode_result(response()) for _ in range(2 * layouts.LEARN_EVERY))
    assert type(result) is ours.InferResult
    result.get_response().raw_output_contents[0] = b"wxyz"
    assert (result.as_numpy("A").tobytes(), other.as_numpy("A").tobytes()) == (b"wxyz", b"abcd")
    assert vars(other) == vars(stock.InferResult(parse(response())))


@pytest.mark.parametrize("odd", [b"x", b"", b"\0", b"a\0\0\0", b"\1\0\0\0b", b"x" * 255, b"x" * 256, b"x" * 1025])
def test_many_short_strings_with_an_odd_one_among_them(odd):
    draw = random.Random(0)
    items = [bytes(draw.choices(range(1, 256), k=draw.randint(1, 40))) for _ in range(500)]
    for place in (0, 250, 500):
        given = [*items[:place], odd, *items[place:]]
        packed = strings.pack(given)
        assert packed == b"".join(len(each).to_bytes(4, "little") + each for each in given)
        assert strings.unpack(memoryview(packed)).tolist() == given
        for damaged in (packed[:-1], packed + b"\1", packed + b"\1\0\0\0"):
            with pytest.raises(ValueError, match="middle of a string"):
                strings.unpack(damaged)


def test_short_strings_are_split_only_where_reading_them_one_by_one_agrees():
    packed = strings.pack([b"ab", b"\1", b"cde", b"\3\3"])
    assert strings._split_short_texts(packed)
    for first in range(len(packed)):
        for second in range(len(packed)):
            for values in ((0, 0), (0, 1), (0, 5), (1, 2)):
                changed = bytearray(packed)
                changed[first], changed[second] = values
                if (split := strings._split_short_texts(bytes(changed))) is not None:
                    assert split == strings._read_each(bytes(changed))


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_the_asyncio_modules_have_our_inputs(kind):
    sync, aio = (importlib.import_module(f"resilient_infer.{kind}{suffix}") for suffix in ("", ".aio"))
    assert aio.InferInput is sync.InferInput


@pytest.fixture
def send():
    """Gives the bytes that reach a server when that module's client sends these inputs."""

    def answer(request, context):
        seen.append(request)
        return [b""]

    def send(module, inputs, **options):
        with module.InferenceServerClient(address) as client:
            client.infer("m", inputs, **options)
        return seen.pop()

    seen = []
    with raw_grpc(ModelInfer=answer) as address:
        yield send


def filled(kind, array):
    made = kind("X", list(array.shape), "UINT8")
    made.set_data_from_numpy(array)
    return made


def replace_message(made):
    made._input = stock.InferInput("Y", [4], "INT8")._get_tensor()


def replace_contents(made):
    made._raw_content = np.arange(4, dtype=np.int16).data[::2]


CHANGES = {
    "none": id,
    "set_shape": lambda made: made.set_shape([2, 2]),
    "through shape": lambda made: made.shape().append(1),
    "through the message": lambda made: made._get_tensor().parameters["k"].SetInParent(),
    "shared memory": lambda made: made.set_shared_memory("region", 4),
    "another message": replace_message,
    "other contents": replace_contents,
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_input_is_sent_as_it_is_after_a_change(send, change):
    theirs, made = (filled(module.InferInput, np.arange(4, dtype=np.uint8)) for module in (stock, ours))
    before, unchanged = send(ours, [made]), copy.deepcopy(filled(ours.InferInput, np.arange(4, dtype=np.uint8)))
    for each in (theirs, made):
        CHANGES[change](each)
    theirs._raw_content = theirs._raw_content and bytes(theirs._raw_content)
    outputs = [stock.InferRequestedOutput("Y", class_count=2)]
    sent, expected = send(ours, [made], outputs=outputs), send(stock, [theirs], outputs=outputs)
    assert parse_request(sent) == parse_request(expected)  # the bytes of a map come in any order
    assert send(ours, [unchanged]) == before


def test_a_subclass_of_an_input_is_asked_for_its_contents(send):
    class Mixin:
        def _get_content(self):
            return b"mine"

    class Own(Mixin, ours.InferInput):
        pass

    assert parse_request(send(ours, [filled(Own, np.zeros(4, np.uint8))])).raw_input_contents == [b"mine"]


@pytest.mark.parametrize("arguments", [("X", [1.5], "FP32"), ("X", [[1]], "FP32"), (1, [1], "FP32"), ("X", 1, "FP32")])
def test_an_input_refuses_what_stocks_refuses(arguments):
    errors = set()
    for module in (stock, ours):
        with pytest.raises(TypeError) as caught:
            module.InferInput(*arguments)
        errors.add(str(caught.value))
    assert len(errors) == 1


def test_an_input_of_the_http_client_is_refused(send):
    for module in (stock, ours):
        with pytest.raises(TypeError):
            send(module, [filled(tritonclient.http.InferInput, np.zeros(4, np.uint8))])


def test_a_large_input_is_held_once_and_can_be_used_again(send, monkeypatch):
    monkeypatch.setattr(_common, "SHARE_FROM", size := 1 << 21)  # the server takes less than 4 MB
    array = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    small = filled(ours.InferInput, array[:3])
    expected = send(stock, [filled(stock.InferInput, each) for each in (array[:3], array, array[:3])])
    tracemalloc.start()
    try:
        large = filled(ours.InferInput, array)
        with ours.InferenceServerClient("127.0.0.1:1") as client:
            arguments = "", None, "", 0, False, False, 0, None, None, None, None, None, None
            inference = client._inference("m", [small, large, small], *arguments)
            request = client._client_stub.ModelInfer.prepare_inference(inference)
            assert tracemalloc.get_traced_memory()[0] < 1.5 * size
    finally:
        tracemalloc.stop()
    assert request.message.body == expected
    assert send(ours, [small, large, small]) == send(stock, [small, large, small]) == expected


def test_the_contents_of_a_large_input_are_bytes_after_it_was_sent(send, monkeypatch):
    monkeypatch.setattr(_common, "SHARE_FROM", size := 1000)
    for read in (lambda made: made._raw_content, lambda made: vars(made)["_raw_content"]):
        send(ours, [made := filled(ours.InferInput, np.ones(size, np.uint8))])
        assert service_pb2.ModelInferRequest(raw_input_contents=[read(made)]).raw_input_contents == [b"\1" * size]


@pytest.mark.parametrize("owner", [None, ours.InferInput, stock.InferInput])
def test_a_getter_that_was_replaced_is_asked(send, monkeypatch, owner):
    made = filled(ours.InferInput, np.zeros(4, np.uint8))
    with monkeypatch.context() as patch:
        patch.setattr(owner or made, "_get_content", lambda *_: b"mine")
        assert parse_request(send(ours, [made])).raw_input_contents == [b"mine"]


def test_an_input_that_is_initialised_again_forgets_its_message():
    made = ours.InferInput("X", [4], "UINT8")
    for name in "YZ":
        made.__init__(name, [2], "INT8")
        assert vars(made) == vars(stock.InferInput(name, [2], "INT8"))


def test_a_dimension_that_can_change_is_not_remembered():
    class Count:
        def __index__(self):
            return self.value

    count = Count()
    for count.value in (2, 3):
        assert ours.InferInput("X", [count], "UINT8").shape() == [count.value]


def test_our_input_can_take_the_place_of_stocks(monkeypatch):
    monkeypatch.setattr(stock, "InferInput", ours.InferInput)
    assert stock.InferInput("never seen before", [1], "UINT8").name() == "never seen before"


def test_the_attributes_of_a_result_can_be_replaced_and_deleted():
    result = object.__new__(ours.InferResult)
    result.__dict__ = dict(vars(decode_result(response())))
    result._pending = []  # as a subclass might
    assert result.as_numpy("A").tobytes() == b"abcd"
    del result._result
    assert not hasattr(result, "_result")


@pytest.mark.parametrize("codec", [V2GrpcCodec, V2HttpCodec])
def test_wide_tables_of_many_lengths_fill_no_memory(codec):
    tracemalloc.start()
    try:
        for rows in range(20):
            codec("v2").infer(Ask("m", "", {f"column {number}": np.zeros(rows) for number in range(500)}))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()
