"""A fleet with the real API server, operator, bridge, gateway, agent and vLLM, for other people's clients."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.control_plane.conftest import admin, installation  # noqa: F401
from tests.control_plane.simulated_fleet import SimulatedFleet
from tests.control_plane.test_outside_trainers import new_run_key
from tests.engine.vllm_process import running_vllm
from tests.support.kubectl import Kubectl
from tests.support.models.tiny_llama import save_model
from tests.support.processes import ROOT, hack_output


@pytest.fixture
def against(admin, installation, tmp_path, monkeypatch):  # noqa: F811
    """Runs a script of `clients/` in the trainers' own environment, and returns what it printed last."""

    def run(script, **engine):
        namespace = Path(script).stem.replace("_", "-")
        admin("create", "namespace", namespace)
        monkeypatch.setenv("KUBECONFIG", admin.environment["KUBECONFIG"])
        kubectl = Kubectl(namespace, admin.environment)
        with SimulatedFleet(kubectl, tmp_path) as fleet:
            model = save_model(fleet.store / "model", 0)
            with running_vllm(tmp_path, model=model, **engine) as vllm:
                fleet.real_engine_url = vllm.url
                fleet.start(1, bridge=installation.bridge_url, patience=240)
                url = fleet.url.replace("//", f"//run:{new_run_key(kubectl)}@")
                command = [hack_output("trainers"), Path(__file__).with_name("clients") / script, url, model]
                environment = os.environ | {
                    "HF_HUB_OFFLINE": "1",
                    "OPENAI_API_KEY": fleet.api_key,
                    "PYTHONPATH": str(ROOT / "tests/engine"),
                }
                result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
        syncs = [sync["status"]["applyMethod"] for sync in kubectl.list("ws")]
        return SimpleNamespace(syncs=syncs, **json.loads(result.stdout.splitlines()[-1]))

    return run
