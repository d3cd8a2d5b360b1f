"""Decides which agent each copies weights from, so that a fleet of any size reads the store once."""

from collections.abc import Sequence

from rollout_fleet.controller.plan.views import ReplicaView
from rollout_fleet.protocol.replica import WeightUpdate

FAN_OUT = 4


def plan_peers(
    replicas: Sequence[ReplicaView], target: WeightUpdate, candidate: WeightUpdate | None
) -> dict[str, tuple[str, ...]]:
    """By pod uid. The agents form a tree, with those nearest the root that are likeliest to have weights."""

    def rank(replica: ReplicaView) -> tuple[bool | str, ...]:
        agent_status = replica.agent_status
        assert agent_status
        return (
            candidate is None or candidate.uri not in agent_status.uploads,
            target.uri not in agent_status.uploads or target.id in agent_status.failures,
            not agent_status.in_rotation,
            agent_status.proven is None or target.id in agent_status.failures,
            replica.pod.name,
        )

    members = sorted((each for each in replicas if each.agent_status and each.pod.agent_url), key=rank)
    urls = [member.pod.agent_url or "" for member in members]
    return {
        member.pod.uid: (urls[(place - 1) // FAN_OUT],) for place, member in enumerate(members) if place > 0
    }
