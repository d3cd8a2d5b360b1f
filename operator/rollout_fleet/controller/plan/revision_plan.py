"""Keeps all replicas of a hub model on one commit, though its branch or tag may move.

The first engine to start decides. Its commit is saved in the ledger, every agent serves only on that commit,
and later pods are made with it in place of the branch.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.views import ReplicaView
from rollout_fleet.protocol.target_history import TargetHistory


def adopt_commits(
    targets: TargetHistory, spec: RolloutReplicaSpec, replicas: Sequence[ReplicaView]
) -> TargetHistory:
    """Records a commit for each revision that the spec or a pod names, and forgets the other revisions.

    What agents have been told comes before what their engines loaded, so a lost ledger changes nothing.
    """
    in_use = {spec.engine.revision or "", *(replica.pod.model_revision for replica in replicas)}
    commits = {revision: commit for revision, commit in targets.commits.items() if revision in in_use}
    undecided = (replica for replica in replicas if replica.pod.model_revision not in commits)
    agent_statuses = [(each.pod.model_revision, each.agent_status) for each in undecided if each.agent_status]
    told = [(revision, agent_status.agent_spec.model_revision) for revision, agent_status in agent_statuses]
    loaded = [(revision, agent_status.model_revision) for revision, agent_status in agent_statuses]
    for revision, commit in (*told, *loaded):
        if commit:
            commits.setdefault(revision, commit)
    return replace(targets, commits=commits)


def find_commit(targets: TargetHistory, spec: RolloutReplicaSpec) -> str | None:
    """Returns the commit that new pods are to load, once that is known."""
    return targets.commits.get(spec.engine.revision or "")


def has_missed_commit(replica: ReplicaView) -> bool:
    """Whether the engine has loaded another commit, in a pod that was not made with the right one."""
    agent_status = replica.agent_status
    if agent_status is None or agent_status.model_revision is None:
        return False
    return agent_status.agent_spec.model_revision not in (
        None,
        agent_status.model_revision,
        replica.pod.model_commit,
    )
