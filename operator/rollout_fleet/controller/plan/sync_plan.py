"""Decides what becomes of each open WeightSync, and which one the replicas should prove next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica, SyncDefaults
from rollout_fleet.api.uris import TRANSFER_SCHEME, UPLOAD_SCHEME, parts_inside, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, TransferSource, WeightSync
from rollout_fleet.controller.plan.rollout_plan import has_rolled_out
from rollout_fleet.controller.plan.views import Problem, ReplicaView
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.replica import NOT_IN_GROUP, AgentStatus, Failure, WeightUpdate
from rollout_fleet.protocol.target_history import TargetHistory

_ENGINE_FAILURES = 2
"""One engine may break by chance. Weights that break two are not tried on a third."""


@dataclass(frozen=True)
class Verdict:
    phase: SyncPhase
    reason: str
    message: str
    digest: str | None = None
    failure: Problem | None = None
    """Why a sync that is being withdrawn will fail, unless it turns out to have landed."""


@dataclass(frozen=True)
class SyncPlan:
    candidate: WeightUpdate | None
    verdicts: dict[str, Verdict]
    """By uid, for every open sync."""


@dataclass(frozen=True)
class FleetFacts:
    fleet: RolloutReplica
    targets: TargetHistory
    min_version: WeightVersion
    replicas: Sequence[ReplicaView]
    now: float


def plan_syncs(syncs: Sequence[WeightSync], facts: FleetFacts) -> SyncPlan:
    verdicts: dict[str, Verdict] = {}
    contenders: list[WeightSync] = []
    for sync in sorted(syncs, key=lambda sync: (sync.metadata.creation_timestamp, sync.metadata.name)):
        if verdict := _judge(sync, facts):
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
    return SyncPlan(_update_of(active, facts.fleet.spec.sync_defaults), verdicts)


def judge_without_fleet(sync: WeightSync, now: float) -> Verdict:
    """`kubectl apply` may create a sync before its fleet, so it waits."""
    message = f"There is no RolloutReplica named {sync.spec.rollout_replica_ref.name} in this namespace."
    phase = SyncPhase.FAILED if _has_expired(sync, SyncDefaults(), now) else SyncPhase.PENDING
    return Verdict(phase, "FleetNotFound", message)


def read_withdrawal(sync: WeightSync) -> Problem | None:
    """Returns why the sync is being withdrawn, if it is. Agents forget that, so its status keeps it."""
    failed = sync.status.condition("Failed")
    return Problem(failed.reason, failed.message) if failed and failed.status == "Unknown" else None


def _judge(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Returns None for a sync that may still be proven. A sync fails only once no replica can land it."""
    verdict = (
        _as_target(sync, facts)
        or _overtaken(sync, facts)
        or _withdrawn(sync)
        or _out_of_order(sync, facts)
        or _outside_store(sync, facts.fleet)
        or _timeout(sync, facts)
        or _failure(sync, facts)
    )
    if (
        verdict is None
        or verdict.phase is not SyncPhase.FAILED
        or sync.version < facts.targets.target.version
    ):
        return verdict
    canary = next((replica for replica in facts.replicas if replica.may_yet_serve(sync.metadata.uid)), None)
    if canary is None:
        return verdict
    message = (
        f"It fails as {verdict.reason} unless {canary.pod.name} has swapped to it. "
        "Waiting until that replica has answered, or its pod is gone."
    )
    return Verdict(
        SyncPhase.PROVING, "Withdrawing", message, failure=Problem(verdict.reason, verdict.message)
    )


def _update_of(sync: WeightSync, defaults: SyncDefaults) -> WeightUpdate:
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
    # Nobody reads these weights whole, so all that names them is the sync that brought them.
    uri, digest = f"{TRANSFER_SCHEME}:///{transfer.group}", f"{TRANSFER_SCHEME}-{update.id}"
    return replace(update, uri=uri, digest=digest, receivers=transfer.replicas)


def _as_target(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Judges a sync that is the target, or repeats it. A repeat's digest may first have to be read."""
    target, uid = facts.targets.target, sync.metadata.uid
    if sync.version != target.version:
        return None
    staged = (replica.agent_status.staged.get(uid) for replica in facts.replicas if replica.agent_status)
    known = sync.spec.source.digest or sync.status.digest or next(filter(None, staged), None)
    digest = target.digest if uid == target.id else known
    if digest is None:
        return None
    if digest != target.digest:
        message = (
            f"The fleet already has version {target.version}, with other contents. Use a higher version."
        )
        return Verdict(SyncPhase.FAILED, "Conflict", message)
    if not has_rolled_out(target, facts.min_version, facts.replicas):
        return Verdict(
            SyncPhase.ROLLING_OUT, "RollingOut", "Proven; the other replicas are swapping.", digest
        )
    return Verdict(
        SyncPhase.COMPLETE, "Served", f"Every replica in rotation serves {target.version}.", digest
    )


def _overtaken(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """A sync below the target is superseded if it was ever in the running, and stale if it came too late."""
    target = facts.targets.target.version
    if sync.version >= target:
        return None
    was_target = any(entry.update.id == sync.metadata.uid for entry in facts.targets.entries)
    was_running = was_target or sync.status.phase is not None or _is_swapping(sync, facts)
    return _superseded(target) if was_running else None


def _withdrawn(sync: WeightSync) -> Verdict | None:
    failure = read_withdrawal(sync)
    return Verdict(SyncPhase.FAILED, failure.reason, failure.message) if failure else None


def _out_of_order(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    target = facts.targets.target.version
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
    """The time of a sync does not run while the fleet sleeps."""
    fleet, slept = facts.fleet, facts.fleet.status.condition("Asleep")
    if fleet.spec.asleep or fleet.status.holds("Asleep"):
        return None
    woke = slept.last_transition_time.timestamp() if slept else 0
    if not _has_expired(sync, fleet.spec.sync_defaults, facts.now, woke):
        return None
    return Verdict(SyncPhase.FAILED, "Timeout", f"No replica proved it in time. {_progress(facts)}")


def _failure(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    uid = sync.metadata.uid
    agent_statuses = {
        replica.pod.name: replica.agent_status for replica in facts.replicas if replica.agent_status
    }
    failures = {
        name: agent_status.failures[uid]
        for name, agent_status in agent_statuses.items()
        if uid in agent_status.failures
    }
    if _is_swapping(sync, facts):
        return None
    if transfer := sync.spec.source.transfer:
        return _transfer_failure(transfer, agent_statuses, failures)
    if not failures:
        return None
    name, failure = min(failures.items(), key=lambda item: item[1].local)
    broken_engines = sum(failure.reason == "EngineFailed" for failure in failures.values())
    untried = (replica for replica in facts.replicas if replica.pod.name not in failures)
    has_hope = any(replica.can_be_canary(facts.targets.target) for replica in untried)
    if failure.local and has_hope and broken_engines < _ENGINE_FAILURES:
        return None
    return Verdict(SyncPhase.FAILED, failure.reason, f"{failure.message} (Seen on {name}.)")


def _transfer_failure(
    transfer: TransferSource, agent_statuses: Mapping[str, AgentStatus], failures: Mapping[str, Failure]
) -> Verdict | None:
    """It has one try, since the trainer sends it once. Replicas outside the group have no say."""
    for name, failure in failures.items():
        if failure.reason != NOT_IN_GROUP:
            return Verdict(SyncPhase.FAILED, failure.reason, f"{failure.message} (Seen on {name}.)")
    # A replica that has just joined says so a moment later, so each counts until it has said otherwise.
    joined = sum(agent_status.group == transfer.group for agent_status in agent_statuses.values())
    possible = sum(
        bool(agent_status.ranks) for name, agent_status in agent_statuses.items() if name not in failures
    )
    if possible >= transfer.replicas:
        return None
    message = (
        f"Only {joined} of the {transfer.replicas} replicas that joined the trainer are left. Join again."
    )
    return Verdict(SyncPhase.FAILED, "GroupBroken", message)


def _superseded(by: WeightVersion) -> Verdict:
    return Verdict(SyncPhase.SUPERSEDED, "Superseded", f"Version {by} overtook it.")


def _has_expired(sync: WeightSync, defaults: SyncDefaults, now: float, woke: float = 0) -> bool:
    # Kubernetes rounds the time of creation down to a whole second.
    timeout = (sync.spec.timeout_seconds or defaults.timeout_seconds) + 1
    return now > max(woke, sync.metadata.creation_timestamp.timestamp()) + timeout


def _is_swapping(sync: WeightSync, facts: FleetFacts) -> bool:
    return any(sync.metadata.uid in replica.pending_swaps for replica in facts.replicas)


def _is_under_way(sync: WeightSync, facts: FleetFacts) -> bool:
    """While no replica is in rotation and awake none can prove it, so the newest may as well take over."""
    is_awake = WEIGHTS not in facts.fleet.spec.asleep
    serving = (each for each in facts.replicas if (each.in_rotation and is_awake) or each.pending_swaps)
    candidates = (agent_spec.candidate for replica in serving for agent_spec in replica.agent_specs[:1])
    return any(candidate and candidate.id == sync.metadata.uid for candidate in candidates)


def _progress(facts: FleetFacts) -> str:
    if WEIGHTS in facts.fleet.spec.asleep:
        return "The fleet is asleep. It stages this version, and swaps to it when it wakes."
    agent_statuses = [
        (replica.pod.name, replica.agent_status) for replica in facts.replicas if replica.agent_status
    ]
    if not any(agent_status.in_rotation for _, agent_status in agent_statuses):
        return "No replica is ready to prove it."
    notes = (
        f"{name}: {agent_status.activity}"
        for name, agent_status in agent_statuses
        if agent_status.in_rotation and agent_status.activity
    )
    return next(notes, "Waiting for one replica to prove it.")
