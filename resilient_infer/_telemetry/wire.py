"""An attempt as the semantic conventions for gRPC and HTTP describe it."""

from __future__ import annotations

import functools
import ipaddress
import re
from typing import Any

from .._protocols.base import ANY_STATUS
from .._protocols.messages import V2_SERVICE
from .._transport.base import Reply
from .._transport.http_terms import HttpMessage, default_port, host_of, socket_path, split_address, status_code
from . import names

_HOST_AND_PORT = re.compile(r"(?P<host>\[.+\]|[^:/]+)(?::(?P<port>\d+))?")


def is_http(message: object) -> bool:
    return isinstance(message, HttpMessage)


def describe_request(
    http: Any, authority: str | None, address: str, message: Any, resends: int
) -> tuple[str, dict[str, Any]]:
    """A span's name and attributes. `http` is the transport, which matters only for a message of HTTP."""
    attributes = _server(authority or address)
    if not is_http(message):
        # The messages of a stream are bare bytes, which name no method.
        method = getattr(message, "method", V2_SERVICE + "ModelStreamInfer").lstrip("/")
        return method, attributes | _peer(address) | {names.RPC_SYSTEM: "grpc", names.RPC_METHOD: method}
    if socket_path(address) is None:
        attributes.setdefault(names.SERVER_PORT, default_port(has_tls=http.tls is not None))
    if not http.is_proxied:
        attributes |= _peer(address)
    path = message.path.partition("?")[0]  # a query may hold a secret
    scheme = "https" if http.tls else "http"
    attributes[names.URL] = f"{scheme}://{host_of(address, http.settings)}{http.settings.base_path}/{path}"
    attributes[names.HTTP_METHOD] = message.method
    if resends:
        attributes[names.HTTP_RESENDS] = resends
    return message.method, attributes


def status_of(reply: Reply | None, *, is_http: bool) -> dict[str, Any]:
    """Empty if the attempt ended without one."""
    if reply is None or reply.status in ("", ANY_STATUS):
        return {}
    if not is_http:
        return {names.RPC_STATUS: reply.status, names.FORMER_RPC_STATUS: reply.status}
    code = status_code(reply)
    return {names.HTTP_STATUS: int(code)} if code and not reply.is_unsent else {}


def error_type(reply: Reply | None, *, is_http: bool) -> str | None:
    """The status, if that is what shows the error."""
    return reply.status if reply and reply.status != "OK" and status_of(reply, is_http=is_http) else None


def _server(name: str) -> dict[str, Any]:
    """The server as the caller named it. A target that only gRPC can resolve is given whole."""
    if (path := socket_path(name)) is not None:
        return {names.SERVER_ADDRESS: path.replace("\0", "@")}
    # In dns://resolver/name, the first part is the DNS server.
    if name.startswith("dns://"):
        name = name.rpartition("/")[2]
    place = _HOST_AND_PORT.fullmatch(name)
    if place is None:
        return {names.SERVER_ADDRESS: name}
    port = {names.SERVER_PORT: int(place["port"])} if place["port"] else {}
    return {names.SERVER_ADDRESS: place["host"].strip("[]"), **port}


def _peer(address: str) -> dict[str, Any]:
    """The other end of the socket. That is unknown if it is left to the transport to resolve a name."""
    if socket_path(address) is not None:
        return {names.PEER_ADDRESS: _server(address)[names.SERVER_ADDRESS]}
    try:
        host, port = split_address(address)
        return {names.PEER_ADDRESS: _ip_address(host), names.PEER_PORT: port}
    except ValueError:
        return {}


@functools.lru_cache(1024)
def _ip_address(host: str) -> str:
    return str(ipaddress.ip_address(host))
