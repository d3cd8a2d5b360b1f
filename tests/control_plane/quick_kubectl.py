"""A Kubectl that reads over HTTP.

Tests poll ten times a second, and each start of kubectl costs more CPU than all that it waits for. Whatever a
test does as a user still goes through kubectl.
"""

from pathlib import Path

import requests
import yaml

from rollout_fleet.kube import kinds
from tests.support.kubectl import Kubectl

_NAMESPACE = kinds.Kind("v1", "Namespace", is_namespaced=False)
_KINDS = {"rr": kinds.ROLLOUT_REPLICA, "ws": kinds.WEIGHT_SYNC} | {
    name: kind
    for kind in vars(kinds).values()
    if isinstance(kind, kinds.Kind)
    for name in (kind.name.lower(), kind.plural)
}


class QuickKubectl(Kubectl):
    """Acts as the admin of a control plane from `hack/control-plane`."""

    def __init__(self, namespace, environment):
        super().__init__(namespace, environment)
        kubeconfig = Path(environment["KUBECONFIG"])
        self._server = yaml.safe_load(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.verify = str(kubeconfig.with_name("ca.crt"))
        self._http.cert = str(kubeconfig.with_name("admin.crt")), str(kubeconfig.with_name("admin.key"))

    def get(self, kind, name):
        if kind not in _KINDS:
            return super().get(kind, name)
        response = self._http.get(self._url(_KINDS[kind], name))
        return None if response.status_code == 404 else _as_kubectl_shows(_KINDS[kind], _body(response))

    def list(self, kinds, selector=""):
        if kinds not in _KINDS:
            return super().list(kinds, selector)
        response = self._http.get(self._url(_KINDS[kinds]), params={"labelSelector": selector})
        return [_as_kubectl_shows(_KINDS[kinds], item) for item in _body(response)["items"]]

    def set_pod_status(self, name, status):
        """Does what the pod's kubelet would. The pod may have been deleted meanwhile."""
        headers = {"Content-Type": "application/merge-patch+json"}
        response = self._http.patch(
            self._url(kinds.POD, name, "status"), json={"status": status}, headers=headers
        )
        assert response.ok or response.status_code == 404, response.text

    def create_namespace(self, labels):
        _body(
            self._http.post(
                self._url(_NAMESPACE), json={"metadata": {"name": self.namespace, "labels": labels}}
            )
        )

    def delete_namespace(self):
        _body(self._http.delete(self._url(_NAMESPACE, self.namespace)))
        self._http.close()

    def _url(self, kind, *segments):
        return self._server + kind.path(self.namespace, *segments)


def _body(response):
    assert response.ok, response.text
    return response.json()


def _as_kubectl_shows(kind, manifest):
    manifest["metadata"].pop("managedFields", None)
    return kind.type_meta() | manifest
