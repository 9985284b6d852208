"""How the native client is told to use TLS."""

from __future__ import annotations

import os
from dataclasses import dataclass

import httpx

from .._transport.tls import TlsConfig

Path = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files, which are read again for new connections, so that they can be replaced while the process runs."""

    #: The authorities to trust, in place of the usual ones.
    ca: Path | None = None
    #: The client's certificate chain, for mutual TLS.
    certificate: Path | None = None
    #: The private key of that certificate.
    key: Path | None = None
    #: The name that the server's certificate must have, if not the target's.
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("ca", "certificate", "key"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None) or "-----BEGIN" in str(path):
                raise TypeError(f"{name} must be the path of a PEM file")
        if (self.certificate is None) != (self.key is None):
            raise ValueError("certificate and key must be given together")

    def _paths(self) -> tuple[str | None, str | None, str | None]:
        """Absolute, since the process may change its folder before it next connects."""
        ca, key, certificate = (path and os.path.abspath(path) for path in (self.ca, self.key, self.certificate))
        return ca or None, key or None, certificate or None

    def _for_http(self, alpn: tuple[str, ...]) -> TlsConfig:
        ca, key, certificate = self._paths()
        # The usual authorities are httpx's: those that SSL_CERT_FILE or SSL_CERT_DIR names, or else certifi's.
        factory = httpx.create_ssl_context if ca is None else None
        return TlsConfig(authorities=ca, certificate=certificate, key=key, alpn=alpn, factory=factory)
