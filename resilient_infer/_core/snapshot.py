"""What users are shown of a cluster: one entry for each address, however many lanes lead there."""

from __future__ import annotations

from math import inf

from .._records import Replica
from .roster import Roster
from .state import Node, Standing


def snapshot(roster: Roster, now: float) -> tuple[Replica, ...]:
    by_address: dict[str, list[Node]] = {address: [] for address in (*roster.addresses, *roster.leaving)}
    for node in roster.nodes.values():
        if node.address in by_address and (node.is_member or node.is_listed or node.attempts):
            by_address[node.address].append(node)
    return tuple(_describe(address, nodes, address in roster.leaving, now) for address, nodes in by_address.items())


def _describe(address: str, nodes: list[Node], is_leaving: bool, now: float) -> Replica:
    in_flight = sum(len(node.attempts) for node in nodes)
    if is_leaving or not nodes:
        return Replica(address, "out" if is_leaving else "up", "it is leaving" * is_leaving, in_flight, None, {})
    latest = max(nodes, key=lambda node: max(node.replied_at, node.health.since if node.health.trouble else -inf))
    latency = latest.latency or next((node.latency for node in nodes if node.latency), None)
    models_out = {
        each.model.label: each.health.why for node in nodes for each in node.ailing if not _is_outdated(each, nodes)
    }
    return Replica(address, latest.health.state(now), latest.health.why, in_flight, latency, models_out)


def _is_outdated(ailing: Standing, nodes: list[Node]) -> bool:
    """Whether the model has answered on another lane since."""
    others = (node.standings.get(ailing.model) for node in nodes if node is not ailing.node)
    return any(other is not None and other.replied_at > ailing.health.since for other in others)
