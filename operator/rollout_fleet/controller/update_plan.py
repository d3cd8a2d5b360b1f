"""Decides which pods to replace: after a change to the spec, or because their node is gone."""

from collections.abc import Sequence

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.views import PodView, ReplicaView

STUCK_SECONDS = 15
"""A kubelet that works removes a pod within so long of the end of its grace period."""


def plan_replacements(
    spec: RolloutReplicaSpec, spec_hash: str, replicas: Sequence[ReplicaView]
) -> list[PodView]:
    """Outdated replicas that serve nothing go at once. A new one that never becomes ready stops the rest."""
    if all(replica.pod.spec_hash == spec_hash and not replica.followers for replica in replicas):
        return []
    # In a fixed order, so that a pass which has not yet seen the last deletion picks the same pods again.
    ordered = sorted(replicas, key=lambda replica: replica.pod.name)
    serving = [replica for replica in ordered if replica.in_rotation and not replica.terminating]
    idle = [replica for replica in ordered if not replica.in_rotation or replica.terminating]
    # The trainers of a hybrid fleet are one job, which cannot run on a mix of old and new pods.
    limit = spec.update_strategy.max_unavailable if spec.hybrid is None else len(replicas) + spec.replicas
    room = resolve_count(limit, spec.replicas) - max(spec.replicas - len(serving), 0)
    due = [replica for replica in serving if not replica.is_from(spec_hash)][: max(room, 0)]
    return [pod for replica in (*idle, *due) for pod in _outdated(replica, spec_hash) if not pod.terminating]


def find_stuck(replicas: Sequence[ReplicaView], now: float) -> list[PodView]:
    """On a dead node nobody confirms a deletion, and the StatefulSet makes no successor until then."""
    return [pod for replica in replicas for pod in replica.pods if pod.due and now > pod.due + STUCK_SECONDS]


def _outdated(replica: ReplicaView, spec_hash: str) -> list[PodView]:
    """A pod that was made again after an upgrade may have another vLLM than the rest of its replica."""
    newest = max(replica.pods, key=lambda pod: pod.created)
    return [
        pod
        for pod in replica.pods
        if pod.spec_hash != spec_hash or (newest.spec_hash == spec_hash and pod.revision != newest.revision)
    ]
