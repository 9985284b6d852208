"""Chooses the state machine for a call."""

from __future__ import annotations

from ..policy import Policy
from .call import Call
from .cluster import Cluster
from .direct_call import DirectCall
from .health_check import HealthCheck
from .pinned_calls import PinnedCall, SequenceCall
from .routed_call import RoutedCall
from .terms import CallSpec, Kind


def new_call(cluster: Cluster, spec: CallSpec, policy: Policy, deadline: float) -> Call:
    machine: type[Call] = RoutedCall
    if spec.address is not None:
        machine = DirectCall
    elif spec.kind is Kind.CHECK:
        machine = HealthCheck
    elif spec.sequence is not None:
        machine = SequenceCall
    elif spec.at_home or spec.stream is not None or spec.kind is Kind.STREAM:
        machine = PinnedCall
    return machine(cluster, spec, policy._for_model(spec.model), deadline)
