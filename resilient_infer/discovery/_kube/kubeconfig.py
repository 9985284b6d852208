"""Reads kubeconfig files as kubectl does. Errors name fields and never quote values, which may be secret."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from .access import Access, Identity, Plugin, checked_token, read_file, read_line
from .document import read_document
from .problems import Refusal

T = TypeVar("T")

_PLUGIN_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"
# Renewing it here could use up the refresh token, and kubectl would be logged out unless we rewrote its file.
_OIDC_ADVICE = "This client does not renew an OIDC id-token: any kubectl command renews it, or use an exec plugin"
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a mapping"}


@dataclass(frozen=True, slots=True, repr=False)
class _Section:
    """A mapping in a file, whose paths are relative to that file."""

    fields: dict[str, Any]
    label: str
    file: Path

    def __str__(self) -> str:
        return f"{self.label} in {self.file}" if self.label else f"the kubeconfig {self.file}"

    def get(self, key: str, kind: type[T]) -> T:
        value = self.fields.get(key)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            raise Refusal(f"{self}: {key} must be {_KINDS[kind]}")
        return value

    def text(self, key: str) -> str:
        return self.get(key, str)

    def required(self, key: str) -> str:
        if value := self.text(key):
            return value
        raise Refusal(f"{self} has no {key}")

    def items(self, key: str, kind: type[T]) -> list[T]:
        items = self.get(key, list)
        if not all(isinstance(item, kind) for item in items):
            raise Refusal(f"{self}: each item of {key} must be {_KINDS[kind]}")
        return items

    def section(self, key: str) -> _Section:
        return _Section(self.get(key, dict), f"the {key} of {self.label}", self.file)

    def sections(self, key: str) -> list[_Section]:
        return [_Section(item, f"an item of {key}", self.file) for item in self.items(key, dict)]

    def path(self, key: str) -> Path:
        return Path(os.path.normpath(self.file.parent / self.text(key)))  # to kubectl, ".." does not follow links

    def content(self, key: str) -> bytes:
        """The decoded field `key`-data, or else the contents of the file that `key` names."""
        if data := self.text(f"{key}-data"):
            try:
                return base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise Refusal(f"{self}: {key}-data is not base64") from None
        return read_file(self.path(key), f"the {key} of {self}") if self.text(key) else b""


def read_kubeconfig(paths: Sequence[Path], context_name: str = "") -> Access:
    """The first file to set the current context, or to define a name, wins."""
    files = [_Section(read_document(path), "", path) for path in map(Path.absolute, paths)]
    name = context_name or next(filter(None, (file.text("current-context") for file in files)), "")
    if not name:
        raise Refusal(f"{_describe(files)} has no current-context: choose one with `kubectl config use-context`")
    context = _find(files, "context", name)
    cluster = _find(files, "cluster", context.required("cluster"))
    server, user = cluster.required("server").strip(), _user(files, context, cluster)

    authority, is_insecure = cluster.content("certificate-authority"), cluster.get("insecure-skip-tls-verify", bool)
    if authority and is_insecure:
        raise Refusal(f"{cluster} has both a certificate-authority and insecure-skip-tls-verify")
    if "://" not in server:  # plain HTTP is for `kubectl proxy`, which needs neither a user nor an authority
        server = f"{'https' if user.fields or authority or is_insecure else 'http'}://{server}"
    return Access(
        origin=str(context),
        server=server,
        namespace=context.text("namespace"),
        identity=_identity(user, cluster),
        context=name,
        authority=authority,
        is_insecure=is_insecure,
        server_name=cluster.text("tls-server-name"),
        proxy=cluster.text("proxy-url"),
        headers=_impersonation(user),
        advice=_OIDC_ADVICE if user.get("auth-provider", dict) else "",
    )


def _describe(files: list[_Section]) -> str:
    return "the kubeconfig " + os.pathsep.join(str(file.file) for file in files)


def _look_up(files: list[_Section], kind: str, name: str) -> _Section | None:
    for file in files:
        found = [entry for entry in file.sections(f"{kind}s") if entry.fields.get("name") == name]
        if len(found) > 1:
            raise Refusal(f"{file} defines the {kind} {name!r} more than once")
        if found:
            return _Section(found[0].get(kind, dict), f"the {kind} {name!r}", file.file)
    return None


def _find(files: list[_Section], kind: str, name: str) -> _Section:
    if found := _look_up(files, kind, name):
        return found
    raise Refusal(f"{_describe(files)} has no {kind} named {name!r}")


def _user(files: list[_Section], context: _Section, cluster: _Section) -> _Section:
    """Only TLS carries credentials, so without it the user need not be defined."""
    name = context.text("user")
    if name and cluster.text("server").startswith("https://"):
        return _find(files, "user", name)
    return _look_up(files, "user", name) or _Section({}, "", context.file)


def _identity(user: _Section, cluster: _Section) -> Identity | Plugin:
    token = checked_token(_token(user) or _id_token(user), str(user))
    certificate, key = user.content("client-certificate"), user.content("client-key")
    if certificate and not key:
        raise Refusal(f"{user} has a client-certificate and no client-key")
    if user.text("username") and not token:
        login = f"{user.text('username')}:{user.text('password')}".encode()
        return Identity(base64.b64encode(login).decode(), certificate, key, scheme="Basic")
    if token or certificate:
        return Identity(token, certificate, key)
    if plugin := user.get("exec", dict):
        return _plugin(_Section(plugin, f"the exec plugin of {user.label}", user.file), cluster)
    if user.get("auth-provider", dict):
        provider = user.section("auth-provider")
        if provider.text("name") == "oidc":
            raise Refusal(f"{provider} has no id-token. {_OIDC_ADVICE}")
        raise Refusal(f"{provider} is not oidc, the only one that kubectl still has: use an exec plugin")
    return Identity()


def _token(user: _Section) -> str:
    """Prefers `tokenFile` to `token`, since the file may have been rotated."""
    if user.text("tokenFile"):
        try:
            return read_line(user.path("tokenFile"), f"the tokenFile of {user}")
        except Refusal:
            if not user.text("token"):
                raise
    return user.text("token")


def _id_token(user: _Section) -> str:
    provider = user.section("auth-provider")
    return provider.section("config").text("id-token") if provider.text("name") == "oidc" else ""


def _plugin(plugin: _Section, cluster: _Section) -> Plugin:
    if plugin.text("apiVersion") not in _PLUGIN_VERSIONS:
        raise Refusal(f"{plugin}: apiVersion must be {' or '.join(_PLUGIN_VERSIONS)}")
    if plugin.text("interactiveMode") == "Always":
        raise Refusal(f"{plugin} needs a terminal (interactiveMode: Always), and it would run without one")
    command = plugin.required("command")
    return Plugin(
        api_version=plugin.text("apiVersion"),
        command=str(plugin.path("command")) if os.path.dirname(command) else command,
        args=tuple(plugin.items("args", str)),
        env={entry.required("name"): entry.text("value") for entry in plugin.sections("env")},
        cluster=_cluster_info(cluster) if plugin.get("provideClusterInfo", bool) else None,
        install_hint=plugin.text("installHint").strip(),
    )


def _cluster_info(cluster: _Section) -> dict[str, Any]:
    info = {
        key: cluster.fields.get(key) for key in ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    }
    info["certificate-authority-data"] = base64.b64encode(cluster.content("certificate-authority")).decode()
    for extension in cluster.sections("extensions"):
        if extension.text("name") == _PLUGIN_EXTENSION:
            info["config"] = extension.fields.get("extension")
    return {key: value for key, value in info.items() if value}


def _impersonation(user: _Section) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", user.text("as")), ("Impersonate-Uid", user.text("as-uid"))]
    headers += [("Impersonate-Group", group) for group in user.items("as-groups", str)]
    extra = user.section("as-user-extra")
    for key in extra.fields:
        headers += [(f"Impersonate-Extra-{quote(str(key), safe='')}", value) for value in extra.items(key, str)]
    if any(re.search(r"[\x00-\x1f\x7f]", value) for _, value in headers):
        raise Refusal(f"{user} impersonates a name with a line break, or another character that a header cannot hold")
    return tuple((name, value.strip()) for name, value in headers if value)
