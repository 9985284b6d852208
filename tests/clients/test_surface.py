"""Every public name of tritonclient is here, with the same signature. So is every private one that we use."""

import importlib
import inspect
import subprocess
import sys
import types

import pytest
import tritonclient.grpc
import tritonclient.utils

import resilient_infer.grpc
from resilient_infer import InferenceError

from ..support.clients import KINDS

MODULES = [*KINDS, *(f"{kind}.auth" for kind in KINDS), "utils", "utils.shared_memory"]
# Releases before 2.62 lack this last argument.
NEWER = {"max_response_size"}


def both(name):
    return importlib.import_module(f"tritonclient.{name}"), importlib.import_module(f"resilient_infer.{name}")


def public_names(module):
    """Without what it merely imported from other packages."""
    for name, value in vars(module).items():
        origin = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "tritonclient")
        if not name.startswith("_") and origin.startswith("tritonclient") and name != "aio":
            yield name


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def assert_same_signature(stock, ours):
    expected, actual = parameters(stock), parameters(ours)
    assert actual[: len(expected)] == expected, ours
    for name, kind, default in actual[len(expected) :]:
        assert (kind is inspect.Parameter.KEYWORD_ONLY or name in NEWER) and default is not inspect.Parameter.empty
    assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(stock), ours


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_and_signature(name):
    stock, ours = both(name)
    names = set(public_names(stock)) - {"shared_memory", "cuda_shared_memory", "auth"}
    assert names
    assert sorted(getattr(ours, "__all__", [])) == sorted(getattr(stock, "__all__", getattr(ours, "__all__", [])))
    for each in names:
        original, replacement = getattr(stock, each), getattr(ours, each)
        if replacement is original:
            continue
        assert issubclass(replacement, original), each
        for method, function in inspect.getmembers(original, inspect.isfunction):
            if method == "__init__" or not method.startswith("_"):
                assert_same_signature(function, getattr(replacement, method))


def test_the_asyncio_grpc_module_has_auth_without_an_import():
    code = "import resilient_infer.grpc.aio as aio; aio.auth.BasicAuth('a', 'b')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["model_config_pb2", "service_pb2", "service_pb2_grpc"])
def test_the_generated_modules_can_be_imported_by_their_paths(name):
    stock, ours = both(f"grpc.{name}")
    assert ours is stock


def test_cuda_shared_memory_is_there_whenever_stocks_is():
    def attempt(package):
        try:
            return set(public_names(importlib.import_module(f"{package}.utils.cuda_shared_memory")))
        except (RuntimeError, ImportError) as error:
            return type(error), str(error)

    assert attempt("resilient_infer") == attempt("tritonclient")


def test_isinstance_holds(fleet, clients):
    stock, client = clients.stock_module, clients.new(fleet)
    assert isinstance(getattr(client, "client", client), stock.InferenceServerClient)
    inputs = [module.InferInput("X", [1], "INT32") for module in (stock, clients.module)]
    assert all(isinstance(each, module.InferInput) for each in inputs for module in (stock, clients.module))
    assert not any(isinstance(each, type("Special", (clients.module.InferInput,), {})) for each in inputs)
    result = clients.echo(client)
    assert isinstance(result, stock.InferResult)
    assert isinstance(result, clients.module.InferResult)
    with pytest.raises(tritonclient.utils.InferenceServerException) as caught:
        client.get_model_metadata("nope")
    assert isinstance(caught.value, InferenceError)
    assert len(caught.value.attempts) == 3


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        ("_client", "InferenceServerClientBase", []),
        ("_request", "Request", ["headers"]),
        ("grpc._client", "CallContext", ["grpc_future"]),
        ("grpc._infer_stream", "_InferStream", ["callback", "verbose"]),
        ("grpc._utils", "_grpc_compression_type", ["algorithm_str"]),
        ("grpc._utils", "get_cancelled_error", ["msg"]),
        ("grpc._utils", "get_error_grpc", ["rpc_error"]),
        (
            "grpc._utils",
            "_get_inference_request",
            "model_name inputs model_version request_id outputs sequence_id sequence_start sequence_end priority "
            "timeout parameters",
        ),
        ("http._utils", "_get_error", ["response"]),
        ("http._utils", "_get_query_string", ["query_params"]),
    ],
)
def test_private_functions_that_we_call(module, name, arguments):
    function = getattr(importlib.import_module(f"tritonclient.{module}"), name)
    assert list(inspect.signature(function).parameters) == (
        arguments.split() if isinstance(arguments, str) else arguments
    )


@pytest.mark.parametrize(
    ("module", "owner", "names"),
    [
        ("grpc", "InferenceServerClient", "_client_stub _channel _stream _get_metadata _verbose"),
        ("grpc.aio", "InferenceServerClient", "_client_stub _channel _get_metadata _verbose _grpc_call"),
        ("grpc", "InferResult", "_result"),
        ("grpc._infer_stream", "_InferStream", "_request_queue _handler _active _response_iterator _callback"),
        ("http", "InferenceServerClient", "_get( _post( _validate_headers( _verbose"),
        ("http.aio", "InferenceServerClient", "_get( _post( _validate_headers( _verbose"),
        ("http", "InferAsyncRequest", "_greenlet"),
        ("grpc", "InferInput", "_get_tensor( _get_content( _input _raw_content"),
        ("http", "InferInput", "_get_tensor( _get_binary_data( _datatype _shape _parameters _data _raw_data"),
        ("http", "InferResult", "_result _buffer _output_name_to_buffer_map"),
        ("http", "InferRequestedOutput", "_get_tensor("),
        ("_client", "InferenceServerClientBase", "_plugin"),
        ("utils", "InferenceServerException", "_msg"),
    ],
)
def test_private_members_that_we_rely_on(module, owner, names):
    source = inspect.getsource(getattr(importlib.import_module(f"tritonclient.{module}"), owner))
    assert [name for name in names.split() if f"self.{name}" not in source and f"def {name}" not in source] == []


def test_our_own_public_surface():
    assert set(resilient_infer.__all__) == {
        *("Attempt", "InferenceError", "Outcome", "Policy", "Reason", "Replica", "SequenceLostError"),
        *("AsyncClient", "Client", "Outputs", "Prediction", "Tls", "AsyncTransport", "Transport"),
        *("CancelToken", "Failover", "Resolver", "events", "patch"),
    }
