"""A real API server with the chart installed, and the operator running under the chart's own rights."""

import itertools
import os

import pytest

from tests.control_plane.installation import Installation
from tests.control_plane.simulated_fleet import SimulatedFleet
from tests.support.kubectl import Kubectl
from tests.support.processes import ROOT, Process, hack_output
from tests.support.waiting import eventually

_namespaces = itertools.count()


@pytest.fixture(scope="session")
def admin(tmp_path_factory):
    state = tmp_path_factory.mktemp("control-plane")
    plane = Process([ROOT / "hack/control-plane", state], state / "log")
    try:
        eventually(lambda: plane.check() or (state / "ready").exists(), 180)
        path = f"{hack_output('tools')}:{os.environ['PATH']}"
        yield Kubectl("default", {"KUBECONFIG": str(state / "kubeconfig"), "PATH": path})
    finally:
        plane.kill()


@pytest.fixture(scope="session")
def installation(admin, tmp_path_factory):
    with Installation(
        admin, "rollout-fleet", tmp_path_factory.mktemp("operator"), "trainer.fleets={policy}"
    ) as installed:
        yield installed


@pytest.fixture
def kubectl(admin, installation, monkeypatch):
    """In a new namespace that admits only pods of the `restricted` level."""
    namespace = f"test-{next(_namespaces)}"
    admin("create", "namespace", namespace)
    admin("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    monkeypatch.setenv("KUBECONFIG", admin.environment["KUBECONFIG"])
    yield Kubectl(namespace, admin.environment)
    admin("delete", "namespace", namespace, "--wait=false")
    assert "Traceback" not in installation.operator.log.read_text()


@pytest.fixture
def simulated(kubectl, tmp_path):
    with SimulatedFleet(kubectl, tmp_path) as fleet:
        yield fleet
