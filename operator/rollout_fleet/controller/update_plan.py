"""Decides which pods to replace after a change to the spec."""

from collections.abc import Sequence

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.views import PodView, ReplicaView


def plan_replacements(
    spec: RolloutReplicaSpec, spec_hash: str, replicas: Sequence[ReplicaView]
) -> list[PodView]:
    """Outdated pods that serve nothing go at once. A new pod that never becomes ready stops the rest."""
    live = [replica for replica in replicas if not replica.pod.terminating]
    outdated = [replica for replica in live if replica.pod.spec_hash != spec_hash]
    unavailable = spec.replicas - sum(replica.in_rotation for replica in live)
    room = resolve_count(spec.update_strategy.max_unavailable, spec.replicas) - max(unavailable, 0)
    idle = [replica.pod for replica in outdated if not replica.in_rotation]
    # In a fixed order, so that a pass which has not yet seen the last deletion picks the same pods again.
    serving = sorted((replica.pod for replica in outdated if replica.in_rotation), key=lambda pod: pod.name)
    return idle + serving[: max(room, 0)]
