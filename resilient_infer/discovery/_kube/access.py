"""Where the API server is, and who we are to it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .problems import Refusal


@dataclass(frozen=True, slots=True, repr=False)
class Identity:
    token: str = ""
    certificate: bytes = b""
    key: bytes = b""
    scheme: str = "Bearer"  # of the token


@dataclass(frozen=True, slots=True, repr=False)
class Plugin:
    """A program that prints an identity."""

    api_version: str
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cluster: dict[str, Any] | None = None  # only for a plugin that sets provideClusterInfo
    install_hint: str = ""


@dataclass(frozen=True, slots=True, repr=False)
class Access:
    origin: str  # for messages
    server: str
    namespace: str  # empty unless a kubeconfig names one
    identity: Identity | Plugin
    context: str = ""  # empty in a pod
    authority: bytes = b""  # empty for the system's
    is_insecure: bool = False
    server_name: str = ""
    proxy: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    advice: str = ""  # for when the server rejects the identity


def read_file(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {what}, {path}: {getattr(error, 'strerror', None) or error}") from None


def read_line(path: Path, what: str) -> str:
    if line := read_file(path, what).decode("utf-8-sig", "replace").strip():
        return line
    raise Refusal(f"{what}, {path}, is empty")


def checked_token(token: str, origin: str) -> str:
    """Refuses a malformed token here, since the HTTP library would quote it in its own error."""
    if re.fullmatch(r"[ -~]*", token := token.strip()):
        return token
    raise Refusal(f"the token of {origin} has a line break, or another character that a header cannot hold")
