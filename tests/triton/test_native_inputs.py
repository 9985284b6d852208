"""What a model of real Triton receives from the native client, and which of its replies are errors."""

from functools import partial

import httpx
import numpy as np
import pandas as pd
import pytest

from resilient_infer import InferenceError, Outcome, Reason

from ..support import samples, triton
from ..support.samples import NOT_UTF8, answer_of, as_bytes, assert_received

pytestmark = pytest.mark.triton

# An inference must not depend on the client's being allowed to ask what the server is.
RESTRICTED = ["--grpc-restricted-protocol=metadata:admin=secret"]


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("a", ["witness", "ticker"]) as plain, launch("b", ["witness"], flags=RESTRICTED) as restricted:
        yield triton.restore(plain + restricted)


@pytest.fixture
def server(_servers):
    return triton.restore(_servers[:1])[0]


@pytest.fixture(params=["v2-grpc", "v2-http", "stream", "restricted"])
def witness(request, native, _servers):
    server = _servers[request.param == "restricted"]
    client = native(server.http_address, "v2-http") if request.param == "v2-http" else native(server.address)
    return partial(answer_of, client, "witness", streamed=request.param == "stream")


def test_numbers(witness):
    for datatype, array in [*samples.numbers(), *samples.floats(np.nan, np.inf, -np.inf)]:
        if array.ndim:
            inputs = {f"{datatype}_{array.ndim}": array}
            assert_received(witness(inputs), inputs)


def test_strings(witness):
    for sent, expected in [*((each, as_bytes(each)) for each in samples.strings() if each.ndim), (NOT_UTF8, NOT_UTF8)]:
        assert_received(witness({f"BYTES_{sent.ndim}": sent}), {f"BYTES_{sent.ndim}": expected})


def test_a_scalar_is_not_passed_off_as_a_vector(witness):
    with pytest.raises(InferenceError, match=r"unexpected shape for input 'FP32_1'.* got \[\]"):
        witness({"FP32_1": np.float32(1)})


def test_each_column_of_a_dataframe_is_an_input(witness):
    frame = pd.DataFrame({"BYTES_1": ["a", "ü"], "FP64_1": [np.nan, 1], "INT8_1": pd.array([-1, 2], "Int8")})
    expected = {"BYTES_1": np.array([b"a", "ü".encode()], object), "FP64_1": np.float64([np.nan, 1])}
    answer = witness(frame, input_parameters={"FP64_1": {"unit": "m", "scale": 0.5}})
    assert_received(answer, expected | {"INT8_1": np.int8([-1, 2])})


@pytest.mark.parametrize(("count", "then"), [(2, "end"), (1, "fail")])
def test_an_error_with_status_200_fails_its_attempt(native, server, count, then, request):
    payload = {"COUNT": count, "THEN": f"{then}-{request.node.name}"}
    client = native(server.http_address, "v2-http")
    with pytest.raises(InferenceError) as caught:
        client.predict("ticker", payload, timeout=60)
    error = caught.value
    assert server.seen("started") == [payload["THEN"]]
    assert (error.status(), error.reason) == ("200", Reason.CALLER_ERROR)
    assert [attempt.outcome for attempt in error.attempts] == [Outcome.CALLER_ERROR]
    plain = httpx.post(f"http://{server.http_address}/v2/models/ticker/generate", json=payload, trust_env=False)
    assert plain.json() == {"error": error.message()}


def test_an_output_named_error_is_an_answer(native, server):
    client = native(server.http_address, "v2-http")
    assert client.predict("witness", {}, timeout=60).json()["error"] == "none"
    assert [item.json()["error"] for item in client.stream("witness", {}, timeout=60)] == ["none"]
    assert client.infer("witness", {}, timeout=60)["error"].tolist() == [b"none"]
