"""Chooses the state machine for a call. One that Triton's state cannot affect is left to the core alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..._core.call import Call
from ..._core.endpoints import Candidate
from ..._core.health_check import HealthCheck
from ..._core.resuming import ResumableCall
from ..._core.routed_call import RoutedCall
from ..._core.terms import CallSpec, Kind
from ...policy import Policy
from .calls import DirectCall, TritonCall
from .sequences import SequenceCall
from .state import TritonState
from .terms import TritonSpec


def new_call(state: TritonState, spec: CallSpec, policy: Policy, deadline: float, now: float) -> Call:
    cluster = state.cluster
    if policy.models:
        policy = policy._for_model(spec.model)
    if not isinstance(spec, TritonSpec):
        if spec.kind is Kind.CHECK:
            return (_DedicatedCheck if state.is_ours(spec.model) else HealthCheck)(cluster, spec, policy, deadline, now)
        if not state.entries and spec.kind is not Kind.CONTROL:
            return (ResumableCall if spec.kind is Kind.GENERATE else RoutedCall)(cluster, spec, policy, deadline, now)
        spec = TritonSpec.of(spec)
    if spec.address is not None:
        return DirectCall(cluster, spec, policy, deadline, now)
    if spec.sequence is not None or spec.uses_shared_memory:
        spec = replace(spec, idempotent=False)  # a second run would change the state, or write the memory, twice
    return (TritonCall if spec.sequence is None else SequenceCall)(state, spec, policy, deadline, now)


class _DedicatedCheck(HealthCheck):
    """Asks about a model that this process has loaded, which only the server that it was loaded on has."""

    def _candidates(self) -> Sequence[Candidate]:
        dedicated = self.cluster.membership.dedicated
        return super()._candidates() if dedicated is None else [dedicated.candidate(self.model)]
