"""Decides which agent each copies weights from, so that a fleet of any size reads the store once."""

from collections.abc import Sequence

from rollout_fleet.controller.views import ReplicaView
from rollout_fleet.protocol.replica import Release

FAN_OUT = 4


def plan_peers(
    replicas: Sequence[ReplicaView], target: Release, candidate: Release | None
) -> dict[str, tuple[str, ...]]:
    """By pod uid. The agents form a tree, with those nearest the root that are likeliest to have weights."""

    def rank(replica: ReplicaView) -> tuple[bool | str, ...]:
        report = replica.report
        assert report
        return (
            candidate is None or candidate.uri not in report.uploads,
            target.uri not in report.uploads or target.id in report.failures,
            not report.in_rotation,
            report.proven is None or target.id in report.failures,
            replica.pod.name,
        )

    members = sorted((each for each in replicas if each.report and each.pod.agent_url), key=rank)
    urls = [member.pod.agent_url or "" for member in members]
    return {
        member.pod.uid: (urls[(place - 1) // FAN_OUT],) for place, member in enumerate(members) if place > 0
    }
