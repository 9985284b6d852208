"""Why the pods cannot be listed. The texts reach callers and logs, so they never hold a secret."""

from __future__ import annotations

import re

_USER = re.compile(r'User "([^"\\]+)"')
_ACCOUNT = re.compile(r"system:serviceaccount:([^:]+):([^:]+)")
_GRANT = """\
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{name: read-endpointslices, namespace: "{namespace}"}}
rules:
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{name: "read-endpointslices-{name}", namespace: "{namespace}"}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: read-endpointslices}}
subjects:
- {subject}
"""


class Problem(Exception):
    """A failure that may pass by itself."""


class Throttled(Problem):
    """The server has said how long to stay away."""

    def __init__(self, summary: str, seconds: float) -> None:
        super().__init__(summary)
        self.seconds = seconds


class Refusal(Problem):
    """A failure that lasts until the configuration is changed."""


class Unauthorized(Refusal):
    pass


class Forbidden(Refusal):
    """Prints the manifests that would grant access. `message` is the API server's, which names the user."""

    def __init__(self, summary: str, message: str, namespace: str) -> None:
        user = match[1] if (match := _USER.search(message)) else "YOUR-USER"
        if account := _ACCOUNT.fullmatch(user):
            name = f"{account[1]}.{account[2]}"
            subject = f'{{kind: ServiceAccount, name: "{account[2]}", namespace: "{account[1]}"}}'
        else:
            name = re.sub(r"[^a-z0-9]+", "-", user.lower()).strip("-")
            subject = f'{{apiGroup: rbac.authorization.k8s.io, kind: User, name: "{user}"}}'
        # The binding is named after its subject, so that applying it takes nothing from another client.
        grant = _GRANT.format(namespace=namespace, name=name, subject=subject)
        super().__init__(f"{summary}\nIf the namespace is right, grant access with `kubectl apply`:\n\n{grant}")
