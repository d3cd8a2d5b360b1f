"""Decides the fleet's target, which replicas are in rotation, and whose turn it is to pause."""

from collections.abc import Sequence

from msgspec.structs import replace

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import WEIGHTS, FleetState, RolloutReplicaSpec
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.controller.plan.peer_plan import plan_peers
from rollout_fleet.controller.plan.views import ReplicaView
from rollout_fleet.protocol.replica import BASE_UPDATE, AgentSpec, AgentStatus, WeightUpdate
from rollout_fleet.protocol.target_history import HISTORY, TargetHistory


def adopt_proven(targets: TargetHistory, replicas: Sequence[ReplicaView], now: float) -> TargetHistory:
    """The one way that a release becomes the target: some replica has proven it.

    This needs no memory of who was asked to, so it holds across a restart of the operator or a lost ledger.
    """
    agent_statuses = filter(None, (replica.latest_status for replica in replicas))
    updates = {
        each.id: each
        for agent_status in agent_statuses
        for each in (agent_status.agent_spec.target, agent_status.proven)
        if each
    }
    for update in updates.values():
        targets = targets.advance(update, now)
    return targets


def find_min_version(targets: TargetHistory, replicas: Sequence[ReplicaView], now: float) -> WeightVersion:
    """Returns the newest version that has reached everyone in rotation, or whose time to do so is up.

    A replica below the floor leaves rotation and swaps with no permit. So the floor never passes one that is
    only waiting for its turn, or whose turn is not over: that would break the limit of `maxPaused`.
    """
    target = targets.target
    behind = _behind(replicas, target)
    if not behind:
        return target.version
    overdue = [entry for entry in targets.entries if now > entry.since + entry.update.timeout]
    if len(targets.entries) == HISTORY:
        overdue.append(targets.entries[0])  # with frequent syncs, it drops out before its time is up
    due = max((entry.update.version for entry in overdue), default=BASE_VERSION)
    known = max(
        (agent_status.agent_spec.min_version for agent_status in _reports(replicas)), default=BASE_VERSION
    )
    if due <= known:
        return known
    swapping = (each for each in behind if each.pending_swaps and not _has_overrun(each, target))
    on_time = (
        agent_status.serving
        for agent_status in _reports([*_able(behind, target), *swapping])
        if agent_status.serving
    )
    return max(known, min((due, *on_time)))


def has_rolled_out(target: WeightUpdate, min_version: WeightVersion, replicas: Sequence[ReplicaView]) -> bool:
    """Whether gateways send requests only to replicas that have the target.

    Gateways learn the floor from the agents. So a replica that may be behind is shut out only once some agent
    has reported that floor, and not while the operator is cut off from all of them. A silent one may be
    serving even if its pod is not ready, since a node that is cut off looks like a dead one.
    """
    if min_version < target.version:
        return False
    if any(agent_status.agent_spec.min_version >= target.version for agent_status in _reports(replicas)):
        return True
    silent = (replica for replica in replicas if replica.pod.agent_url and not replica.agent_status)
    return not _behind(replicas, target) and all(_has_finished(each.last_status, target) for each in silent)


def plan_agent_specs(
    spec: RolloutReplicaSpec,
    targets: TargetHistory,
    candidate: WeightUpdate | None,
    min_version: WeightVersion,
    replicas: Sequence[ReplicaView],
) -> dict[str, AgentSpec]:
    """By pod uid."""
    target = targets.target
    permits = {} if WEIGHTS in spec.asleep else _plan_permits(spec, targets, candidate, replicas)
    peers = plan_peers(replicas, target, candidate)
    updates = (*(entry.update for entry in targets.entries), candidate)
    names = tuple(dict.fromkeys(each.model_name for each in updates if each and each.model_name))
    shared = AgentSpec(
        target,
        candidate,
        None,
        min_version,
        spec.state,
        spec.pause_policy,
        (),
        spec.asleep,
        spec.sleep_level,
        names,
        spec.paused_until.timestamp() if spec.paused_until and spec.state is FleetState.PAUSED else None,
    )
    permits = _spent_permits(replicas) | permits
    return {
        pod.uid: replace(
            shared,
            may_swap_to=permits.get(pod.uid),
            peers=peers.get(pod.uid, ()),
            model_revision=targets.commits.get(pod.model_revision),
        )
        for pod in (replica.pod for replica in replicas)
    }


def _plan_permits(
    spec: RolloutReplicaSpec,
    targets: TargetHistory,
    candidate: WeightUpdate | None,
    replicas: Sequence[ReplicaView],
) -> dict[str, str]:
    """Replicas that lack the target go first, so that new candidates cannot starve them."""
    target = targets.target
    permits = _kept_permits(replicas, [update for update in (candidate, target) if update])
    busy = sum(not _has_overrun(each, target) for each in replicas if each.in_rotation and each.pending_swaps)

    room = resolve_count(target.max_paused, spec.replicas) - busy
    for replica in [replica for replica in _able(replicas, target) if replica.in_rotation][: max(room, 0)]:
        permits[replica.pod.uid] = target.id
        busy += 1

    # One proof at a time, even of a sync that was deleted: two could give one version two contents.
    proven = {BASE_UPDATE.id, *(entry.update.id for entry in targets.entries)}
    if candidate is None or any(replica.pending_swaps - proven for replica in replicas):
        return permits
    if any(_may_land_rival(replica, candidate) for replica in replicas):
        return permits
    free = [replica for replica in _able(replicas, candidate) if replica.pod.uid not in permits]
    if candidate.group:
        canaries = free if len(free) == candidate.receivers else []  # a broadcast takes all or none
    elif busy < resolve_count(candidate.max_paused, spec.replicas):
        canaries = [replica for replica in free if replica.can_be_canary(target)][:1]
    else:
        canaries = []
    return permits | {canary.pod.uid: candidate.id for canary in canaries}


def _may_land_rival(replica: ReplicaView, candidate: WeightUpdate) -> bool:
    """Whether the replica, though long silent, may serve other contents under the candidate's version."""
    others = (agent_spec.candidate for agent_spec in replica.agent_specs)
    rivals = (
        each for each in others if each and each.id != candidate.id and each.version == candidate.version
    )
    return any(replica.may_yet_serve(rival.id) for rival in rivals)


def _kept_permits(replicas: Sequence[ReplicaView], updates: Sequence[WeightUpdate]) -> dict[str, str]:
    return {
        replica.pod.uid: update.id
        for replica in replicas
        for update in updates
        if update.id in replica.pending_swaps
        and replica.agent_specs
        and replica.agent_specs[0].may_swap_to == update.id
    }


def _spent_permits(replicas: Sequence[ReplicaView]) -> dict[str, str]:
    """These allow nothing, and to take them back would cost a push to each replica at each sync."""
    return {
        replica.pod.uid: agent_status.proven.id
        for replica in replicas
        if (agent_status := replica.agent_status)
        and agent_status.proven
        and agent_status.agent_spec.may_swap_to == agent_status.proven.id
    }


def _able(replicas: Sequence[ReplicaView], update: WeightUpdate) -> list[ReplicaView]:
    """Replicas that lack the release, have it staged, and are not busy with a swap."""
    return [
        replica
        for replica in replicas
        if (agent_status := replica.agent_status)
        and update.id in agent_status.staged
        and update.id not in agent_status.failures
        and (agent_status.proven is None or agent_status.proven.version < update.version)
        and not replica.pending_swaps
    ]


def _behind(replicas: Sequence[ReplicaView], target: WeightUpdate) -> list[ReplicaView]:
    return [each for each in replicas if each.in_rotation and not _has_finished(each.agent_status, target)]


def _has_overrun(replica: ReplicaView, target: WeightUpdate) -> bool:
    """Whether a replica with an open swap has used up its turn, so that the others need not wait for it."""
    return replica.turn_seconds > target.timeout and not _has_finished(replica.agent_status, target)


def _has_finished(agent_status: AgentStatus | None, update: WeightUpdate) -> bool:
    return bool(
        agent_status
        and (serving := agent_status.serving)
        and serving >= update.version
        and agent_status.swapping != update.id
    )


def _reports(replicas: Sequence[ReplicaView]) -> list[AgentStatus]:
    return [replica.agent_status for replica in replicas if replica.agent_status]
