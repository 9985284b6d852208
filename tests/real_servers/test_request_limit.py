"""Real TorchServe answers a request that is too large by its head, and hangs up."""

import pytest

from resilient_infer import InferenceError, Outcome

from ..support.http_callers import megabytes
from ..support.servers import TorchServe

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def front_end(launch):
    """No worker has to be up for this."""
    with launch(TorchServe, "a") as [made]:
        yield made.start(held=True).wait_listening().http_address


def test_a_request_that_is_too_large_is_told_so_once(front_end, http_callers):
    with pytest.raises(InferenceError) as caught:
        http_callers.new(front_end)("echo", megabytes(8))
    assert (caught.value.status(), [each.outcome for each in caught.value.attempts]) == ("413", [Outcome.CALLER_ERROR])
