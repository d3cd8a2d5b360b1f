"""Builds the RolloutReplica that a test's plan or manifest is made from."""

from rollout_fleet.api.rollout_replica import RolloutReplica


def fleet(**spec):
    metadata = {"name": "policy", "creationTimestamp": 0}
    return RolloutReplica(metadata=metadata, spec={"model": "Qwen/Qwen3-8B"} | spec)
