"""The pod that an agent runs in, for tests of how the two fit together."""

from datetime import UTC, datetime

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.specs.replica_pod import build_replica_pod
from rollout_fleet.controller.specs.settings import Settings


def pod_spec(**fleet_spec):
    metadata = {"name": "policy", "creationTimestamp": datetime.now(UTC)}
    fleet = RolloutReplica(metadata=metadata, spec={"model": "Qwen/Qwen3-8B"} | fleet_spec)
    return build_replica_pod(fleet, "vllm:1", Settings("fleet:1", {}))["spec"]
