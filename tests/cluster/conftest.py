"""These tests use real nodes, the shipped image and chart, and real vLLM, under `build/cluster/run`."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.kubectl import Kubectl


@pytest.fixture(scope="session")
def kubectl():
    return Kubectl("default")


@pytest.fixture(scope="session")
def volume():
    """Returns a folder of the claim `weights`, which has the same path here and in the pods."""
    assert Path("/weights").is_dir(), "Run this tier with `make test-cluster`."
    folder = Path(tempfile.mkdtemp(prefix="test run ", dir="/weights"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)
