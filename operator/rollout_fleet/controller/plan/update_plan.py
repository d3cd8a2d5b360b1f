"""Decides which pods to replace because the spec has changed, or because they loaded another commit."""

from collections.abc import Collection, Sequence

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.revision_plan import has_missed_commit
from rollout_fleet.controller.plan.views import PodView, ReplicaView


def plan_replacements(
    spec: RolloutReplicaSpec, spec_hash: str, replicas: Sequence[ReplicaView], spared: Collection[str] = ()
) -> list[PodView]:
    """Returns the pods to replace now. `spared` names the leaders of the replicas that must stay.

    Outdated replicas that serve nothing go at once. The others go as `maxUnavailable` allows, so a new
    replica that never becomes ready stops the update.
    """
    outdated = [each for each in replicas if find_outdated(each, spec_hash) and each.pod.name not in spared]
    if not outdated:
        return []
    # The order is fixed, so that a reconcile that has not yet seen the last deletion picks the same pods.
    outdated.sort(key=lambda replica: replica.pod.name)
    serving = [replica for replica in outdated if _is_serving(replica)]
    idle = [replica for replica in outdated if not _is_serving(replica)]
    going = idle + serving[: _count_replaceable(spec, replicas)]
    return [pod for replica in going for pod in find_outdated(replica, spec_hash) if not pod.terminating]


def find_outdated(replica: ReplicaView, spec_hash: str) -> list[PodView]:
    """Returns those of a replica's pods that must be replaced."""
    if has_missed_commit(replica):
        return list(replica.pods)
    if not replica.followers:
        return [] if replica.pod.spec_hash == spec_hash else [replica.pod]
    if _is_serving(replica) and replica.is_made_from(spec_hash):
        return []
    # A pod that was made after an upgrade may have another vLLM than the rest, and fail to start with them.
    newest = max(replica.pods, key=lambda pod: pod.created)
    return [
        pod
        for pod in replica.pods
        if pod.spec_hash != spec_hash or (newest.spec_hash == spec_hash and pod.revision != newest.revision)
    ]


def _count_replaceable(spec: RolloutReplicaSpec, replicas: Sequence[ReplicaView]) -> int:
    """Returns how many serving replicas may be taken out of rotation now."""
    if spec.hybrid:
        return len(replicas)  # Its trainers are one job, which cannot run on a mix of old and new pods.
    unavailable = max(spec.replicas - sum(map(_is_serving, replicas)), 0)
    return max(resolve_count(spec.update_strategy.max_unavailable, spec.replicas) - unavailable, 0)


def _is_serving(replica: ReplicaView) -> bool:
    return replica.in_rotation and not replica.terminating
