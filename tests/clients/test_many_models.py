"""What one model learns of a bad replica serves the others."""

import pytest

from resilient_infer import Policy
from resilient_infer.events import Resent
from resilient_infer.testing import Fleet

from ..support.clients import Clients
from ..support.waiting import PATIENCE

MODELS = [f"m{number}" for number in range(300)]
MOST_RETRIES = 20  # a third of the models would each need one to find out for themselves


@pytest.mark.parametrize("failure", ["dead worker", "model error"])
def test_many_models_share_what_is_learnt_of_one_bad_replica(events, failure):
    with Fleet(3, models=dict.fromkeys(MODELS, lambda inputs: inputs)) as fleet, Clients("grpc") as clients:
        client = clients.new(fleet, PATIENCE, policy=Policy(hedging=False))
        for model in MODELS:
            clients.echo(client, model)
        fleet[0].fail(failure)
        for model in MODELS:
            clients.echo(client, model)
            assert sum(isinstance(event, Resent) for event in events) <= MOST_RETRIES
