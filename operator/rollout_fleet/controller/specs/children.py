"""Builds the objects that belong to a fleet. They go with it by owner reference, not by finalizer."""

import base64
from dataclasses import dataclass

from rollout_fleet.api import names
from rollout_fleet.api.meta import API_GROUP, FLEET_LABEL, GATEWAY, REPLICA, Manifest, resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.specs import pod_parts as parts
from rollout_fleet.controller.specs.hybrid_pod import build_gpu_claim
from rollout_fleet.controller.specs.merge import merge
from rollout_fleet.controller.specs.replica_pod import build_replica_pod
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.specs.spec_hash import spec_hash
from rollout_fleet.kube import kinds
from rollout_fleet.protocol.bridge import fleet_path
from rollout_fleet.protocol.http import LIVE_PATH
from rollout_fleet.protocol.keys import API_KEY_VARIABLE
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.protocol.target_history import TargetHistory
from rollout_fleet.runtime.http.exposition import METRICS_PORT

SPEC_HASH_ANNOTATION = f"{API_GROUP}/spec-hash"
MODEL_REVISION_ANNOTATION = f"{API_GROUP}/model-revision"
MODEL_COMMIT_ANNOTATION = f"{API_GROUP}/model-commit"
TRAINER_LABEL = f"{API_GROUP}/trainer-of"
"""A pod that has the fleet's name under it may reach every port, as a direct transfer must."""
_GATEWAY_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Child:
    kind: kinds.Kind
    manifest: Manifest

    @property
    def key(self) -> tuple[str, str]:
        return self.kind.name, self.manifest["metadata"]["name"]


def build_secret(fleet: RolloutReplica, name: str, key: str, value: str) -> Child:
    return _child(fleet, kinds.SECRET, name, data={key: base64.b64encode(value.encode()).decode()})


def build_ledger(fleet: RolloutReplica, targets: TargetHistory) -> Child:
    return _child(
        fleet, kinds.CONFIG_MAP, names.ledger_config_map(fleet.metadata.name), data=targets.to_data()
    )


def build_stateful_set(
    fleet: RolloutReplica, token: str, engine_image: str, settings: Settings, commit: str | None = None
) -> Child:
    """New pods load `commit` of a hub model. It is no part of the hash, so it replaces no running pod."""
    name = fleet.metadata.name
    annotations = {
        SPEC_HASH_ANNOTATION: spec_hash(fleet, token),
        MODEL_REVISION_ANNOTATION: fleet.spec.engine.revision,
        MODEL_COMMIT_ANNOTATION: commit,
    }
    pod = build_replica_pod(_at_commit(fleet, commit) if commit else fleet, engine_image, settings)
    spec = {
        "replicas": fleet.spec.pods,
        "serviceName": names.replica_service(name),
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": parts.selector(name, REPLICA)},
        "template": merge(pod, {"metadata": {"annotations": annotations}}),
    }
    return _child(fleet, kinds.STATEFUL_SET, name, spec=spec)


def build_services(fleet: RolloutReplica) -> list[Child]:
    name = fleet.metadata.name
    gateway = {
        "type": fleet.spec.gateway.service_type,
        "selector": parts.selector(name, GATEWAY),
        "ports": [{"name": "http", "port": names.GATEWAY_PORT}],
    }
    replicas = {
        "clusterIP": "None",
        # Gateways hear of readiness from the agents themselves, far sooner than DNS could tell them.
        "publishNotReadyAddresses": True,
        "selector": parts.selector(name, REPLICA),
        "ports": [{"name": "agent", "port": AGENT_PORT}],
    }
    return [
        _child(fleet, kinds.SERVICE, name, spec=gateway),
        _child(fleet, kinds.SERVICE, names.replica_service(name), spec=replicas),
    ]


def build_gateway(fleet: RolloutReplica, token: str, api_key: str, settings: Settings) -> Child:
    name, labels = fleet.metadata.name, parts.selector(fleet.metadata.name, GATEWAY)
    args = [
        f"--fleet={name}",
        f"--agents={parts.pod_domain(fleet)}",
        f"--auth={fleet.spec.gateway.auth}",
        f"--metrics-port={METRICS_PORT}",
        f"--shutdown-seconds={_GATEWAY_GRACE_SECONDS}",
    ]
    if settings.bridge_url:
        args.append(f"--bridge={settings.bridge_url}{fleet_path(fleet.metadata.namespace, name)}")
    container = parts.build_own_container("gateway", args, settings) | {
        "env": [
            parts.build_token_variable(name),
            parts.build_secret_variable(API_KEY_VARIABLE, names.api_key_secret(name), names.API_KEY_KEY),
        ],
        "ports": [
            {"name": "http", "containerPort": names.GATEWAY_PORT},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        "readinessProbe": parts.build_probe(LIVE_PATH, names.GATEWAY_PORT, period=2, failures=3),
        "livenessProbe": parts.build_probe(LIVE_PATH, names.GATEWAY_PORT, period=10, failures=6),
        # Nodes go on sending new connections for a moment after the pod is deleted.
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    pod = parts.build_pod_basics(settings) | {
        "containers": [container],
        "terminationGracePeriodSeconds": _GATEWAY_GRACE_SECONDS,
        "topologySpreadConstraints": [spread],
    }
    spec = {
        "replicas": fleet.spec.gateway.replicas,
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {
                "labels": labels,
                "annotations": {SPEC_HASH_ANNOTATION: parts.short_hash([token, api_key])},
            },
            "spec": pod,
        },
    }
    return _child(fleet, kinds.DEPLOYMENT, names.gateway_deployment(name), spec=spec)


def build_budgets(fleet: RolloutReplica) -> list[Child]:
    """A replica's pods are ready as one. Once one is evicted the rest may follow, and no other's."""
    name, spec = fleet.metadata.name, fleet.spec
    limits = {
        (name, REPLICA): resolve_count(spec.update_strategy.max_unavailable, spec.replicas),
        (names.gateway_deployment(name), GATEWAY): 1,
    }
    return [
        _child(
            fleet,
            kinds.DISRUPTION_BUDGET,
            own_name,
            spec={
                "maxUnavailable": limit,
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
                "selector": {"matchLabels": parts.selector(name, component)},
            },
        )
        for (own_name, component), limit in limits.items()
    ]


def build_network_policy(fleet: RolloutReplica) -> Child:
    """vLLM's ranks take pickles from whoever reaches their ports. The agent's port asks for the token."""
    name = fleet.metadata.name
    replicas = {"matchLabels": parts.selector(name, REPLICA)}
    trusted = [{"podSelector": replicas}, {"podSelector": {"matchLabels": {TRAINER_LABEL: name}}}]
    spec = {
        "podSelector": replicas,
        "policyTypes": ["Ingress"],
        "ingress": [{"ports": [{"protocol": "TCP", "port": AGENT_PORT}]}, {"from": trusted}],
    }
    return _child(fleet, kinds.NETWORK_POLICY, names.replica_service(name), spec=spec)


def build_claim_template(fleet: RolloutReplica) -> Child | None:
    claim = build_gpu_claim(fleet)
    return _child(fleet, kinds.CLAIM_TEMPLATE, claim[0], spec=claim[1]) if claim else None


def _at_commit(fleet: RolloutReplica, commit: str) -> RolloutReplica:
    engine = fleet.spec.engine.model_copy(update={"revision": commit})
    return fleet.model_copy(update={"spec": fleet.spec.model_copy(update={"engine": engine})})


def _child(fleet: RolloutReplica, kind: kinds.Kind, name: str, **body: object) -> Child:
    owner = kinds.ROLLOUT_REPLICA.type_meta() | {"name": fleet.metadata.name, "uid": fleet.metadata.uid}
    metadata = {
        "name": name,
        "labels": {FLEET_LABEL: fleet.metadata.name, "app.kubernetes.io/managed-by": "rollout-fleet"},
        "ownerReferences": [{**owner, "controller": True}],
    }
    return Child(kind, {"metadata": metadata, **body})
