"""What the models of real KServe, MLServer and TorchServe receive, for each datatype, shape and content type."""

import base64
import datetime
import json

import numpy as np
import pandas as pd
import pytest

from resilient_infer import InferenceError, Reason

from ..support import samples, servers
from ..support.samples import NOT_UTF8, TEXT, as_bytes, assert_received

pytestmark = pytest.mark.servers

NOON = datetime.datetime(2024, 5, 17, 12)
CITIES = ["Oslo", "Rome", "Tromsø"]
FRAME = pd.DataFrame(
    {
        "age": [20.5, np.nan, 40],
        "id": [2**63 - 1, 0, -1],
        "adult": [True, False, True],
        "city": CITIES,
        "kind": pd.Categorical(["a", "b", "a"]),
        "visits": pd.array([1, 2, 3], "UInt8"),
    },
    index=[7, 5, 6],
)
DECLARED = {"when": "datetime", "blob": "base64", "grid": "np"}
MLSERVER_SETTINGS = {
    "witness": {},
    **{f"takes_{kind}": {"parameters": {"content_type": kind}} for kind in ("pd", "np", "str")},
    "declares": {
        "parameters": {"content_type": "pd"},
        "inputs": [
            {"name": name, "datatype": "BYTES", "shape": [-1], "parameters": {"content_type": kind}}
            for name, kind in DECLARED.items()
        ],
    },
}


@pytest.fixture(scope="module")
def _witnesses(launch):
    """They start side by side."""
    with (
        launch(servers.KServe, "k", environment={"MODELS": "kserve_witness"}) as (kserve,),
        launch(servers.MLServer, "m") as (mlserver,),
        launch(servers.TorchServe, "t") as (torchserve,),
    ):
        for name, settings in MLSERVER_SETTINGS.items():
            (mlserver.folder / name).mkdir()
            document = {"name": name, "implementation": "mlserver_witness.Witness", **settings}
            (mlserver.folder / name / "model-settings.json").write_text(json.dumps(document))
        yield {each.script: each for each in servers.restore([kserve, mlserver, torchserve])}


@pytest.fixture(params=["v2-grpc", "v2-http"])
def protocol(request):
    return request.param


class Witness:
    def __init__(self, server, native, protocol):
        server.forget()
        self.server, self.client = server, native(server.address_for(protocol), protocol=protocol)

    def __call__(self, inputs, view, content_type=None, model="witness", **options):
        parameters = {"view": view} | ({"content_type": content_type} if content_type else {})
        return self.client.infer(model, inputs, parameters=parameters, timeout=60, **options)

    def refuses(self, words, *args, **options):
        self.server.forget()
        with pytest.raises(ValueError, match=words):
            self(*args, **options)
        assert self.server.seen("started") == []


@pytest.fixture
def kserve(_witnesses, native, protocol):
    return Witness(_witnesses["kserve"], native, protocol)


@pytest.fixture
def mlserver(_witnesses, native, protocol):
    return Witness(_witnesses["mlserver"], native, protocol)


@pytest.fixture
def torchserve(_witnesses, native):
    return Witness(_witnesses["torchserve"], native, "v2-http")


@pytest.fixture(params=["kserve", "mlserver"])
def either(request, _witnesses, native, protocol):
    return Witness(_witnesses[request.param], native, protocol)


def test_numbers(either):
    for _, array in [*samples.numbers(), *samples.floats(np.nan)]:
        assert_received(either({"X": array}, "arrays"), {"X": array})


def test_infinities(either, protocol):
    for _, array in samples.floats(np.inf, -np.inf):
        if (either.server.script, protocol) == ("mlserver", "v2-http"):
            either.refuses("an infinity", {"X": array}, "arrays")
        else:
            assert_received(either({"X": array}, "arrays"), {"X": array})


def test_bfloat16_is_refused(either):
    either.refuses("'X' is BF16", {"X": np.ones(2, pytest.importorskip("ml_dtypes").bfloat16)}, "arrays")


def test_a_dataframe_arrives_as_one(either):
    view = "decoded" if either.server.script == "kserve" else "request"
    for frame in (FRAME, FRAME[:1], FRAME[:0]):
        assert_received(either(frame, view), frame)
    assert_received(either(dict(FRAME), view, "pd"), FRAME)
    for cities in (np.array(CITIES), as_bytes(np.array(CITIES, object))):
        assert_received(either({"city": cities}, view, "pd"), FRAME[["city"]])


def test_kserve_has_the_values_in_the_data_of_each_input(kserve):
    for datatype, array in [*samples.numbers(), *samples.floats(np.nan, np.inf)]:
        if datatype != "FP16":
            assert_received(kserve({"X": array}, "lists"), {"X": array.ravel().tolist()})


def test_a_large_tensor_reaches_kserve_with_or_without_a_content_type(kserve):
    array = np.arange(20_000, dtype=np.float32).reshape(2, 100, 100)
    assert_received(kserve({"X": array}, "decoded"), array)
    assert_received(kserve({"X": array}, "decoded", "np"), array)
    assert_received(kserve(frame := pd.DataFrame({"X": array.ravel()}), "decoded"), frame)


def test_a_tensor_that_would_be_too_large_as_typed_contents_reaches_kserve(kserve):
    array = np.full(1 << 20, -1, np.int8)
    assert np.array_equal(kserve({"X": array}, "", model="async")["OUTPUT0"], array)


def test_kserve_has_strings_in_the_type_of_the_transport(kserve, protocol):
    for array in samples.strings():
        expected = as_bytes(array) if protocol == "v2-grpc" else array
        assert_received(kserve({"X": array}, "arrays"), {"X": expected})
        assert_received(kserve({"X": array}, "lists"), {"X": expected.ravel().tolist()})


def test_kserve_takes_bytes_that_are_not_utf8_only_over_grpc(kserve, protocol):
    if protocol == "v2-grpc":
        assert_received(kserve({"X": NOT_UTF8}, "arrays"), {"X": NOT_UTF8})
        assert kserve({"X": NOT_UTF8}, "", model="async")["OUTPUT0"].tolist() == NOT_UTF8.tolist()
    else:
        kserve.refuses("not UTF-8", {"X": NOT_UTF8}, "arrays")
    kserve.refuses("not UTF-8", {"X": NOT_UTF8[0]}, "decoded", "pd")


def test_kserve_takes_a_column_of_fp16_only_over_http(kserve, protocol):
    frame = pd.DataFrame({"a": [1, 2], "b": np.float16([0.5, 1])})
    if protocol == "v2-grpc":
        kserve.refuses("'b' has FP16", frame, "decoded")
    else:
        assert_received(kserve(frame, "decoded"), frame)


def test_kserve_gets_the_parameters_of_each_input(kserve, protocol):
    given = {"count": np.int8(3), "flag": True, "unit": "m"}
    answer = kserve({"X": [1], "Y": [2]}, "parameters", input_parameters={"Y": given})
    assert_received(answer, {"X": [], "Y": [("count", 3), ("flag", True), ("unit", "m")]})
    fraction = {"input_parameters": {"X": {"scale": 0.5}}}
    if protocol == "v2-grpc":
        kserve.refuses("would lose the parameter 'scale'", {"X": [1]}, "parameters", **fraction)
    else:
        assert_received(kserve({"X": [1]}, "parameters", **fraction), {"X": [("scale", 0.5)]})


def test_mlserver_gets_strings_as_strings(mlserver):
    for array in samples.strings():
        flat = array.ravel().tolist()
        assert_received(mlserver({"X": array}, "inputs", input_parameters={"X": {"content_type": "str"}}), {"X": flat})
        assert_received(mlserver({"X": array}, "request", "str"), flat)
        assert_received(mlserver({"X": array}, "request", model="takes_str"), flat)
    assert_received(mlserver(dict(FRAME), "request", model="takes_pd"), FRAME)
    assert_received(mlserver(FRAME, "frame"), FRAME)


def test_a_codec_that_mlservers_model_chooses_in_its_code_is_not_overridden(mlserver):
    assert_received(mlserver({"X": [base64.b64encode(b"\xff").decode()]}, "base64"), {"X": [b"\xff"]})


def test_mlserver_takes_bytes_that_are_not_utf8_only_over_grpc(mlserver, protocol):
    if protocol == "v2-grpc":
        assert_received(mlserver({"X": NOT_UTF8}, "inputs"), {"X": NOT_UTF8.ravel().tolist()})
        assert_received(mlserver({"X": NOT_UTF8[0]}, "request", "pd"), pd.DataFrame({"X": NOT_UTF8[0]}))
    else:
        mlserver.refuses("not UTF-8", {"X": NOT_UTF8}, "inputs")


@pytest.mark.parametrize("where", ["input", "settings"])
def test_mlserver_decodes_each_input_by_its_content_type(mlserver, where):
    inputs = {"when": [NOON.isoformat()], "blob": [base64.b64encode(b"\xff\0").decode()], "city": ["Oslo"]}
    own = {name: {"content_type": DECLARED[name]} for name in ("when", "blob")}
    options = {"model": "declares"} if where == "settings" else {"input_parameters": own}
    expected = {"when": [NOON], "blob": [b"\xff\0"], "city": ["Oslo"]}
    assert_received(mlserver(inputs, "inputs", "pd", **options), expected)
    assert_received(mlserver(pd.DataFrame(inputs), "request", **options), pd.DataFrame(expected))


def test_the_content_type_of_an_input_overrides_mlservers_settings(mlserver):
    answer = mlserver({"grid": ["a"]}, "inputs", model="declares", input_parameters={"grid": {"content_type": "str"}})
    assert_received(answer, {"grid": ["a"]})


@pytest.mark.parametrize(
    "options",
    [
        {"view": "request", "content_type": "np"},
        {"view": "request", "model": "takes_np"},
        {"view": "inputs", "model": "declares"},
        {"view": "inputs", "input_parameters": {"grid": {"content_type": "np"}}},
    ],
)
def test_mlserver_makes_an_array_of_strings_only_over_http(mlserver, protocol, options):
    def expected(array):
        return array if options["view"] == "request" else {"grid": array}

    numbers, words = np.float32([1, np.nan]), np.array(["", "abcd"])  # which gRPC would turn into b"ab" and b"cd"
    assert_received(mlserver({"grid": numbers}, **options), expected(numbers))
    if protocol == "v2-grpc":
        mlserver.refuses("would cut the strings of input 'grid'", {"grid": words}, **options)
    else:
        assert_received(mlserver({"grid": words}, **options), expected(words))


def test_strings_for_a_model_that_mlserver_lacks_get_its_own_error(mlserver, protocol):
    with pytest.raises(InferenceError, match=r"Model nope .*not found") as caught:
        mlserver({"X": TEXT}, "inputs", model="nope")
    assert caught.value.status() == {"v2-grpc": "StatusCode.NOT_FOUND", "v2-http": "404"}[protocol]
    assert caught.value.reason is Reason.UNKNOWN_MODEL


def test_mlservers_metadata_has_the_content_types(mlserver):
    metadata = mlserver.client.metadata("declares")
    assert metadata["parameters"] == {"content_type": "pd"}
    assert metadata["inputs"] == MLSERVER_SETTINGS["declares"]["inputs"]


def test_torchserves_handler_gets_the_values(torchserve):
    for datatype, array in [*samples.numbers(), *samples.floats(), *(("BYTES", each) for each in samples.strings())]:
        torchserve({"X": array}, "", model="echo", input_parameters={"X": {"unit": "m"}})
        tensor = {"name": "X", "datatype": datatype, "shape": list(array.shape), "parameters": {"unit": "m"}}
        assert torchserve.server.seen("received")[-1] == ascii([tensor | {"data": array.ravel().tolist()}])


@pytest.mark.parametrize(("array", "words"), [([np.nan], "a NaN"), ([np.inf], "an infinity"), (NOT_UTF8, "not UTF-8")])
def test_what_json_cannot_carry_to_torchserve_is_refused(torchserve, array, words):
    torchserve.refuses(words, {"X": array}, "", model="echo")
