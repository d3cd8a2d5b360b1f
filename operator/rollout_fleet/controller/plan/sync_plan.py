"""Decides which open WeightSync the replicas are to prove next, and what becomes of the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rollout_fleet.api.rollout_replica import WEIGHTS, SyncDefaults
from rollout_fleet.api.uris import TRANSFER_SCHEME
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync
from rollout_fleet.controller.plan.sync_verdicts import (
    FleetFacts,
    Verdict,
    describe_progress,
    judge,
    superseded_by,
)
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.replica import WeightUpdate


@dataclass(frozen=True)
class SyncPlan:
    candidate: WeightUpdate | None
    """The update that the replicas are to stage, and that one of them is to prove."""
    verdicts: dict[str, Verdict]
    """The verdict on every open sync, by its uid."""


def plan_syncs(syncs: Sequence[WeightSync], facts: FleetFacts) -> SyncPlan:
    """Judges each open sync, and chooses the candidate among those that may still be proven.

    The newest one wins, unless another is already under way. If that were dropped for a newer one, a fast
    trainer would never see a sync complete.
    """
    verdicts: dict[str, Verdict] = {}
    contenders: list[WeightSync] = []
    for sync in sorted(syncs, key=lambda sync: (sync.metadata.creation_timestamp, sync.metadata.name)):
        if verdict := judge(sync, facts):
            verdicts[sync.metadata.uid] = verdict
        else:
            contenders.append(sync)
    if not contenders:
        return SyncPlan(None, verdicts)

    newest = max(contenders, key=lambda sync: sync.version)
    active = next((sync for sync in contenders if _is_under_way(sync, facts)), newest)
    for sync in contenders:
        if sync is active:
            verdict = Verdict(SyncPhase.PROVING, "Proving", describe_progress(facts))
        elif sync.version < newest.version:
            verdict = superseded_by(newest.version)
        else:
            message = f"Waiting for {active.metadata.name} to be proven."
            verdict = Verdict(SyncPhase.PENDING, "Queued", message)
        verdicts[sync.metadata.uid] = verdict
    return SyncPlan(_build_update(active, facts.fleet.spec.sync_defaults), verdicts)


def _is_under_way(sync: WeightSync, facts: FleetFacts) -> bool:
    """Whether the sync is the candidate of a replica that could prove it.

    While no replica is in rotation and awake, none can, so the newest sync may as well take over.
    """
    is_awake = WEIGHTS not in facts.fleet.spec.asleep
    for replica in facts.replicas:
        candidate = replica.agent_specs[0].candidate if replica.agent_specs else None
        is_its_candidate = candidate is not None and candidate.id == sync.metadata.uid
        if is_its_candidate and ((replica.in_rotation and is_awake) or replica.pending_swaps):
            return True
    return False


def _build_update(sync: WeightSync, defaults: SyncDefaults) -> WeightUpdate:
    spec, transfer = sync.spec, sync.spec.source.transfer
    update = WeightUpdate(
        id=sync.metadata.uid,
        version=sync.version,
        uri=spec.source.uri,
        digest=spec.source.digest if spec.source.uri else BASE_DIGEST,
        policy=spec.in_flight_policy or defaults.in_flight_policy,
        max_paused=spec.max_paused or defaults.max_paused,
        timeout=spec.timeout_seconds or defaults.timeout_seconds,
        delta_base=spec.source.delta_base,
        model_name=spec.model_name,
    )
    if transfer is None:
        return update
    # Nobody reads transferred weights whole, so the id of their sync stands in for a digest.
    return replace(
        update,
        uri=f"{TRANSFER_SCHEME}:///{transfer.group}",
        digest=f"{TRANSFER_SCHEME}-{update.id}",
        receivers=transfer.replicas,
    )
