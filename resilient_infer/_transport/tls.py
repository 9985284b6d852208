"""Builds every TLS context of the package, and follows certificate files that may be replaced at any time.

Each client only translates its own arguments into a `TlsConfig`.
"""

from __future__ import annotations

import logging
import re
import ssl
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

# Building a context takes up to 50 ms, too long for code that makes a client for each request. This many are kept.
MAX_CONFIGS = 64

_log = logging.getLogger("resilient_infer")


@dataclass(frozen=True, kw_only=True)
class TlsConfig:
    """Authorities, certificates and keys are in PEM format: a string is the path of a file, and bytes are the data."""

    authorities: str | bytes | None = None
    trusts_system: bool = False  # also the authorities of the operating system
    verifies: bool = True
    certificate: str | bytes | None = None
    key: str | bytes | None = field(default=None, repr=False)  # if it is not with the certificate
    may_prompt: bool = False  # at the terminal, for the password of an encrypted key
    alpn: tuple[str, ...] = ()
    ciphers: str | None = None
    attributes: tuple[tuple[str, Any], ...] = ()  # to set on the context, by name
    # Makes the context to start from, in place of a bare one. If it takes `cafile`, as `ssl.create_default_context`
    # does, it is left to load a file of authorities.
    factory: Callable[..., ssl.SSLContext] | None = None

    @property
    def paths(self) -> list[str]:
        return [each for each in (self.authorities, self.certificate, self.key) if each and isinstance(each, str)]


class BadAuthorities(ssl.SSLError):
    """As opposed to a bad client certificate."""


def build_context(config: TlsConfig) -> ssl.SSLContext:
    """Raises `OSError`, which names the file."""
    source = config.authorities if isinstance(config.authorities, str) else "the data"
    with _explained(BadAuthorities, f"{source} holds no certificates in PEM format"):
        context = _trusting(config)
    if config.trusts_system:
        context.load_default_certs()
    if not config.verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if config.ciphers is not None:  # before the key, since it can lower the bar for that
        context.set_ciphers(config.ciphers)
    if config.certificate is not None:
        _load_identity(context, config.certificate, config.key, None if config.may_prompt else "")
    if config.alpn:
        context.set_alpn_protocols(config.alpn)
    for name, value in config.attributes:
        setattr(context, name, value)
    return context


def _trusting(config: TlsConfig) -> ssl.SSLContext:
    authorities, factory = config.authorities, config.factory
    if factory is not None and not isinstance(authorities, bytes):
        with suppress(TypeError):
            return factory(cafile=authorities)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if factory is None else factory()
    if isinstance(authorities, bytes):
        # Comments need not be ASCII. The line end spares data with nothing else from raising another kind of error.
        context.load_verify_locations(cadata=authorities.decode("ascii", "ignore") + "\n")
    elif authorities is not None:
        context.load_verify_locations(cafile=authorities)
    return context


def _load_identity(
    context: ssl.SSLContext, certificate: str | bytes, key: str | bytes | None, password: str | None
) -> None:
    if isinstance(certificate, str):
        files = certificate if key is None else f"{certificate} and {key!s}"
        with _explained(ssl.SSLError, f"{files} must hold a certificate and its own key, in PEM format"):
            context.load_cert_chain(certificate, key, password)
        return
    with tempfile.TemporaryDirectory() as private:  # the ssl module loads keys only from files
        path = Path(private, "client.pem")
        path.write_bytes(certificate + b"\n" + cast(bytes, key or b""))
        context.load_cert_chain(path, password=password)


@contextmanager
def _explained(kind: type[ssl.SSLError], problem: str) -> Iterator[None]:
    """OpenSSL's own words do not name the file."""
    try:
        yield
    except ssl.SSLError as error:
        raise kind(error.errno, f"{problem}: {error}") from None


class Rotating(Generic[T]):
    """Call it for each new connection. It gives what `build` makes of the files as they are now.

    A key and its certificate are not replaced in one step. While they cannot be used, the last good result stands.
    """

    def __init__(self, paths: Iterable[str], build: Callable[[], T]) -> None:
        self._paths = list(paths)
        self._build = build
        self._refused: object = None
        self._current = self._read(), build()  # one attribute, so that threads need no lock

    def __call__(self) -> T:
        known, built = self._current
        contents = []
        try:
            contents = self._read()
            if contents in (known, self._refused):
                return built
            fresh = self._build()
            if self._read() != contents:  # `build` may have seen some of each
                return built
        except (OSError, ValueError) as error:
            if contents != self._refused:
                _log.warning("keeping the certificates that were read earlier: %s", error)
            self._refused = contents
            return built
        self._current, self._refused = (contents, fresh), None
        return fresh

    def _read(self) -> list[bytes]:
        return [Path(path).read_bytes() for path in self._paths]


def follow(config: TlsConfig, build: Callable[[TlsConfig], T]) -> Rotating[T]:
    """`build` is `build_context`, or a function that calls it. Equal arguments share one result."""
    return _follow(config, build)


@lru_cache(MAX_CONFIGS)
def _follow(config: TlsConfig, build: Callable[[TlsConfig], Any]) -> Rotating[Any]:
    return Rotating(config.paths, partial(build, config))


def name_of(authority: str) -> str:
    """The server name for `host` or `host:port`."""
    return re.sub(r":\d+$", "", authority).strip("[]")
