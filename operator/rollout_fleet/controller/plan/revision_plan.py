"""Keeps all replicas of a hub model on one commit, though its branch or tag may move.

The first engine to start decides. Its commit is saved with the targets, every agent serves only on that
commit, and later pods are made with it in place of the branch.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.views import ReplicaView
from rollout_fleet.protocol.target_history import TargetHistory


def adopt_commits(
    targets: TargetHistory, spec: RolloutReplicaSpec, replicas: Sequence[ReplicaView]
) -> TargetHistory:
    """Returns the history with a commit for each revision that the spec or a pod names, and for no other.

    What agents were told comes before what their engines loaded, so losing the history changes no commit.
    """
    in_use = {spec.engine.revision or "", *(replica.pod.model_revision for replica in replicas)}
    commits = {revision: commit for revision, commit in targets.commits.items() if revision in in_use}
    undecided = [
        (replica.pod.model_revision, replica.agent_status)
        for replica in replicas
        if replica.agent_status and replica.pod.model_revision not in commits
    ]
    told = [(revision, status.agent_spec.model_revision) for revision, status in undecided]
    loaded = [(revision, status.model_revision) for revision, status in undecided]
    for revision, commit in (*told, *loaded):
        if commit:
            commits.setdefault(revision, commit)
    return replace(targets, commits=commits)


def find_commit(targets: TargetHistory, spec: RolloutReplicaSpec) -> str | None:
    """Returns the commit that new pods are to load, once that is known."""
    return targets.commits.get(spec.engine.revision or "")


def has_missed_commit(replica: ReplicaView) -> bool:
    """Whether the engine has loaded another commit than the fleet's, which a new pod would put right."""
    status = replica.agent_status
    if status is None or status.model_revision is None:
        return False
    wanted = status.agent_spec.model_revision
    return wanted not in (None, status.model_revision, replica.pod.model_commit)
