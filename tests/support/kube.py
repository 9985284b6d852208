"""A real Kubernetes API server on loopback, and what tests of `k8s://` targets share."""

import base64
import contextlib
import itertools
import os
import signal
import socket
import ssl
import subprocess
import threading

import httpx
import pytest
import yaml

from resilient_infer.discovery._kube import KubeService, credentials

from .certificates import Authority
from .installing import SERVERS, install
from .waiting import PATIENCE, wait_until

_numbers = itertools.count(1)


def isolate(monkeypatch, folder):
    """Hides the machine's own credentials and proxies."""
    for name in list(os.environ):
        if name.startswith("KUBE") or name == "POD_NAMESPACE" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder / "home"))
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", folder / "serviceaccount")


def encoded(content):
    return base64.b64encode(content).decode()


def kubeconfig(cluster, user, **context):
    return {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", **context}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }


def oidc(token):
    """A user whose issuer is never asked."""
    settings = {"id-token": token, "client-id": "tests", "idp-issuer-url": "https://127.0.0.1:1"}
    return {"auth-provider": {"name": "oidc", "config": settings}}


def replace_file(path, text):
    """In one step, as the kubelet does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)
    return path


def endpoint(address, pod=None, **conditions):
    reference = {"targetRef": {"kind": "Pod", "name": pod}} if pod else {}
    return {"addresses": [address], "conditions": conditions, **reference}


def endpoint_slice(*endpoints, ports=(("grpc", 8001),), family="IPv4"):
    return {
        "addressType": family,
        "endpoints": [endpoint(each) if isinstance(each, str) else each for each in endpoints],
        "ports": [{"name": name, "port": number} for name, number in ports],
    }


class ApiServer:
    def __init__(self, folder):
        self._installation, self._folder = install("kube"), folder
        self.users = Authority(folder, "users")  # a certificate's name is its user's
        # Bound but not listening, so that nothing else takes these ports while the server is down.
        self._reserved = [socket.socket() for _ in range(3)]
        for reserved in self._reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
        self._ports = [reserved.getsockname()[1] for reserved in self._reserved]
        self.port = self._ports[0]
        self.url, self.authority = f"https://127.0.0.1:{self.port}", folder / "ca.crt"
        self.kubectl = [self._installation / "bin/kubectl", "--cache-dir", folder / "cache"]
        self._process = None

    def start(self):
        command = ["bash", SERVERS / "kube.sh", "serve", self._installation, self._folder, *map(str, self._ports)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KUBE")}
        with (self._folder / "serve.log").open("wb") as output:
            self._process = subprocess.Popen(
                [*command, f"--client-ca-file={self.users.path}"],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_ready(self):
        def ready():
            assert self._process.poll() is None, (self._folder / "serve.log").read_text()
            return (self._folder / "kubeconfig").exists()

        wait_until(ready, "the API server is ready", timeout=150)
        self.admin_token = (self._folder / "token").read_text()
        return self

    def stop(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self.thaw()
            self._process.terminate()  # which kills the server and etcd, and waits until their ports are free
            self._process.wait(PATIENCE)
            self._process = None

    def ensure_running(self):
        if self._process is None:
            self.start()
        self.thaw()
        return self.wait_ready()

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def close(self):
        self.stop()
        for reserved in self._reserved:
            reserved.close()

    def send(self, method, path, token=None, headers=(), **options):
        return httpx.request(
            method,
            self.url + path,
            headers={"Authorization": f"Bearer {token or self.admin_token}", **dict(headers)},
            verify=ssl.create_default_context(cafile=self.authority),
            trust_env=False,
            timeout=PATIENCE,
            **options,
        )

    def ask(self, method, path, **options):
        response = self.send(method, path, **options)
        assert response.is_success, response.text
        return response.json()

    def apply(self, manifest, namespace=None):
        """As `kubectl apply --server-side --validate=strict` would."""
        version, metadata = manifest["apiVersion"], manifest["metadata"]
        namespace = metadata.get("namespace", namespace)
        path = f"/{'apis' if '/' in version else 'api'}/{version}{f'/namespaces/{namespace}' if namespace else ''}"
        return self.ask(
            "PATCH",
            f"{path}/{manifest['kind'].lower()}s/{metadata['name']}",
            params={"fieldManager": "test", "fieldValidation": "Strict", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            content=yaml.safe_dump(manifest),
        )


class Namespace:
    """One test's part of a shared API server, with a service called "triton"."""

    def __init__(self, server, folder, monkeypatch, name=None):
        self.server, self._folder, self._monkeypatch = server, folder, monkeypatch
        self.name = name or f"test-{next(_numbers)}"
        self.slices_path = f"/apis/discovery.k8s.io/v1/namespaces/{self.name}/endpointslices"
        server.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})

    def put_slice(self, name, *endpoints, service="triton", annotations=None, **options):
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": service}, "annotations": annotations or {}}
        header = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata}
        self.server.apply({**header, **endpoint_slice(*endpoints, **options)}, self.name)

    def delete_slice(self, name):
        self.server.ask("DELETE", f"{self.slices_path}/{name}")

    def account(self, name):
        """Makes a service account, and returns its user name and a token."""
        self.server.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}, self.name)
        return f"system:serviceaccount:{self.name}:{name}", self.token_of(name)

    def token_of(self, account):
        path = f"/api/v1/namespaces/{self.name}/serviceaccounts/{account}/token"
        token = self.server.ask("POST", path, json={"spec": {}})["status"]["token"]
        wait_until(lambda: self.server.send("GET", "/version", token).is_success, "the token is accepted")
        return token

    def grant(self, user, verbs=("list", "watch")):
        """Replaces any earlier grant."""
        group = "rbac.authorization.k8s.io"
        header = {"apiVersion": f"{group}/v1", "metadata": {"name": "reader"}}
        rules = [{"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": list(verbs)}]
        self.server.apply({**header, "kind": "Role", "rules": rules}, self.name)
        binding = {
            "roleRef": {"apiGroup": group, "kind": "Role", "name": "reader"},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
        }
        self.server.apply({**header, "kind": "RoleBinding", **binding}, self.name)
        self.wait_until_allowed(user)

    def wait_until_allowed(self, user):
        headers = {"Impersonate-User": user}
        wait_until(lambda: self.server.send("GET", self.slices_path, headers=headers).is_success, "the role applies")

    def use_kubeconfig(self, user=None, cluster=None):
        """By default, an administrator's."""
        trusting = {"certificate-authority-data": encoded(self.server.authority.read_bytes())}
        cluster = {"server": self.server.url, **(trusting if cluster is None else cluster)}
        content = kubeconfig(cluster, user or {"token": self.server.admin_token}, namespace=self.name)
        self._monkeypatch.setenv("KUBECONFIG", str(replace_file(self._folder / "config", yaml.safe_dump(content))))

    def use_pod(self, token):
        """What the kubelet gives a pod."""
        for name, text in {"token": token, "namespace": self.name, "ca.crt": self.server.authority.read_text()}.items():
            replace_file(credentials.SERVICE_ACCOUNT / name, text)
        self._monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        self._monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(self.server.port))


class Follower:
    """Runs a source as the runtime does, and keeps what it publishes."""

    def __init__(self, namespace=None, port="grpc", source=None):
        self.source = source or KubeService("triton", namespace, port).source()
        self.listings = []
        self._read = 0
        self.thread = threading.Thread(target=self.source.follow, args=(self.listings.append, ()), daemon=True)

    def next(self, condition=lambda listing: True):
        """Skips listings until one meets the condition."""

        def found():
            while self._read < len(self.listings):
                self._read += 1
                if condition(listing := self.listings[self._read - 1]):
                    return listing
            return None

        try:
            return wait_until(found, "the listing comes")
        except AssertionError as error:
            raise AssertionError(f"{error}; the last were {self.listings[-3:]}") from None

    def sees(self, *addresses):
        return self.next(lambda listing: listing.addresses == addresses)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *exception):
        def has_ended():
            self.source.stop()  # again, in case the thread had not begun
            return not self.thread.is_alive()

        wait_until(has_ended, "the watch ends", timeout=20)  # sooner than any of its own time limits


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with contextlib.closing(ApiServer(tmp_path_factory.mktemp("kube"))) as server:
        server.start()
        yield server


@pytest.fixture
def namespace(api_server, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    return Namespace(api_server.ensure_running(), tmp_path, monkeypatch)
