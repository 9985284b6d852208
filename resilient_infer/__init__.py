"""A client for model servers that hides scaling events from its callers.

Replace `import tritonclient.grpc` with `import resilient_infer.grpc`, or use `Client` for any server. For httpx there
is `Transport`, and for OpenAI's SDK `resilient_infer.openai`.
"""

from typing import TYPE_CHECKING

from . import events
from ._cancel import CancelToken
from ._patch import patch
from ._records import Attempt, Outcome, Reason, Replica
from .discovery._failover import Failover
from .discovery._resolver import Resolver
from .errors import InferenceError, SequenceLostError
from .policy import Policy

if TYPE_CHECKING:
    from ._httpx.transports import AsyncTransport, Transport
    from .client import AsyncClient, Client, Outputs, Prediction, Tls
else:

    def __getattr__(name):
        """The native client and the transports bring gRPC and httpx, so they are imported when first used."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name.endswith("Transport"):
            from ._httpx import transports

            return getattr(transports, name)
        from . import client

        return getattr(client, name)


__all__ = [
    "AsyncClient",
    "AsyncTransport",
    "Attempt",
    "CancelToken",
    "Client",
    "Failover",
    "InferenceError",
    "Outcome",
    "Outputs",
    "Policy",
    "Prediction",
    "Reason",
    "Replica",
    "Resolver",
    "SequenceLostError",
    "Tls",
    "Transport",
    "events",
    "patch",
]
