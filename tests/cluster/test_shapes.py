"""Replicas of other shapes, on real nodes with real vLLM."""

import re
import shutil

import yaml

from rollout_fleet import Fleet, WeightVersion
from rollout_fleet.controller.specs.pod_parts import STAGE
from tests.cluster.installed_chart import installed_images
from tests.cluster.tiny_fleet import applied, assert_serves, tiny_fleet_manifest
from tests.support.kubectl import sync_manifest
from tests.support.models.tiny_llama import TOLERANCE, build_model, save_model, stepped
from tests.support.processes import ROOT
from tests.support.waiting import eventually

SHAPES = ROOT / "docs/examples/shapes"


def two_node_manifest(model):
    """Returns a fleet of one replica, whose two pods must be on different nodes."""
    apart = {"labelSelector": {"matchLabels": {"gang": "wide"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return tiny_fleet_manifest(
        "wide",
        model,
        parallelism={"tensor": 2, "nodes": 2},
        gateway={"replicas": 1},
        hostCopy={"enabled": False},
        podTemplate={"metadata": {"labels": {"gang": "wide"}}, "spec": {"affinity": affinity}},
    )


def test_a_moe_across_two_nodes_syncs_and_restarts_as_one_when_its_follower_is_killed(kubectl, volume):
    def pods():
        return [kubectl.get("pod", f"wide-{index}") for index in (0, 1)]

    def engines():
        return [pod["status"]["containerStatuses"][0] for pod in pods()]

    def copied_bytes():
        count = ("--container=agent", "--", "sh", "-c", f"stat -c %s {STAGE}/copies/*.base")
        return [sum(map(int, kubectl("exec", f"wide-{index}", *count).stdout.split())) for index in (0, 1)]

    manifest = two_node_manifest(save_model(volume / "moe", 0, family="qwen3_moe"))
    # A module has its experts fused, and a saved folder has them one by one.
    module, saved_module = (build_model(seed, "qwen3_moe") for seed in (1, 2))
    folder = save_model(volume / "moe-2", 2, family="qwen3_moe")

    with applied(kubectl, manifest):
        # Nothing enforces a NetworkPolicy in the local cluster.
        eventually(
            lambda: "not enforce" in kubectl.condition("rr", "wide", "Ready").get("message", ""), 200, 1
        )
        assert not any(engine["started"] for engine in engines())
        manifest["spec"]["parallelism"]["requireNetworkPolicy"] = False
        kubectl.apply(manifest)

        with Fleet.ensure(manifest, timeout=400) as fleet:
            run = fleet.begin(module)
            assert len({pod["spec"]["nodeName"] for pod in pods()}) == 2
            assert_serves(fleet, WeightVersion(run.epoch, 0), module)
            module = stepped(module)
            assert run.publish(module, version=1).wait().apply_method == "InPlace"
            assert_serves(fleet, WeightVersion(run.epoch, 1), module)
            assert copied_bytes() == [0, 0]
            kubectl("wait", "--for=condition=Ready", "pod/wide-0", "pod/wide-1")

            kubectl("delete", "pod", "wide-1", "--grace-period=1", "--wait=false")
            eventually(lambda: fleet.status().ready_replicas == 0, 30, 0.5)
            eventually(lambda: fleet.status().ready_replicas == 1, 300, 1)
            assert_serves(fleet, WeightVersion(run.epoch, 1), module)
            assert [engine["restartCount"] for engine in engines()] == [1, 0]

            run.publish(folder, version=2).wait()
            assert_serves(fleet, WeightVersion(run.epoch, 2), saved_module)

            # A folder that was never published gets a copy in each pod.
            unpublished = save_model(volume / "moe-3", 3, family="qwen3_moe")
            kubectl.apply(sync_manifest(3, f"file://{unpublished}", "wide", epoch=run.epoch))
            kubectl("wait", "--for=condition=Complete", f"ws/wide-{run.epoch}-3", "--timeout=60s")
            assert_serves(fleet, WeightVersion(run.epoch, 3), build_model(3, "qwen3_moe"))
            assert all(copied_bytes())


def fit_to_local_cluster(spec, model, script):
    """Returns the hybrid example's spec with the tiny model, and with a trainer made of the local images.

    The engine's image has torch and transformers. The fleet's has this package with all that it needs, which
    an init container copies for the trainer.
    """
    fleet_image, engine_image = installed_images()
    mounts = [{"name": "models", "mountPath": "/weights"}, {"name": "client", "mountPath": "/client"}]
    copy = ["sh", "-c", "cp -r --preserve=timestamps /opt/venv/lib/python3*/site-packages /client/packages"]
    trainer = {
        "image": engine_image,
        "command": ["torchrun", str(script), str(model), "3"],
        "env": [
            {"name": "PYTHONPATH", "value": "/client/packages"},
            {"name": "OMP_NUM_THREADS", "value": "1"},
        ],
        "volumeMounts": mounts,
    }
    pod = {
        "terminationGracePeriodSeconds": 1,
        "volumes": [
            {"name": "models", "persistentVolumeClaim": {"claimName": "weights"}},
            {"name": "client", "emptyDir": {}},
        ],
        "initContainers": [{"name": "client", "image": fleet_image, "command": copy, "volumeMounts": mounts}],
        "containers": [{"name": "engine", "volumeMounts": mounts}],
    }
    tiny = tiny_fleet_manifest("hybrid", model, podTemplate={"spec": pod})["spec"]
    return spec | {
        "model": tiny["model"],
        "engine": tiny["engine"],
        "podTemplate": tiny["podTemplate"],
        "hybrid": spec["hybrid"] | {"trainer": trainer},
        "hostCopy": spec["hostCopy"] | {"modelSize": "2Mi"},
        "gateway": {"replicas": 1},
    }


def test_the_hybrid_example_trains_on_what_its_engines_sample(kubectl, volume):
    def finished_logs():
        logs = [kubectl("logs", f"hybrid-{index}", "-c", "trainer", check=False).stdout for index in (0, 1)]
        assert "Traceback" not in logs[0], logs[0]
        return all("Done" in log for log in logs) and "".join(logs)

    *rights, fleet = yaml.safe_load_all((SHAPES / "hybrid.yaml").read_text())
    model, script = save_model(volume / "hybrid", 0), shutil.copy(SHAPES / "hybrid.py", volume)
    try:
        for manifest in rights:
            kubectl.apply(manifest)
        with applied(kubectl, fleet | {"spec": fit_to_local_cluster(fleet["spec"], model, script)}):
            logs = eventually(finished_logs, 400, 2)
            last_sync = kubectl.get("ws", "hybrid-1-3")["status"]
    finally:
        kubectl("delete", "--filename", SHAPES / "hybrid.yaml", "--ignore-not-found")

    gaps = [float(gap) for gap in re.findall(r"within (\S+)", logs)]
    assert len(gaps) == 6
    assert max(gaps) < TOLERANCE
    assert (last_sync["phase"], last_sync["updatedReplicas"]) == ("Complete", 2)
