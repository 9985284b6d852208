"""A newcomer's first mistakes, and managing models from the native client."""

import numpy as np
import pytest

from resilient_infer import InferenceError, Policy, Reason

from ..support.plain import V2
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

PATIENT = Policy(timeout=PATIENCE)  # so that a mistake which is waited out fails as DEADLINE
ARRAYS = {"INPUT0": np.zeros((1, 16), np.int32), "INPUT1": np.zeros((1, 16), np.int32)}


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["simple"]) as made:
        yield made


def url(replicas, *, http):
    return ",".join(each.http_address if http else each.address for each in replicas)


def failure_of(call, *args, **options):
    with pytest.raises(InferenceError) as raised:
        call(*args, **options)
    return raised.value


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("protocol", "advised"), [("v2-grpc", "v2-http"), ("v2-http", "v2-grpc")])
def test_the_other_wire(replicas, native, count, protocol, advised):
    client = native(url(replicas[:count], http=protocol == "v2-grpc"), protocol, policy=PATIENT)
    for _ in range(3):
        for error in (failure_of(client.infer, "simple", ARRAYS), failure_of(client.is_ready)):
            assert error.reason is Reason.CALLER_ERROR and f"protocol={advised!r}" in str(error)


def test_the_other_wire_in_a_drop_in(replicas, clients):
    client = clients.new(url(replicas, http=not clients.is_http), policy=PATIENT)
    error = failure_of(client.infer, "simple", clients.inputs(**ARRAYS))
    assert error.reason is Reason.CALLER_ERROR and "speaks" not in str(error)
    assert f"resilient_infer.{'grpc' if clients.is_http else 'http'}" in error.account()


def test_the_other_wire_in_a_transport(replicas, http):
    with pytest.raises(Exception, match="speaks gRPC, and this client HTTP"):
        http(replicas[0].address).get("/v2")


@pytest.mark.parametrize("protocol", V2)
def test_an_unknown_model_and_a_list_of_floats(replicas, native, protocol):
    client = native(url(replicas, http=protocol == "v2-http"), protocol)
    error = failure_of(client.infer, "simpel", ARRAYS)
    assert error.reason is Reason.UNKNOWN_MODEL and str(error).endswith("has loaded 'simple'.")
    error = failure_of(client.infer, "simple", ARRAYS | {"INPUT1": [[0.5] * 16]})
    assert "Python's floats are FP64. Give 'INPUT1' as numpy.asarray(values, dtype=numpy.int32)" in str(error)


def test_an_unknown_model_in_a_drop_in(replicas, clients):
    error = failure_of(clients.new(replicas).infer, "simpel", clients.inputs(**ARRAYS))
    with pytest.raises(Exception, match="simpel") as stocks:
        clients.stock(replicas[:1]).infer("simpel", clients.inputs(**ARRAYS))
    assert (error.message(), str(error)) == (stocks.value.message(), str(stocks.value))
    assert "has loaded 'simple'" in error.account() and error.__notes__ == [error.account()]


@pytest.mark.parametrize("protocol", V2)
def test_managing_models(replicas, native, protocol):
    client = native(url(replicas, http=protocol == "v2-http"), protocol, policy=PATIENT)
    singles = [native(each.http_address, "v2-http") for each in replicas]
    config = client.model_config("simple")
    assert config == singles[0].model_config("simple", version=1)
    assert failure_of(client.unload_model, "simple").reason is Reason.NOT_ALLOWED
    client.load_model("every_type" if native.is_async else "gather")
    [added] = set(client.list_models()) - {"simple"}
    assert [each.list_models() for each in singles] == [[added, "simple"]] * 2
    client.unload_model(added)
    wait_until(lambda: client.list_models() == ["simple"], "it is unloaded")
    if not native.is_async:
        client.load_model("simple", parameters={"config": config | {"parameters": {"by": {"string_value": protocol}}}})
        assert [each.model_config("simple")["parameters"]["by"]["string_value"] for each in singles] == [protocol] * 2
