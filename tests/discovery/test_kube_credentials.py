"""Finding and reading credentials, and running exec plugins. No request leaves these tests."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from resilient_infer.discovery._kube import credentials, plugin
from resilient_infer.discovery._kube.access import Access, Identity
from resilient_infer.discovery._kube.credentials import Credentials
from resilient_infer.discovery._kube.problems import Problem
from resilient_infer.discovery._kube.route import proxy_for

from ..support.kube import Follower, encoded, isolate, kubeconfig, oidc, replace_file
from ..support.waiting import wait_until

SECRET = "s3cr3t"
CLUSTER = {"server": "https://127.0.0.1:1"}
V1 = "client.authentication.k8s.io/v1"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture
def configure(monkeypatch, tmp_path):
    def configured(*contents):
        paths = [tmp_path / str(index) / "config" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            replace_file(path, content if isinstance(content, str) else yaml.safe_dump(content))
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
        return paths

    return configured


def refusal():
    with Follower() as follower:
        listing = follower.next()
    assert (listing.addresses, listing.is_misconfigured) == (None, True)
    assert SECRET not in listing.problem
    return listing.problem


def script(code, **options):
    return {"exec": {"apiVersion": V1, "command": sys.executable, "args": ["-S", "-c", code], **options}}


def printing(status, version=V1):
    return f"print({json.dumps({'apiVersion': version, 'status': status})!r})"


def identity(found=None):
    found = found or Credentials()
    return found.identity(found.access(), threading.Event())


def test_other_targets_do_not_pay_for_the_imports():
    code = "import sys, resilient_infer.discovery._kube; print({'httpx', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_order_is_kubeconfig_then_the_pod_then_the_home_folder(monkeypatch, configure):
    assert "not a pod, KUBECONFIG is not set" in refusal()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    assert "automountServiceAccountToken" in refusal()

    replace_file(Path.home() / ".kube/config", yaml.safe_dump(kubeconfig(CLUSTER, {"token": "home"})))
    assert (identity().token, Credentials().access().namespace) == ("home", "default")

    for name in ("token", "namespace", "ca.crt"):
        replace_file(credentials.SERVICE_ACCOUNT / name, f"pod-{name}\n")
    access = Credentials().access()
    assert (access.server, access.namespace, identity().token) == ("https://[::1]:443", "pod-namespace", "pod-token")

    (path,) = configure(kubeconfig(CLUSTER, {"token": "named"}))
    assert identity().token == "named"
    path.unlink()
    assert f"KUBECONFIG names no file that exists: {path}" in refusal()


def test_the_namespace_is_the_contexts_then_the_variables_then_the_pods(monkeypatch, configure):
    def namespace():
        return Credentials().access().namespace

    configure(kubeconfig(CLUSTER, {}))
    monkeypatch.setenv("POD_NAMESPACE", "variable")
    assert namespace() == "default"  # this is no pod
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    for name in ("token", "namespace", "ca.crt"):
        replace_file(credentials.SERVICE_ACCOUNT / name, "pod")
    assert namespace() == "variable"
    configure(kubeconfig(CLUSTER, {}, namespace="context"))
    assert namespace() == "context"
    monkeypatch.delenv("KUBECONFIG")
    assert namespace() == "variable"
    monkeypatch.delenv("POD_NAMESPACE")
    assert namespace() == "pod"
    (credentials.SERVICE_ACCOUNT / "namespace").unlink()
    assert namespace() == "default"


def test_the_first_file_wins_and_paths_are_relative_to_their_own_file(configure, monkeypatch):
    first = {"users": [{"name": "test", "user": {"tokenFile": "token", "token": "stale"}}], "current-context": ""}
    second = kubeconfig({**CLUSTER, "certificate-authority": "../ca"}, {"token": "second"}, namespace="ml")
    paths = configure("", first, second, {**kubeconfig({}, {}), "current-context": "other"})
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", f"{paths[0]}.missing", *map(str, paths), ""]))
    replace_file(paths[1].with_name("token"), "first\r\n")
    replace_file(paths[2].parent.with_name("ca"), "authority")
    access = Credentials().access()
    assert (access.identity.token, access.authority, access.namespace) == ("first", b"authority", "ml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [yaml.safe_dump, lambda content: json.dumps(content, indent="\t")])
def test_files_as_windows_and_other_programs_write_them(configure, dump, encoding):
    (path,) = configure("")
    cluster = {"server": "127.0.0.1:1", "certificate-authority-data": "YXV0\naG9y\naXR5\n"}
    path.write_text(dump(kubeconfig(cluster, {"token": f"{SECRET}\n"})), encoding, newline="\r\n")
    access = Credentials().access()
    assert (access.server, access.authority, access.identity.token) == (CLUSTER["server"], b"authority", SECRET)
    assert SECRET not in repr(access) + repr(access.identity)


def with_user(**user):
    return kubeconfig(CLUSTER, user)


def with_cluster(**cluster):
    return kubeconfig({**CLUSTER, **{key.replace("_", "-"): value for key, value in cluster.items()}}, {})


BROKEN = {
    "not valid YAML at line 2": f"users:\n- token: {SECRET}: [\n",
    "must be a mapping": SECRET,
    "has no current-context": "",
    "has no context named 'gone'": {**with_user(), "current-context": "gone"},
    "has no user named 'test'": {**with_user(), "users": None},
    "defines the user 'test' more than once": {**with_user(), "users": with_user()["users"] * 2},
    "clusters must be a list": {**with_user(), "clusters": {"name": "test"}},
    "cannot be '..'": kubeconfig(CLUSTER, {}, namespace=".."),
    "has no server": kubeconfig({}, {}),
    "is not a URL": with_cluster(server=f"https://me:{SECRET}@127.0.0.1:port"),
    "certificate-authority-data is not base64": with_cluster(certificate_authority_data="DATA+OMITTED!"),
    "is not a PEM certificate": with_cluster(certificate_authority_data=encoded(b"text")),
    "cannot read the certificate-authority": with_cluster(certificate_authority="missing"),
    "has both": with_cluster(certificate_authority="config", insecure_skip_tls_verify=True),
    "must be true or false": with_cluster(insecure_skip_tls_verify="false"),
    "not an http, https or socks5 URL": with_cluster(proxy_url=f"ftp://me:{SECRET}@127.0.0.1:1"),
    "token must be text": with_user(token=[SECRET]),
    "has a line break": with_user(token=f"{SECRET}\n{SECRET}"),
    "no client-key": with_user(**{"client-certificate": "config"}),
    "cannot load the client certificate": with_user(**{"client-certificate": "config", "client-key": "config"}),
    "is not oidc": with_user(**{"auth-provider": {"name": "gcp", "config": {"id-token": SECRET}}}),
    "has no id-token": with_user(**{"auth-provider": {"name": "oidc", "config": {"refresh-token": SECRET}}}),
    "id-token must be text": with_user(**oidc([SECRET])),
    "cannot read the tokenFile": with_user(tokenFile="missing"),
    "impersonates a name with a line break": with_user(**{"as": "ada\r\nImpersonate-Group: system:masters"}),
    "apiVersion must be": with_user(**script("", apiVersion=f"{V1}alpha1")),
    "needs a terminal": with_user(**script("", interactiveMode="Always")),
    "No such file or directory. Install it": with_user(**script("", command="./gone", installHint="Install it")),
    "exited with status 1": with_user(**script(f"import sys; print('{SECRET}'); sys.exit('{SECRET}')")),
    "did not print a valid ExecCredential": with_user(**script(f"print('{SECRET}')")),
    "did not answer in the kubeconfig's": with_user(**script(printing({"token": SECRET}, f"{V1}beta1"))),
    "must print a token": with_user(**script(printing({"clientKeyData": SECRET}))),
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_kubeconfig_is_a_refusal_that_names_the_cause_and_no_secret(configure, words):
    configure(BROKEN[words])
    assert words in refusal()


def test_switching_the_context_does_not_move_a_running_program(configure):
    configure(kubeconfig(CLUSTER, {}, namespace="ml"))
    found = Credentials()
    found.keep_to(found.access())
    configure({**kubeconfig(CLUSTER, {}, namespace="moved"), "current-context": "production"})
    assert (found.access().context, found.access().namespace) == ("test", "ml")


def test_a_plugin_gets_its_environment_and_the_cluster(configure, monkeypatch):
    (path,) = configure("")
    program = replace_file(
        path.parent / "bin/plugin",
        '#!/bin/sh\nprintf %s "$KUBERNETES_EXEC_INFO" >"$0.info"\n'
        f'echo \'{{"apiVersion": "{V1}", "status": {{"token": "\'$1-$OWN-$INHERITED\'"}}}}\'\n',
    )
    program.chmod(0o700)
    monkeypatch.setenv("INHERITED", "c")
    options = {"args": ["a"], "env": [{"name": "OWN", "value": "b"}], "provideClusterInfo": True}
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}]
    configure(kubeconfig({**CLUSTER, "extensions": extensions}, script("", command="bin/plugin", **options)))
    assert identity().token == "a-b-c"
    spec = {"interactive": False, "cluster": {**CLUSTER, "config": {"audience": "x"}}}
    assert json.loads(program.with_suffix(".info").read_text()) == {
        "apiVersion": V1,
        "kind": "ExecCredential",
        "spec": spec,
    }


@pytest.mark.parametrize(
    ("expiry", "is_kept"),
    [(None, True), ("2999-01-01T00:00:00.123456789Z", True), ("2001-01-01T00:00:00+02:00", False)],
)
def test_a_plugin_runs_again_when_its_token_expires_or_is_rejected(configure, expiry, is_kept):
    configure(with_user(**script(printing({"token": SECRET, "expirationTimestamp": expiry}))))
    found = Credentials()
    first = identity(found)
    assert (identity(found) is first) == is_kept
    found.rejected()
    assert identity(found) is not first


def test_a_plugin_may_leave_a_child_behind(configure, tmp_path):
    done = tmp_path / "done"
    child = f"until [ -e {done} ]; do sleep 0.05; done &"
    configure(with_user(**script(f"import os; os.system({child!r}); {printing({'token': SECRET})}")))
    try:
        assert identity().token == SECRET
    finally:
        done.touch()


def test_a_plugin_that_hangs_is_ended_by_the_time_limit_or_by_stop(configure, monkeypatch, tmp_path):
    pid = tmp_path / "pid"
    configure(with_user(**script(f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(99)")))
    with Follower() as follower:
        running = int(wait_until(lambda: pid.exists() and pid.read_text(), "the plugin runs"))
    assert not follower.listings
    with pytest.raises(ProcessLookupError):
        os.kill(running, 0)
    monkeypatch.setattr(plugin, "TIME_LIMIT", 0.1)
    with pytest.raises(Problem, match=r"did not finish in 0\.1 s"):
        identity()


@pytest.mark.parametrize(
    ("context", "host", "is_proxied"),
    [
        ("test", "api.example", True),
        ("test", "api.internal.example", False),
        ("test", "192.0.2.1", False),
        ("test", "198.51.100.1", True),
        ("test", "127.0.0.1", False),
        ("", "198.51.100.1", False),
    ],
)
def test_proxy_variables_apply_as_in_kubectl_but_not_in_a_pod(monkeypatch, context, host, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", ".internal.example, 192.0.2.0/24")
    access = Access("", "", "", Identity(), context)
    assert proxy_for(access, "https", host) == ("http://127.0.0.1:1" if is_proxied else None)
