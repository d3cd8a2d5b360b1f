"""Decides which agent each agent copies weights from, so that a fleet of any size reads the store once."""

from collections.abc import Sequence

from rollout_fleet.controller.plan.views import ReplicaView
from rollout_fleet.protocol.replica import AgentStatus, WeightUpdate

FAN_OUT = 4
"""The most agents that copy from one agent."""


def plan_peers(
    replicas: Sequence[ReplicaView], target: WeightUpdate, candidate: WeightUpdate | None
) -> dict[str, tuple[str, ...]]:
    """Returns the URL of each agent's parent, by the uid of its pod. The root has none, and reads the store.

    The agents that answer form a tree, in which those most likely to have the weights are nearest the root.
    """
    agents = sorted(
        (_distance_from_weights(status, target, candidate), replica.pod.name, replica.pod.uid, url)
        for replica in replicas
        if (status := replica.agent_status) and (url := replica.pod.agent_url)
    )
    urls = [url for _, _, _, url in agents]
    return {uid: (urls[(index - 1) // FAN_OUT],) for index, (_, _, uid, _) in enumerate(agents) if index > 0}


def _distance_from_weights(
    status: AgentStatus, target: WeightUpdate, candidate: WeightUpdate | None
) -> tuple[bool, ...]:
    """Returns a sort key that puts the holder of an upload first, and then the replicas that serve."""
    has_failed = target.id in status.failures
    has_candidate_upload = candidate is not None and candidate.uri in status.uploads
    has_target_upload = target.uri in status.uploads and not has_failed
    has_served = status.proven is not None and not has_failed
    return not has_candidate_upload, not has_target_upload, not status.in_rotation, not has_served
