"""Decides what becomes of each open WeightSync, and which one the replicas should prove next."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollout_fleet.api.rollout_replica import RolloutReplica, SyncDefaults
from rollout_fleet.api.uris import UPLOAD_SCHEME, parts_inside, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync
from rollout_fleet.controller.views import ReplicaView
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.ledger import Ledger
from rollout_fleet.protocol.replica import Release

_ENGINE_FAILURES = 2
"""One engine may break by chance. Weights that break two are not tried on a third."""


@dataclass(frozen=True)
class Verdict:
    phase: SyncPhase
    reason: str
    message: str
    digest: str | None = None


@dataclass(frozen=True)
class SyncPlan:
    candidate: Release | None
    verdicts: dict[str, Verdict]
    """By uid, for every open sync."""


@dataclass(frozen=True)
class FleetFacts:
    fleet: RolloutReplica
    ledger: Ledger
    floor: WeightVersion
    replicas: Sequence[ReplicaView]
    now: float


def plan_syncs(syncs: Sequence[WeightSync], facts: FleetFacts) -> SyncPlan:
    verdicts: dict[str, Verdict] = {}
    contenders: list[WeightSync] = []
    for sync in sorted(syncs, key=lambda sync: (sync.metadata.creation_timestamp, sync.metadata.name)):
        if verdict := _as_target(sync, facts) or _refusal(sync, facts) or _failure(sync, facts):
            verdicts[sync.metadata.uid] = verdict
        else:
            contenders.append(sync)
    if not contenders:
        return SyncPlan(None, verdicts)

    # One that is under way is never dropped for a newer one, or a fast trainer would see none land.
    newest = max(contenders, key=lambda sync: sync.version)
    active = next((sync for sync in contenders if _is_under_way(sync, facts)), newest)
    for sync in contenders:
        if sync is active:
            verdict = Verdict(SyncPhase.PROVING, "Proving", _progress(facts))
        elif sync.version < newest.version:
            verdict = _superseded(newest.version)
        else:
            verdict = Verdict(
                SyncPhase.PENDING, "Queued", f"Waiting for {active.metadata.name} to be proven."
            )
        verdicts[sync.metadata.uid] = verdict
    return SyncPlan(_release_of(active, facts.fleet.spec.sync_defaults), verdicts)


def judge_without_fleet(sync: WeightSync, now: float) -> Verdict:
    """`kubectl apply` may create a sync before its fleet, so it waits."""
    message = f"There is no RolloutReplica named {sync.spec.rollout_replica_ref.name} in this namespace."
    phase = SyncPhase.FAILED if _has_expired(sync, SyncDefaults(), now) else SyncPhase.PENDING
    return Verdict(phase, "FleetNotFound", message)


def _release_of(sync: WeightSync, defaults: SyncDefaults) -> Release:
    spec = sync.spec
    return Release(
        id=sync.metadata.uid,
        version=sync.version,
        uri=spec.source.uri,
        digest=spec.source.digest if spec.source.uri else BASE_DIGEST,
        policy=spec.in_flight_policy or defaults.in_flight_policy,
        max_paused=spec.max_paused or defaults.max_paused,
        timeout=spec.timeout_seconds or defaults.timeout_seconds,
    )


def _as_target(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Judges a sync that is the target, or repeats it. A repeat's digest may first have to be read."""
    target, uid = facts.ledger.target, sync.metadata.uid
    if sync.version != target.version:
        return None
    staged = (replica.report.staged.get(uid) for replica in facts.replicas if replica.report)
    known = sync.spec.source.digest or sync.status.digest or next(filter(None, staged), None)
    digest = target.digest if uid == target.id else known
    if digest is None:
        return None
    if digest != target.digest:
        message = (
            f"The fleet already has version {target.version}, with other contents. Use a higher version."
        )
        return Verdict(SyncPhase.FAILED, "Conflict", message)
    if facts.floor < target.version:
        return Verdict(
            SyncPhase.ROLLING_OUT, "RollingOut", "Proven; the other replicas are swapping.", digest
        )
    return Verdict(
        SyncPhase.COMPLETE, "Served", f"Every replica in rotation serves {target.version}.", digest
    )


def _refusal(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    verdict = _out_of_order(sync, facts) or _outside_store(sync, facts.fleet) or _timeout(sync, facts)
    if verdict and verdict.phase is SyncPhase.FAILED and _is_swapping(sync, facts):
        # It may yet land, and must not then be served while its status says Failed.
        return Verdict(SyncPhase.PROVING, "Withdrawing", "Waiting for a replica that may be swapping to it.")
    return verdict


def _out_of_order(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    target = facts.ledger.target.version
    was_target = any(entry.release.id == sync.metadata.uid for entry in facts.ledger.entries)
    if sync.version < target and (was_target or sync.status.phase is not None):
        return _superseded(target)
    epoch = max(facts.fleet.claimed_epoch, target.epoch)
    if sync.spec.epoch < epoch:
        message = f"Epoch {sync.spec.epoch} is over: a trainer or a rollback has claimed epoch {epoch}."
        return Verdict(SyncPhase.FAILED, "Fenced", message)
    if sync.version < target:
        message = (
            f"The fleet is already at version {target}. To go back, roll back, which starts a new epoch."
        )
        return Verdict(SyncPhase.FAILED, "Stale", message)
    return None


def _outside_store(sync: WeightSync, fleet: RolloutReplica) -> Verdict | None:
    store, uri = fleet.spec.weight_store, sync.spec.source.uri
    if uri is None or scheme_of(uri) == UPLOAD_SCHEME or (store and parts_inside(store.uri, uri) is not None):
        return None
    if store is None:
        return Verdict(SyncPhase.FAILED, "NoStore", "The fleet has no spec.weightStore to read weights from.")
    return Verdict(
        SyncPhase.FAILED, "OutsideStore", f"{uri} is outside the fleet's weight store, {store.uri}."
    )


def _timeout(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    if not _has_expired(sync, facts.fleet.spec.sync_defaults, facts.now):
        return None
    return Verdict(SyncPhase.FAILED, "Timeout", f"No replica proved it in time. {_progress(facts)}")


def _failure(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    uid = sync.metadata.uid
    reports = {replica.pod.name: replica.report for replica in facts.replicas if replica.report}
    failures = {name: report.failures[uid] for name, report in reports.items() if uid in report.failures}
    if not failures or _is_swapping(sync, facts):
        return None
    name, failure = min(failures.items(), key=lambda item: item[1].local)
    broken_engines = sum(failure.reason == "EngineFailed" for failure in failures.values())
    untried = (replica for replica in facts.replicas if replica.pod.name not in failures)
    has_hope = any(replica.can_prove(facts.ledger.target) for replica in untried)
    if failure.local and has_hope and broken_engines < _ENGINE_FAILURES:
        return None
    return Verdict(SyncPhase.FAILED, failure.reason, f"{failure.message} (Seen on {name}.)")


def _superseded(by: WeightVersion) -> Verdict:
    return Verdict(SyncPhase.SUPERSEDED, "Superseded", f"Version {by} overtook it.")


def _has_expired(sync: WeightSync, defaults: SyncDefaults, now: float) -> bool:
    # Kubernetes rounds the time of creation down to a whole second.
    timeout = (sync.spec.timeout_seconds or defaults.timeout_seconds) + 1
    return now > sync.metadata.creation_timestamp.timestamp() + timeout


def _is_swapping(sync: WeightSync, facts: FleetFacts) -> bool:
    return any(sync.metadata.uid in replica.open_swaps for replica in facts.replicas)


def _is_under_way(sync: WeightSync, facts: FleetFacts) -> bool:
    """While no replica is in rotation nothing is being staged, so the newest sync may as well take over."""
    serving = (replica for replica in facts.replicas if replica.in_rotation or replica.open_swaps)
    candidates = (directive.candidate for replica in serving for directive in replica.directives[:1])
    return any(candidate and candidate.id == sync.metadata.uid for candidate in candidates)


def _progress(facts: FleetFacts) -> str:
    reports = [(replica.pod.name, replica.report) for replica in facts.replicas if replica.report]
    if not any(report.in_rotation for _, report in reports):
        return "No replica is ready to prove it."
    notes = (
        f"{name}: {report.activity}" for name, report in reports if report.in_rotation and report.activity
    )
    return next(notes, "Waiting for one replica to prove it.")
