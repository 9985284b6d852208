"""Opens a tunnel through a proxy, without I/O: with CONNECT (RFC 9110, section 9.3.6) or SOCKS5 (RFC 1928 and 1929)."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Iterator

from .base import Reply
from .http1 import Http1Exchange
from .http_exchange import Exchange, Request
from .http_reply import ReplyBuilder
from .http_terms import HttpSettings, Proxy, split_address

_VERSION, _LOGIN_VERSION, _CONNECT, _SUCCESS = 5, 1, 1, 0
_NO_LOGIN, _PASSWORD = 0, 2
_IPV4, _NAME, _IPV6 = 1, 3, 4
_SOCKS_FAILURES = {
    2: "its rules do not allow the connection",
    3: "the network is unreachable",
    4: "the host is unreachable",
    5: "the connection was refused",
}


class ProxyRefusal(ConnectionError):
    def __init__(self, why: str, status: str = "") -> None:
        super().__init__(f"the proxy refused: {why}")
        self.status = status


def open_tunnel(proxy: Proxy, address: str, scratch: memoryview) -> Iterator[Exchange]:
    """Each exchange must have ended before the next is taken. Raises `ProxyRefusal`."""
    if proxy.is_socks:
        yield from _through_socks(proxy.login, *split_address(address), scratch)
        return
    reply = ReplyBuilder(HttpSettings())
    yield Http1Exchange(Request("CONNECT", address, [("Host", address.encode()), *proxy.headers]), reply, scratch)
    if not reply.status.startswith(("OK", "2")):
        raise ProxyRefusal(f"status {reply.status}", reply.status)


def _through_socks(login: tuple[bytes, bytes] | None, host: str, port: int, scratch: memoryview) -> Iterator[Exchange]:
    method = _NO_LOGIN if login is None else _PASSWORD
    yield (step := _SocksStep(bytes([_VERSION, 1, method]), scratch))
    if step.answer != bytes([_VERSION, method]):
        raise ProxyRefusal("it wants another way to log in, or does not speak SOCKS5")
    if login is not None:
        yield (step := _SocksStep(bytes([_LOGIN_VERSION]) + b"".join(map(_counted, login)), scratch))
        if step.answer[1] != _SUCCESS:
            raise ProxyRefusal("the user or the password is wrong")
    request = bytes([_VERSION, _CONNECT, 0]) + _socks_address(host) + port.to_bytes(2, "big")
    yield (step := _SocksStep(request, scratch, _is_whole_verdict))
    if (code := step.answer[1]) != _SUCCESS:
        raise ProxyRefusal(_SOCKS_FAILURES.get(code, f"SOCKS5 error {code}"))


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise ValueError("SOCKS5 takes a host, a user and a password of at most 255 bytes")
    return bytes([len(data)]) + data


def _socks_address(host: str) -> bytes:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return bytes([_NAME]) + _counted(host.encode("idna"))
    return bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed


def _is_whole_verdict(answer: bytes) -> bool:
    """It has a version, a code, a spare byte and a kind of address, and then an address of that kind and a port."""
    if len(answer) < 5:
        return len(answer) > 1 and answer[1] != _SUCCESS
    return len(answer) >= 4 + {_IPV4: 4, _IPV6: 16}.get(answer[3], 1 + answer[4]) + 2


class _SocksStep:
    has_more, is_reusable = False, True

    def __init__(
        self, message: bytes, scratch: memoryview, is_whole: Callable[[bytes], bool] = lambda answer: len(answer) > 1
    ) -> None:
        self.buffer, self.answer = scratch, b""
        self._unsent, self._is_whole = message, is_whole

    def outgoing(self) -> bytes:
        message, self._unsent = self._unsent, b""
        return message

    def received(self, count: int) -> Reply | None:
        if not count:
            raise ProxyRefusal("it closed the connection")
        self.answer += self.buffer[:count]
        return Reply("OK") if self._is_whole(self.answer) else None
