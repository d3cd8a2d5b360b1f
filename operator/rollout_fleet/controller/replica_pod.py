"""Builds a replica's pod: the stock vLLM image, the agent beside it, and a step that brings the plugin."""

from rollout_fleet.api.meta import REPLICA, Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica, RolloutReplicaSpec
from rollout_fleet.api.storage import Medium
from rollout_fleet.controller import pod_parts as parts
from rollout_fleet.controller.engine_command import build_engine_args, build_engine_environment
from rollout_fleet.controller.merge import merge
from rollout_fleet.controller.settings import Settings
from rollout_fleet.protocol import replica as agent
from rollout_fleet.protocol.engine import FAILURE_FILE_VARIABLE

_PLUGIN, _STAGE, _HOME = (f"/rollout-fleet/{name}" for name in ("plugin", "stage", "home"))
_GRACE_SECONDS = 120
# An httpGet hook would come from the node, and the agent takes a drain only from inside its pod.
_DRAIN = (
    "import http.client as h; "
    f"c = h.HTTPConnection('127.0.0.1', {agent.AGENT_PORT}); c.request('POST', '{agent.DRAIN_PATH}'); "
    "c.getresponse()"
)


def build_replica_pod(fleet: RolloutReplica, engine_image: str, settings: Settings) -> Manifest:
    spec = fleet.spec
    plugin = parts.build_own_container("plugin", [_PLUGIN], settings) | {
        "volumeMounts": [{"name": "plugin", "mountPath": _PLUGIN}]
    }
    pod: Manifest = {
        "spec": parts.build_pod_basics(settings)
        | {
            "terminationGracePeriodSeconds": _GRACE_SECONDS,
            "initContainers": [plugin],
            "containers": [_build_engine(fleet, engine_image), _build_agent(fleet, settings)],
            "volumes": _build_volumes(spec),
        }
    }
    if spec.pod_template:
        pod = merge(pod, spec.pod_template.model_dump(mode="json", by_alias=True, exclude_unset=True))
    if spec.engine.device == "cuda":
        toleration = {"key": _accelerator(spec), "operator": "Exists", "effect": "NoSchedule"}
        pod["spec"]["tolerations"] = [*pod["spec"].get("tolerations", ()), toleration]
    # The agent is a native sidecar, but users override it under `containers`, where they would look for it.
    pod["spec"]["initContainers"].append(pod["spec"]["containers"].pop(1))
    merged: Manifest = merge(pod, {"metadata": {"labels": parts.selector(fleet.metadata.name, REPLICA)}})
    return merged


def _build_engine(fleet: RolloutReplica, image: str) -> Manifest:
    spec = fleet.spec
    environment = build_engine_environment(spec) | {
        "PYTHONPATH": _PLUGIN,
        # The image has no home or passwd entry for the pod's user, and torch's caches need both.
        "HOME": _HOME,
        "USER": "engine",
        FAILURE_FILE_VARIABLE: "/dev/termination-log",
    }
    index = {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}
    variables: list[Manifest] = [{"name": name, "value": value} for name, value in environment.items()]
    variables.append({"name": "REPLICA_INDEX", "valueFrom": index})
    gpus = {_accelerator(spec): spec.parallelism.tensor} if spec.engine.device == "cuda" else {}
    return {
        "name": "engine",
        "image": image,
        "command": ["vllm", "serve"],
        # With one seed for all, replicas would give the same samples for the same prompt.
        "args": [
            *map(parts.literal, build_engine_args(fleet.metadata.name, spec)),
            "--seed=$(REPLICA_INDEX)",
        ],
        "env": merge(variables, [variable.to_manifest() for variable in spec.engine.env], "env"),
        "resources": {"limits": gpus},
        "volumeMounts": [
            {"name": "plugin", "mountPath": _PLUGIN, "readOnly": True},
            {"name": "stage", "mountPath": _STAGE, "readOnly": True},
            {"name": "home", "mountPath": _HOME},
            {"name": "shm", "mountPath": "/dev/shm"},
            *_store_mounts(spec),
        ],
        "readinessProbe": parts.build_probe(agent.READY_PATH, agent.AGENT_PORT, period=2, failures=2),
        # This passes while the model loads, however long that takes, and outlasts a restart of the agent.
        "livenessProbe": parts.build_probe(agent.ENGINE_LIVE_PATH, agent.AGENT_PORT, period=10, failures=12),
        "lifecycle": {"preStop": {"exec": {"command": ["python3", "-c", _DRAIN]}}},
        "securityContext": parts.RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _build_agent(fleet: RolloutReplica, settings: Settings) -> Manifest:
    spec = fleet.spec
    args = [f"--ranks={spec.parallelism.tensor}", f"--stage={_STAGE}"]
    store, room = spec.weight_store, spec.host_copy.room(has_store=spec.weight_store is not None)
    if store:
        args.append(f"--store={store.uri}")
    container: Manifest = parts.build_own_container("agent", args, settings) | {
        "restartPolicy": "Always",
        "env": [parts.build_token_variable(fleet.metadata.name)],
        "ports": [{"name": "agent", "containerPort": agent.AGENT_PORT}],
        "volumeMounts": [{"name": "stage", "mountPath": _STAGE}, *_store_mounts(spec)],
        "livenessProbe": parts.build_probe(agent.AGENT_LIVE_PATH, agent.AGENT_PORT, period=10, failures=6),
    }
    if store and store.secret_name:
        container["envFrom"] = [{"secretRef": {"name": store.secret_name}}]
    if room:
        # Files in memory count against the container that writes them.
        resource = "memory" if spec.host_copy.medium is Medium.MEMORY else "ephemeral-storage"
        container["resources"]["requests"][resource] = room
    return container


def _build_volumes(spec: RolloutReplicaSpec) -> list[Manifest]:
    in_memory = ("shm", "stage") if spec.host_copy.medium is Medium.MEMORY else ("shm",)
    volumes: list[Manifest] = [
        {"name": name, "emptyDir": {"medium": "Memory"} if name in in_memory else {}}
        for name in ("plugin", "stage", "home", "shm")
    ]
    if spec.weight_store and spec.weight_store.claim_name:
        volumes.append(
            {"name": "store", "persistentVolumeClaim": {"claimName": spec.weight_store.claim_name}}
        )
    return volumes


def _store_mounts(spec: RolloutReplicaSpec) -> list[Manifest]:
    path = spec.weight_store and spec.weight_store.mount_path
    return [{"name": "store", "mountPath": str(path), "readOnly": True}] if path else []


def _accelerator(spec: RolloutReplicaSpec) -> str:
    return spec.engine.accelerator_resource or "nvidia.com/gpu"
