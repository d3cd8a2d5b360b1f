"""Decides which pods to replace because the spec has changed, or because they loaded another commit."""

from collections.abc import Collection, Sequence

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.revision_plan import has_missed_commit
from rollout_fleet.controller.plan.views import PodView, ReplicaView


def plan_replacements(
    spec: RolloutReplicaSpec, spec_hash: str, replicas: Sequence[ReplicaView], spared: Collection[str] = ()
) -> list[PodView]:
    """Outdated replicas that serve nothing go at once. A new one that never becomes ready stops the rest.

    `spared` names the leaders of the replicas that must stay for now.
    """
    due = [each for each in replicas if find_outdated(each, spec_hash) and each.pod.name not in spared]
    if not due:
        return []
    # In a fixed order, so that a pass which has not yet seen the last deletion picks the same pods again.
    due.sort(key=lambda replica: replica.pod.name)
    serving = [replica for replica in due if _is_serving(replica)]
    idle = [replica for replica in due if not _is_serving(replica)]
    # The trainers of a hybrid fleet are one job, which cannot run on a mix of old and new pods.
    limit = spec.update_strategy.max_unavailable if spec.hybrid is None else len(replicas) + spec.replicas
    room = resolve_count(limit, spec.replicas) - max(spec.replicas - sum(map(_is_serving, replicas)), 0)
    going = [*idle, *serving[: max(room, 0)]]
    return [pod for replica in going for pod in find_outdated(replica, spec_hash) if not pod.terminating]


def find_outdated(replica: ReplicaView, spec_hash: str) -> list[PodView]:
    """Returns those of a replica's pods that must be made anew."""
    if has_missed_commit(replica):
        return list(replica.pods)
    if not replica.followers:
        return [] if replica.pod.spec_hash == spec_hash else [replica.pod]
    if _is_serving(replica) and replica.is_from(spec_hash):
        return []
    # A pod that was made again after an upgrade may have another vLLM than the rest, and not start with them.
    newest = max(replica.pods, key=lambda pod: pod.created)
    return [
        pod
        for pod in replica.pods
        if pod.spec_hash != spec_hash or (newest.spec_hash == spec_hash and pod.revision != newest.revision)
    ]


def _is_serving(replica: ReplicaView) -> bool:
    return replica.in_rotation and not replica.terminating
