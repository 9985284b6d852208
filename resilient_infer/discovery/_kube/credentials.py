"""Finds the credentials for each connection, so that rotated ones take effect."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from .._dns import join_address
from .access import Access, Identity, Plugin, checked_token, read_file, read_line
from .kubeconfig import read_kubeconfig
from .plugin import run_plugin
from .problems import Refusal

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# An identity is renewed this long before it expires, since the API server's clock may be ahead of ours.
EXPIRY_MARGIN = 10.0


class Credentials:
    def __init__(self) -> None:
        self._context = self._namespace = ""
        # A slow plugin must not be started a second time while it runs.
        self._running_plugin = threading.Lock()
        self._issued: tuple[Plugin, Identity, float] | None = None

    def access(self) -> Access:
        access = self._find()
        return replace(access, namespace=self._namespace or access.namespace or _own_namespace())

    def _find(self) -> Access:
        """In the order of most controllers: KUBECONFIG, the pod's service account, ~/.kube/config."""
        if listed := [Path(os.path.expanduser(p)) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]:
            if found := [path for path in listed if os.path.exists(path)]:
                return read_kubeconfig(found, self._context)
            raise Refusal(f"KUBECONFIG names no file that exists: {os.environ['KUBECONFIG']}")
        if _is_pod():
            return _in_cluster()
        if os.path.exists(default := os.path.expanduser(os.path.join("~", ".kube", "config"))):
            return read_kubeconfig([Path(default)], self._context)
        if os.environ.get("KUBERNETES_SERVICE_HOST"):
            token = SERVICE_ACCOUNT / "token"
            raise Refusal(f"this pod has no service account token at {token}: set automountServiceAccountToken: true")
        raise Refusal(
            f"no Kubernetes credentials: this is not a pod, KUBECONFIG is not set and {default} does not exist"
        )

    def keep_to(self, access: Access) -> None:
        """`kubectl config use-context` must not send a running program's calls to another cluster or namespace."""
        self._context, self._namespace = access.context, access.namespace

    def identity(self, access: Access, stopped: threading.Event) -> Identity:
        if isinstance(plugin := access.identity, Identity):
            return plugin
        with self._running_plugin:
            issued = self._issued
            if issued is None or issued[0] != plugin or time.time() > issued[2] - EXPIRY_MARGIN:
                issued = self._issued = (plugin, *run_plugin(plugin, stopped))
        return issued[1]

    def rejected(self) -> None:
        self._issued = None


def _is_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and os.path.exists(SERVICE_ACCOUNT / "token")


def _own_namespace() -> str:
    """The pod's namespace. As in kubectl, it also applies to a kubeconfig that names none."""
    if not _is_pod():
        return "default"
    if named := os.environ.get("POD_NAMESPACE", "").strip():
        return named
    file = SERVICE_ACCOUNT / "namespace"  # a projected volume may leave it out
    return read_line(file, "the pod's namespace") if os.path.exists(file) else "default"


def _in_cluster() -> Access:
    origin, host = "the pod's service account", os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    if not port.isdecimal():
        raise Refusal(f"KUBERNETES_SERVICE_PORT must be a number, not {port!r}")
    return Access(
        origin=origin,
        server=f"https://{join_address(host, int(port))}",
        namespace="",
        identity=Identity(checked_token(read_line(SERVICE_ACCOUNT / "token", f"the token of {origin}"), origin)),
        authority=read_file(SERVICE_ACCOUNT / "ca.crt", f"the certificate authority of {origin}"),
    )
