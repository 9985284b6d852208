"""Runs a kubeconfig's exec plugin, such as `aws eks get-token` or `gke-gcloud-auth-plugin`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import threading
import time
from datetime import datetime

from .access import Identity, Plugin, checked_token
from .problems import Problem, Refusal

TIME_LIMIT = 30.0  # cloud CLIs take a few seconds; one that takes this long is waiting for a person
# How often to check whether the plugin should be given up on.
_GLANCE = 0.05


def run_plugin(plugin: Plugin, stopped: threading.Event) -> tuple[Identity, float]:
    """The identity, and when it expires by the wall clock."""
    name = f"the exec plugin {plugin.command!r}"
    output = _output(plugin, name, stopped)
    try:
        reply = json.loads(output)
        version, status = reply["apiVersion"], reply["status"]
        token, certificate, key = (status.get(key) or "" for key in ("token", "clientCertificateData", "clientKeyData"))
        identity = Identity(checked_token(token, name), certificate.encode(), key.encode())
        expires = _seconds(stamp) if (stamp := status.get("expirationTimestamp")) else math.inf
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refusal(f"{name} did not print a valid ExecCredential") from None
    if version != plugin.api_version:
        raise Refusal(f"{name} did not answer in the kubeconfig's apiVersion, {plugin.api_version}")
    if not (token or certificate) or bool(certificate) != bool(key):
        raise Refusal(f"{name} must print a token, or a client certificate and its key")
    return identity, expires


def _seconds(stamp: str) -> float:
    # Python 3.10 reads neither "Z" nor nanoseconds.
    return datetime.fromisoformat(re.sub(r"\.\d+", "", stamp).replace("Z", "+00:00")).timestamp()


def _output(plugin: Plugin, name: str, stopped: threading.Event) -> bytes:
    spec = {"interactive": False, **({"cluster": plugin.cluster} if plugin.cluster else {})}
    request = json.dumps({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}, default=str)
    try:
        # Standard error stays the process's own, as under kubectl: it may hold secrets, so it is not ours to quote.
        process = subprocess.Popen(
            [plugin.command, *plugin.args],
            env={**os.environ, **plugin.env, "KUBERNETES_EXEC_INFO": request},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "its args or env are malformed"
        raise Refusal(f"cannot run {name}: {cause}. {plugin.install_hint}".strip()) from None
    with process:
        output = _wait(process, stopped)
        if output is None:
            _kill(process)
            raise Problem(f"{name} did not finish in {TIME_LIMIT:g} s")
    if process.returncode:
        raise Refusal(f"{name} exited with status {process.returncode}; its own message went to standard error")
    return output


def _wait(process: subprocess.Popen[bytes], stopped: threading.Event) -> bytes | None:
    deadline = time.monotonic() + TIME_LIMIT
    while not stopped.is_set() and time.monotonic() < deadline:
        has_exited = process.poll() is not None
        try:
            return process.communicate(timeout=_GLANCE)[0]
        except subprocess.TimeoutExpired as late:
            if has_exited:
                # The plugin has exited, and left a child, such as a browser, that holds the pipe open.
                return late.output or b""
    return None


def _kill(process: subprocess.Popen[bytes]) -> None:
    if hasattr(os, "killpg"):  # many plugins are scripts, whose children do the work
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
