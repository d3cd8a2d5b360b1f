"""A fleet with the real API server, operator, bridge, gateway, agent and vLLM, for other people's clients."""

import contextlib
import json
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.control_plane.conftest import admin, installation, kubectl, simulated  # noqa: F401
from tests.engine.conftest import fork_server, start_vllm  # noqa: F401
from tests.support.models.tiny_llama import save_model
from tests.support.processes import ROOT, hack_output
from tests.support.waiting import eventually

CLIENTS = Path(__file__).with_name("clients")


@contextlib.contextmanager
def listening(starting):
    """Yields the engine once it listens. Waiting for it through the fleet's status would cost a core."""

    def listens():
        with socket.socket() as connection:
            return connection.connect_ex((address.hostname, address.port)) == 0

    with starting as engine:
        address = urlsplit(engine.url)
        eventually(listens, 300, 0.5)
        yield engine


@pytest.fixture
def run_client(installation, kubectl, simulated, start_vllm, tmp_path):  # noqa: F811
    """Returns a function that runs a script of `clients/` against a new fleet.

    The script runs in the trainers' own environment. The function returns the JSON that it printed last, with
    the apply method of each sync.
    """

    def run(script, **engine_settings):
        model = save_model(simulated.store / "model", 0)
        with listening(start_vllm(tmp_path, model=model, **engine_settings)) as engine:
            simulated.real_engine_url = engine.url
            simulated.start(1, bridge=installation.bridge_url, patience=240)
            url = simulated.url.replace("//", f"//run:{new_run_key()}@")
            variables = (
                "HF_HUB_OFFLINE=1",
                f"OPENAI_API_KEY={simulated.api_key}",
                f"PYTHONPATH={ROOT}/tests/engine",
            )
            result = kubectl.run("env", *variables, hack_output("trainers"), CLIENTS / script, url, model)
        syncs = [sync["status"]["applyMethod"] for sync in kubectl.list("ws")]
        return SimpleNamespace(syncs=syncs, **json.loads(result.stdout.splitlines()[-1]))

    def new_run_key():
        command = Path(sys.executable).with_name("rollout-fleet")
        return kubectl.run(command, "run-key", "policy", "--namespace", kubectl.namespace).stdout.strip()

    return run
