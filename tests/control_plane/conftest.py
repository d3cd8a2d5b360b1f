"""A real API server with the chart installed, and the operator running under the chart's own rights.

Each pytest-xdist worker has a control plane and an operator of its own, so a test may stop either.
"""

import itertools

import pytest

from tests.control_plane.installation import Installation
from tests.control_plane.quick_kubectl import QuickKubectl
from tests.control_plane.simulated_fleet import SimulatedFleet
from tests.support.servers.control_plane import control_plane

_namespaces = itertools.count()


@pytest.fixture(scope="session")
def admin(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as kubectl:
        yield kubectl


@pytest.fixture(scope="session")
def installation(admin, tmp_path_factory):
    with Installation(
        admin,
        "rollout-fleet",
        tmp_path_factory.mktemp("operator"),
        "trainer.fleets={policy}",
        "bridge.fleets={policy,other}",
    ) as installed:
        yield installed


@pytest.fixture
def kubectl(admin, installation, monkeypatch):
    """The admin's kubectl, in a new namespace that admits only pods of the `restricted` level."""
    kubectl = QuickKubectl(f"test-{next(_namespaces)}", admin.environment)
    kubectl.create_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    monkeypatch.setenv("KUBECONFIG", admin.environment["KUBECONFIG"])
    yield kubectl
    kubectl.delete_namespace()
    assert "Traceback" not in installation.operator.log.read_text()


@pytest.fixture
def simulated(kubectl, tmp_path):
    with SimulatedFleet(kubectl, tmp_path) as fleet:
        yield fleet
