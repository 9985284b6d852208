"""What the decoders raise. `_failures` turns these into the errors that callers see."""

from __future__ import annotations


class Malformed(Exception):
    """A reply that cannot be trusted. The message completes "the reply cannot be used: ..."."""


class NoData(Malformed):
    """A reply describes an output without holding its contents, as it does for one in shared memory."""
