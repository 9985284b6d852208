"""Turns the EndpointSlices of a service into a listing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..._core.terms import Listing
from .._dns import join_address
from .problems import Refusal

# A pod with an address of several kinds counts once. Triton listens on IPv4 by default.
_FAMILIES = ("IPv4", "IPv6", "FQDN")


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    family: int  # an index into _FAMILIES
    pod: str  # empty if the slice does not say
    is_ready: bool
    is_serving: bool
    is_terminating: bool


@dataclass(frozen=True, slots=True)
class Slice:
    ports: dict[str, int | None]  # by name, which may be empty. None stands for every port
    endpoints: tuple[Endpoint, ...]


def read_slice(item: dict[str, Any]) -> Slice:
    """The API server fills in no defaults, and writes an empty list as null."""
    ports = {
        port.get("name") or "": port.get("port")
        for port in item.get("ports") or ()
        if (port.get("protocol") or "TCP") == "TCP"
    }
    if item.get("addressType") not in _FAMILIES or (item.get("ports") and not ports):
        return Slice({}, ())
    family = _FAMILIES.index(item["addressType"])
    entries = [entry for entry in item.get("endpoints") or () if entry.get("addresses")]
    return Slice(ports, tuple(_read_endpoint(entry, family) for entry in entries))


def _read_endpoint(entry: dict[str, Any], family: int) -> Endpoint:
    conditions, reference = entry.get("conditions") or {}, entry.get("targetRef") or {}
    pod = reference.get("uid") or (reference.get("name") and f"{reference.get('namespace')}/{reference['name']}")
    return Endpoint(
        host=entry["addresses"][0],  # any others lead to the same pod
        family=family,
        pod=pod or "",
        is_ready=conditions.get("ready") is not False,
        is_serving=conditions.get("serving") is not False,
        is_terminating=conditions.get("terminating") is True,
    )


def merge(slices: Iterable[Slice], port: int | str | None, service: str) -> Listing:
    """`service` is for messages. Raises `Refusal` if `port` does not pick one of the service's ports."""
    slices = list(slices)
    if not slices:
        return Listing((), problem=f"{service} has no EndpointSlices: check its name, unless it is scaled to zero")
    # Kubernetes takes the ports off a slice that has no endpoints, so such a slice says nothing about them.
    filled = [each for each in slices if each.endpoints]
    if not filled:
        return Listing((), problem=f"{service} has no endpoints: it is scaled to zero, or its selector matches no pod")

    pods: dict[str, list[tuple[str, Endpoint]]] = defaultdict(list)
    for each, number in zip(filled, _choose_ports(filled, port, service), strict=True):
        if number is not None:
            for endpoint in each.endpoints:
                address = join_address(endpoint.host, number)
                pods[endpoint.pod or address].append((address, endpoint))

    staying: set[str] = set()
    leaving: set[str] = set()
    for entries in pods.values():
        # Slices disagree while a pod moves between them. A pod that has begun to terminate never stops doing so.
        if terminating := [entry for entry in entries if entry[1].is_terminating]:
            leaving |= _of_one_family([entry for entry in terminating if entry[1].is_serving])
        else:
            staying |= _of_one_family([entry for entry in entries if entry[1].is_ready])
    problem = "" if staying else f"{service} has no ready endpoint, of {len(pods)} in all"
    # A new pod can have the address of one that is still listed as terminating.
    return Listing(tuple(sorted(staying)), tuple(sorted(leaving - staying)), problem)


def _of_one_family(entries: list[tuple[str, Endpoint]]) -> set[str]:
    best = min((endpoint.family for _, endpoint in entries), default=0)
    return {address for address, endpoint in entries if endpoint.family == best}


def _choose_ports(slices: list[Slice], wanted: int | str | None, service: str) -> list[int | None]:
    """For each slice, the port to dial, or None if it lacks the one that is wanted."""
    names = {name for each in slices for name in each.ports}
    if isinstance(wanted, str):
        chosen = [each.ports.get(wanted) for each in slices]
    elif wanted is not None and any(wanted in each.ports.values() for each in slices):
        chosen = [wanted if _is_open(each) or wanted in each.ports.values() else None for each in slices]
    else:
        # A number that no pod lists is likely the Service's own, which is unambiguous if there is only one port.
        only = names.pop() if len(names) == 1 else None
        chosen = [wanted if _is_open(each) else None if only is None else each.ports[only] for each in slices]
    if any(chosen):
        return chosen

    ports = sorted({(number, name) for each in slices for name, number in each.ports.items() if number})
    if not ports:
        raise Refusal(f"{service} lists no port numbers, so the target must end in the number of the pods' port")
    listed = ", ".join(f"{name} ({number})" if name else str(number) for number, name in ports)
    if wanted is None:
        raise Refusal(f"{service} has several ports, so the target must end in one of them: {listed}")
    hint = ". A number means the pods' port, not the Service's" if isinstance(wanted, int) else ""
    raise Refusal(f"{service} has no port {wanted!r}. Its pods have: {listed}{hint}")


def _is_open(each: Slice) -> bool:
    """Whether the slice leaves the choice of port to the client."""
    return not each.ports or None in each.ports.values()
