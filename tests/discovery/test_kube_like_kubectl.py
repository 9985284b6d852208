"""The same kubeconfig makes us the same user, in the same namespace, as the real kubectl.

No user here may list anything, so the API server's refusal tells each program who it was taken for.
"""

import re
import subprocess

import pytest
import yaml

from resilient_infer import Client, InferenceError, Reason

from ..support import kube
from ..support.certificates import Authority
from ..support.kube import Follower, encoded, kubeconfig, oidc, replace_file
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.infrastructure
api_server, namespace = kube.api_server, kube.namespace


def who(error):
    found = re.search(
        r'User "[^"]+" cannot \w+ resource "[^"]+"( in API group "[^"]*" in the namespace "[^"]+")?', error
    )
    return found[0] if found else error


def our_error():
    with Client("k8s://triton:grpc") as client, pytest.raises(InferenceError) as caught:
        client.metadata(timeout=PATIENCE)
    assert caught.value.reason is Reason.BAD_TARGET, caught.value
    return caught.value.message()


class Files:
    """Writes the kubeconfig, and compares what the two programs make of it."""

    def __init__(self, namespace, folder, monkeypatch):
        self.namespace, self.path, self._monkeypatch = namespace, folder / "kube/config", monkeypatch
        self.user, self.token = namespace.account("client")
        server = namespace.server
        self.cluster = {"server": server.url, "certificate-authority-data": encoded(server.authority.read_bytes())}

    def config(self, user=None, cluster=None):
        return kubeconfig(cluster or self.cluster, user or {"token": self.token}, namespace=self.namespace.name)

    def write(self, content):
        replace_file(self.path, content if isinstance(content, str) else yaml.safe_dump(content))
        self._monkeypatch.setenv("KUBECONFIG", str(self.path))

    def assert_both_are(self, user, content):
        self.write(content)
        command = [*self.namespace.server.kubectl, "get", "endpointslices"]
        expected = who(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr)
        assert expected.startswith(f'User "{user}" cannot')
        assert who(our_error()) == expected


@pytest.fixture
def files(namespace, tmp_path, monkeypatch):
    return Files(namespace, tmp_path, monkeypatch)


def test_an_oidc_id_token(files):
    files.assert_both_are(files.user, files.config(oidc(files.token)))


def test_a_token_comes_before_an_id_token(files):
    other, token = files.namespace.account("other")
    files.assert_both_are(other, files.config({**oidc(files.token), "token": token}))


def test_an_id_token_is_sent_beside_a_certificate(files, tmp_path):
    certificate, key = Authority(tmp_path, "gateway").issue("unknown-to-the-api-server")
    user = {**oidc(files.token), "client-certificate": certificate, "client-key": key}
    files.assert_both_are(files.user, files.config(user))


def test_a_rejected_id_token_says_how_to_renew_it_and_the_renewed_file_is_used(files):
    files.write(files.config(oidc("expired")))
    assert "any kubectl command renews" in our_error()
    with Follower() as follower:
        assert "401" in follower.next().problem
        renewed = f"--auth-provider-arg=id-token={files.token}"
        subprocess.run([*files.namespace.server.kubectl, "config", "set-credentials", "test", renewed], check=True)
        follower.next(lambda listing: files.user in listing.problem)


@pytest.mark.parametrize("content", [None, ""], ids=["missing", "empty"])
def test_the_token_stands_in_for_an_unusable_token_file(files, content):
    if content is not None:
        replace_file(files.path.with_name("token"), content)
    files.assert_both_are(files.user, files.config({"token": files.token, "tokenFile": "token"}))


def test_impersonating_a_name_that_is_not_ascii(files):
    files.assert_both_are("zoë", files.config({"token": files.namespace.server.admin_token, "as": "zoë"}))


def test_impersonating_with_extra_fields(files):
    group, server = "rbac.authorization.k8s.io", files.namespace.server
    header = {"apiVersion": f"{group}/v1", "metadata": {"name": files.namespace.name}}
    rules = [{"apiGroups": [""], "resources": ["users"], "verbs": ["impersonate"]}]
    server.apply({**header, "kind": "ClusterRole", "rules": rules})
    role = {"apiGroup": group, "kind": "ClusterRole", "name": files.namespace.name}
    subject = {"apiGroup": group, "kind": "User", "name": files.user}
    server.apply({**header, "kind": "ClusterRoleBinding", "roleRef": role, "subjects": [subject]})
    wait_until(
        lambda: server.send("GET", "/version", files.token, {"Impersonate-User": "ada"}).is_success, "the role applies"
    )
    user = {"token": files.token, "as": "ada", "as-user-extra": {"example.com/scopes": ["view"]}}
    files.assert_both_are(files.user, files.config(user))  # who may impersonate users, and not their extra fields
    assert "userextras/example.com/scopes" in our_error()


@pytest.mark.parametrize("name", ["2024-01-31", "2024-13-45", "12:30", "="])
def test_unquoted_text_that_only_pyyaml_takes_for_another_type(files, name):
    files.assert_both_are(files.user, re.sub(r"(?m): test$", f": {name}", yaml.safe_dump(files.config())))


@pytest.mark.parametrize("rest", ["---\n", "---\ncurrent-context: other\n"])
def test_only_the_first_document_counts(files, rest):
    files.assert_both_are(files.user, yaml.safe_dump(files.config()) + rest)


def test_a_path_that_leaves_a_linked_folder(files, tmp_path):
    (tmp_path / "dotfiles/kube").mkdir(parents=True)
    files.path.parent.symlink_to(tmp_path / "dotfiles/kube")
    replace_file(tmp_path / "token", files.token)
    files.assert_both_are(files.user, files.config({"tokenFile": "../token"}))


@pytest.mark.parametrize("scheme", ["http://", ""])
@pytest.mark.parametrize("users", [None, [{"name": "test", "user": {}}]], ids=["undefined user", "empty user"])
def test_through_kubectl_proxy(files, scheme, users):
    files.write(files.config())
    command = [*files.namespace.server.kubectl, "proxy", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            address = proxy.stdout.readline().split()[-1]
            files.assert_both_are(files.user, {**files.config(cluster={"server": scheme + address}), "users": users})
        finally:
            proxy.kill()
