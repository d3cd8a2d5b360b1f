"""Replicas of other shapes, on real nodes with real vLLM."""

import re
import shutil

import yaml

from rollout_fleet import Fleet, WeightVersion
from tests.cluster.test_whole_loop import assert_serves, generate
from tests.cluster.tiny_fleet import AS_THE_WRITER, tiny_fleet_manifest
from tests.support.kubectl import Kubectl
from tests.support.models.tiny_llama import TOLERANCE, build_model, save_model
from tests.support.processes import ROOT
from tests.support.waiting import eventually

SHAPES = ROOT / "docs/examples/shapes"


def test_a_moe_across_two_nodes_syncs_and_restarts_as_one_when_its_follower_is_killed(kubectl, volume):
    def pods():
        return [kubectl.get("pod", f"wide-{index}") for index in (0, 1)]

    apart = {"labelSelector": {"matchLabels": {"gang": "wide"}}, "topologyKey": "kubernetes.io/hostname"}
    manifest = tiny_fleet_manifest(
        "wide",
        save_model(volume / "moe", 0, family="qwen3_moe"),
        parallelism={"tensor": 2, "nodes": 2},
        gateway={"replicas": 1},
        podTemplate={
            "metadata": {"labels": {"gang": "wide"}},
            "spec": {
                "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
            },
        },
    )
    fused, one_by_one = (build_model(seed, "qwen3_moe") for seed in (1, 2))
    try:
        # Nothing enforces a NetworkPolicy in the local cluster.
        kubectl.apply(manifest)
        eventually(
            lambda: "not enforce" in kubectl.condition("rr", "wide", "Ready").get("message", ""), 200, 1
        )
        assert not any(pod["status"]["containerStatuses"][0]["started"] for pod in pods())
        manifest["spec"]["parallelism"]["requireNetworkPolicy"] = False
        kubectl.apply(manifest)
        with Fleet.ensure(manifest, timeout=400) as fleet:
            run = fleet.begin(fused)
            assert len({pod["spec"]["nodeName"] for pod in pods()}) == 2
            assert_serves(generate(fleet), WeightVersion(run.epoch, 0), fused)
            kubectl("wait", "--for=condition=Ready", "pod/wide-0", "pod/wide-1")

            kubectl("delete", "pod", "wide-1", "--grace-period=1", "--wait=false")
            eventually(lambda: fleet.status().ready_replicas == 0, 30)
            eventually(lambda: fleet.status().ready_replicas == 1, 300, 1)
            assert_serves(generate(fleet), WeightVersion(run.epoch, 0), fused)
            assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods()] == [1, 0]

            run.publish(save_model(volume / "moe-2", 2, family="qwen3_moe"), version=1).wait()
            assert_serves(generate(fleet), WeightVersion(run.epoch, 1), one_by_one)
    finally:
        print(
            kubectl(
                "logs", "-l", "gang=wide", "--all-containers", "--prefix", "--tail=40", check=False
            ).stdout
        )
        kubectl("delete", "rr", "wide", "--wait=false")


def test_the_hybrid_example_trains_on_what_its_engines_sample(kubectl, volume):
    def printed(index):
        return kubectl("logs", f"hybrid-{index}", "-c", "trainer", check=False).stdout

    def is_done():
        log = printed(0)
        assert "Traceback" not in log, log
        return "Done" in log and "Done" in printed(1)

    *rights, fleet = yaml.safe_load_all((SHAPES / "hybrid.yaml").read_text())
    model, script = save_model(volume / "hybrid", 0), shutil.copy(SHAPES / "hybrid.py", volume)
    pods = [each["spec"]["template"]["spec"] for each in Kubectl("rollout-fleet").list("deployments")]
    (operator,) = [each for pod in pods for each in pod["containers"] if each["name"] == "operator"]
    mounts = [{"name": "models", "mountPath": "/weights"}, {"name": "client", "mountPath": "/client"}]
    # The engine's image has torch and transformers, and the fleet's has this package with all that it needs.
    spec = fleet["spec"] | {"model": str(model), "engine": tiny_fleet_manifest("", model)["spec"]["engine"]}
    spec["hybrid"]["trainer"] = {
        "image": next(each for each in operator["args"] if each.startswith("--cpu-image=")).partition("=")[2],
        "command": ["torchrun", str(script), str(model), "3"],
        "env": [
            {"name": "PYTHONPATH", "value": "/client/packages"},
            {"name": "OMP_NUM_THREADS", "value": "1"},
        ],
        "volumeMounts": mounts,
    }
    copy = ["sh", "-c", "cp -r --preserve=timestamps /opt/venv/lib/python3*/site-packages /client/packages"]
    spec["hostCopy"]["modelSize"], spec["gateway"] = "2Mi", {"replicas": 1}
    spec["podTemplate"] = {
        "spec": {
            **AS_THE_WRITER,
            "terminationGracePeriodSeconds": 1,
            "volumes": [
                {"name": "models", "persistentVolumeClaim": {"claimName": "weights"}},
                {"name": "client", "emptyDir": {}},
            ],
            "initContainers": [
                {"name": "client", "image": operator["image"], "command": copy, "volumeMounts": mounts}
            ],
            "containers": [{"name": "engine", "volumeMounts": mounts}],
        }
    }
    try:
        for manifest in (*rights, fleet | {"spec": spec}):
            kubectl.apply(manifest)
        eventually(is_done, 400, 2)
        gaps = [float(gap) for index in (0, 1) for gap in re.findall(r"within (\S+)", printed(index))]
        last = kubectl.get("ws", "hybrid-1-3")["status"]
    finally:
        print(printed(0), printed(1))
        kubectl("delete", "-f", SHAPES / "hybrid.yaml", "--wait=false")

    assert (len(gaps), max(gaps) < TOLERANCE) == (6, True)
    assert (last["phase"], last["updatedReplicas"]) == ("Complete", 2)
