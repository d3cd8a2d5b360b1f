"""Runs vLLM as the kubelet would: with the plugin that the init step copies, and again whenever it exits."""

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.launchers.vllm import VllmLauncher
from tests.support.models.tiny_llama import save_model
from tests.support.processes import Process, free_port, hack_output


def _install_gloo_backend(folder):
    shutil.copy(Path(__file__).with_name("gloo_backend.py"), folder)
    (package := folder / "gloo_backend-0.dist-info").mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: gloo-backend\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.general_plugins]\ngloo = gloo_backend:register\n")


@contextmanager
def running_vllm(
    folder,
    tensor=1,
    dtype="float32",
    model=None,
    cache="64M",
    spread=None,
    lora=None,
    transfer="gloo",
    extra_args=(),
    media_hosts=(),
    **tiny_model,
):
    engine = {
        "device": "cpu",
        "dtype": dtype,
        "maxNumSeqs": 32,
        "maxModelLen": 1024 if model else None,
        "extraArgs": [f"--kv-cache-memory-bytes={cache}", *extra_args],
        "weightTransfer": transfer,
        "lora": lora,
        "allowedMediaHosts": media_hosts,
    }
    spec = RolloutReplicaSpec(
        model=str(model or save_model(folder / "base", 0, **tiny_model)),
        engine=engine,
        parallelism={"tensor": tensor} | (spread or {}),
    )
    subprocess.run([sys.executable, "-m", "rollout_fleet.plugin", folder / "plugin"], check=True)
    _install_gloo_backend(folder / "plugin")
    port = free_port()
    launch = VllmLauncher().command("policy", spec, port)
    environment = launch.environment | {
        "PYTHONPATH": str(folder / "plugin"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(folder / "hub"),
    }
    command = [hack_output("engine"), "serve", *launch.args]
    process = Process(command, folder / "vllm.log", environment)
    process.url, process.model = f"http://127.0.0.1:{port}", spec.model
    done = threading.Event()

    def restart_when_it_exits():
        while not done.wait(0.2):
            if not process.is_running():
                process.kill()
                process.start()

    restarter = threading.Thread(target=restart_when_it_exits, daemon=True)
    restarter.start()
    try:
        yield process
    finally:
        done.set()
        restarter.join()
        process.kill()
