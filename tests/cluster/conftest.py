"""Real nodes, the shipped image and chart, and real vLLM. This tier runs under `build/cluster/run`."""

import shutil
import tempfile
from pathlib import Path

import pytest

from rollout_fleet import Fleet
from tests.cluster.tiny_fleet import tiny_fleet_manifest
from tests.support.kubectl import Kubectl
from tests.support.models.tiny_llama import save_model


@pytest.fixture(scope="session")
def kubectl():
    return Kubectl("default")


@pytest.fixture(scope="session")
def volume():
    """A folder of the claim `weights`, at the same path here and in the pods."""
    assert Path("/weights").is_dir(), "Run this tier with `make test-cluster`."
    folder = Path(tempfile.mkdtemp(prefix="test run ", dir="/weights"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def fleet(kubectl, volume):
    manifest = tiny_fleet_manifest("tiny", save_model(volume / "base", 0), replicas=2)
    kubectl.apply(manifest)
    try:
        with Fleet.ensure(manifest, timeout=400) as connected:
            yield connected
    finally:
        print(
            kubectl(
                "logs", "-l", "rolloutfleet.dev/fleet=tiny", "--all-containers", "--prefix", check=False
            ).stdout
        )
        kubectl("delete", "rr", "tiny", "--cascade=foreground")
