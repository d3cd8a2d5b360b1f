"""Builds a WeightSync's status. Its size does not depend on the number of replicas."""

from collections.abc import Sequence

from rollout_fleet.api.weight_sync import (
    MAX_TIMED_SYNCS,
    ApplyMethod,
    SyncPhase,
    WeightSync,
    WeightSyncStatus,
)
from rollout_fleet.controller.plan.sync_plan import Verdict
from rollout_fleet.controller.plan.views import Problem, ReplicaView
from rollout_fleet.controller.status.conditions import build_condition, timestamp

_DELETIONS_IN_A_PASS = 20


def build_sync_status(
    sync: WeightSync, verdict: Verdict, replicas: Sequence[ReplicaView], now: float
) -> WeightSyncStatus:
    phase, generation = verdict.phase, sync.metadata.generation
    why = Problem(verdict.reason, verdict.message)
    truths = {
        "Complete": (phase is SyncPhase.COMPLETE, why),
        "Failed": (None, verdict.failure) if verdict.failure else (phase is SyncPhase.FAILED, why),
        "Finished": (phase.is_final, why),
    }
    agent_statuses = [replica.agent_status for replica in replicas if replica.agent_status]
    swaps = [
        r.last_swap for r in agent_statuses if r.last_swap and r.last_swap.update_id == sync.metadata.uid
    ]

    # A replica reports only its last swap, so what earlier passes saw is kept.
    steps = dict(sync.status.step_seconds or {})
    for swap in swaps:
        for name, seconds in swap.step_seconds.items():
            steps[name] = max(steps.get(name, 0), round(seconds, 3))
    pause = max([sync.status.longest_pause_seconds or 0, *(round(swap.pause_seconds, 3) for swap in swaps)])
    methods = {sync.status.apply_method, *(swap.method for swap in swaps)}
    proven = verdict.digest or sync.status.digest

    return WeightSyncStatus(
        observed_generation=generation,
        conditions=[
            build_condition(sync.status, name, holds, cause.reason, cause.message, generation, now)
            for name, (holds, cause) in truths.items()
        ],
        phase=phase,
        digest=proven,
        replicas=sum(replica.in_rotation for replica in replicas),
        updated_replicas=sum(agent_status.serving == sync.version for agent_status in agent_statuses)
        if proven
        else 0,
        bytes=max(sync.status.bytes or 0, sum(swap.bytes for swap in swaps)) or None,
        peer_bytes=max(sync.status.peer_bytes or 0, sum(swap.peer_bytes for swap in swaps)) or None,
        apply_method=next((each for each in (ApplyMethod.RELOAD, *ApplyMethod) if each in methods), None),
        step_seconds=steps or None,
        longest_pause_seconds=pause if steps else None,
        completion_time=timestamp(now) if phase.is_final else None,
    )


def find_expired(syncs: Sequence[WeightSync], now: float) -> list[WeightSync]:
    """A fast trainer's syncs would otherwise pile up in etcd and in the operator's memory."""
    timed = [
        (finished, sync.version, ttl, sync)
        for sync in syncs
        if (finished := sync.status.completion_time)
        and (ttl := sync.spec.ttl_seconds_after_finished) is not None
    ]
    timed.sort(key=lambda each: each[:2], reverse=True)
    return [
        sync
        for place, (finished, _, ttl, sync) in enumerate(timed)
        if place >= MAX_TIMED_SYNCS or now >= finished.timestamp() + ttl
    ][:_DELETIONS_IN_A_PASS]
