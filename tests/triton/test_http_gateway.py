"""What real nginx does as a matter of routine to the HTTP clients of a real Triton."""

import contextlib
import itertools

import numpy as np
import pytest

from resilient_infer import InferenceError, Outcome

from ..support.certificates import Authority
from ..support.http_callers import HTTP_KINDS, ONCE, HttpCallers, megabytes
from ..targets.fronts import nginx, reserved_port

pytestmark = [pytest.mark.triton, pytest.mark.infrastructure]

WAYS = [
    (kind, wire) for kind in HTTP_KINDS for wire in ("plain", "tls", "http2") if "native" in kind or wire != "http2"
]
_sequences = itertools.count(1)


@pytest.fixture(scope="module")
def triton(launch):
    with launch("a", ["running_total", "sleepy"]) as [made]:
        yield made.start().wait_ready()


@pytest.fixture(params=WAYS, ids=" ".join)
def behind(request, triton, tmp_path):
    """Starts nginx with the settings that it is given, and returns a way to call through it."""
    kind, wire = request.param

    def start(settings, **options):
        port, listening = stack.enter_context(reserved_port()), ""
        if wire != "plain":
            authority = Authority(tmp_path, "ours")
            listening = "ssl http2; ssl_certificate {}; ssl_certificate_key {}".format(*authority.issue("127.0.0.1"))
            options |= {"trusted": authority.path} | ({"http2": True} if wire == "http2" else {})
        server = f"listen 127.0.0.1:{port} {listening}; {settings}"
        stack.enter_context(nginx(tmp_path, triton, server, ("127.0.0.1", port)))
        return stack.enter_context(HttpCallers(kind)).new(f"127.0.0.1:{port}", **options)

    with contextlib.ExitStack() as stack:
        yield start


def assert_echoed(infer, size):
    data = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(infer("sleepy", {"DELAY_MS": np.zeros(1, np.float32), "DATA": data})("OUT"), data)


@pytest.mark.parametrize("requests", [1, 3])
def test_a_connection_that_has_had_its_share_of_requests_fails_no_call(behind, requests):
    infer, sequence = behind(f"keepalive_requests {requests};", policy=ONCE), next(_sequences)
    for step in range(8):
        flags = {"sequence_start": step == 0, "sequence_end": step == 7}
        total = infer("running_total", {"INPUT": np.int32([[1]])}, sequence_id=sequence, **flags)("OUTPUT")
        assert total == step + 1
    for size in (2, 200_000) * 3:
        assert_echoed(infer, size)


def test_a_request_that_is_too_large_is_told_so_once(behind):
    infer = behind("client_max_body_size 1m;")
    with pytest.raises(InferenceError, match="413 Request Entity Too Large") as caught:
        infer("sleepy", megabytes(16))
    assert (caught.value.status(), [each.outcome for each in caught.value.attempts]) == ("413", [Outcome.CALLER_ERROR])
    assert_echoed(infer, 2)


def test_a_gateway_that_wants_an_agent(behind):
    assert_echoed(behind('if ($http_user_agent = "") { return 403; }'), 2)


def test_a_gateway_that_compresses_its_error_pages(behind):
    infer = behind("gzip on; location ~ /infer$ { return 403; }")
    with pytest.raises(InferenceError, match="403 Forbidden"):
        infer("sleepy", {}, headers={"Accept-Encoding": "gzip"})
