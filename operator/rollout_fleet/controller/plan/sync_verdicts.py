"""Judges one open WeightSync: whether it is complete, has failed, or was overtaken by another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica, SyncDefaults
from rollout_fleet.api.uris import UPLOAD_SCHEME, parts_inside, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, TransferSource, WeightSync
from rollout_fleet.controller.plan.rollout_plan import has_rolled_out
from rollout_fleet.controller.plan.views import Problem, ReplicaView, statuses_by_name, statuses_of
from rollout_fleet.protocol.replica import NOT_IN_GROUP, AgentStatus, Failure
from rollout_fleet.protocol.target_history import TargetHistory

_MAX_ENGINE_FAILURES = 2
"""One engine may break by chance, but weights that break two are not tried on a third."""


@dataclass(frozen=True)
class Verdict:
    """Where a sync stands, and why."""

    phase: SyncPhase
    reason: str
    message: str
    digest: str | None = None
    """The digest of the weights, once they are proven."""
    failure: Problem | None = None
    """Why a sync that is being withdrawn will fail, unless a replica turns out to serve it."""


@dataclass(frozen=True)
class FleetFacts:
    """All that a verdict depends on, besides the sync itself."""

    fleet: RolloutReplica
    targets: TargetHistory
    min_version: WeightVersion
    replicas: Sequence[ReplicaView]
    now: float


def judge(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Returns the verdict on the sync, or None if it may still be proven.

    A sync fails only once no replica can come to serve it. Until then it is withdrawn, and stays open.
    """
    verdict = (
        _as_target(sync, facts)
        or _overtaken(sync, facts)
        or _withdrawn(sync)
        or _out_of_order(sync, facts)
        or _outside_store(sync, facts.fleet)
        or _timed_out(sync, facts)
        or _failed_on_replicas(sync, facts)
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
    failure = Problem(verdict.reason, verdict.message)
    return Verdict(SyncPhase.PROVING, "Withdrawing", message, failure=failure)


def judge_without_fleet(sync: WeightSync, now: float) -> Verdict:
    """Lets the sync wait until its deadline, since `kubectl apply` may create a sync before its fleet."""
    message = f"There is no RolloutReplica named {sync.spec.rollout_replica_ref.name} in this namespace."
    phase = SyncPhase.FAILED if _has_expired(sync, SyncDefaults(), now) else SyncPhase.PENDING
    return Verdict(phase, "FleetNotFound", message)


def judge_while_blocked(sync: WeightSync, problem: Problem) -> Verdict:
    """Leaves the sync where it stands, and names the problem that holds its fleet up."""
    phase = sync.status.phase or SyncPhase.PENDING
    return Verdict(phase, problem.reason, problem.message, failure=read_withdrawal(sync))


def read_withdrawal(sync: WeightSync) -> Problem | None:
    """Returns why the sync is being withdrawn, if it is. Agents forget the cause, so the status keeps it."""
    failed = sync.status.condition("Failed")
    return Problem(failed.reason, failed.message) if failed and failed.status == "Unknown" else None


def superseded_by(version: WeightVersion) -> Verdict:
    return Verdict(SyncPhase.SUPERSEDED, "Superseded", f"Version {version} overtook it.")


def describe_progress(facts: FleetFacts) -> str:
    """Says what the candidate is waiting for."""
    if WEIGHTS in facts.fleet.spec.asleep:
        return "The fleet is asleep. It stages this version, and swaps to it when it wakes."
    message = "No replica is ready to prove it."
    for name, status in statuses_by_name(facts.replicas).items():
        if status.in_rotation:
            if status.activity:
                return f"{name}: {status.activity}"
            message = "Waiting for one replica to prove it."
    return message


def _as_target(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Judges a sync that brought the target, or that repeats its version."""
    target = facts.targets.target
    if sync.version != target.version:
        return None
    digest = target.digest if sync.metadata.uid == target.id else _known_digest(sync, facts)
    if digest is None:
        return None
    if digest != target.digest:
        message = (
            f"The fleet already has version {target.version}, with other contents. Use a higher version."
        )
        return _failed("Conflict", message)
    if not has_rolled_out(target, facts.min_version, facts.replicas):
        message = "Proven; the other replicas are swapping."
        return Verdict(SyncPhase.ROLLING_OUT, "RollingOut", message, digest)
    message = f"Every replica in rotation serves {target.version}."
    return Verdict(SyncPhase.COMPLETE, "Served", message, digest)


def _known_digest(sync: WeightSync, facts: FleetFacts) -> str | None:
    """Returns the digest of the sync's weights. If the sync names none, a replica must stage them first."""
    staged = (status.staged.get(sync.metadata.uid) for status in statuses_of(facts.replicas))
    return sync.spec.source.digest or sync.status.digest or next(filter(None, staged), None)


def _overtaken(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Judges a sync that the target has passed. One that was below the target on arrival is stale instead."""
    target = facts.targets.target.version
    if sync.version >= target:
        return None
    was_target = any(entry.update.id == sync.metadata.uid for entry in facts.targets.entries)
    came_in_time = was_target or sync.status.phase is not None or _is_swapping(sync, facts)
    return superseded_by(target) if came_in_time else None


def _withdrawn(sync: WeightSync) -> Verdict | None:
    failure = read_withdrawal(sync)
    return _failed(failure.reason, failure.message) if failure else None


def _out_of_order(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    target = facts.targets.target.version
    epoch = max(facts.fleet.claimed_epoch, target.epoch)
    if sync.spec.epoch < epoch:
        message = f"Epoch {sync.spec.epoch} is over: a trainer or a rollback has claimed epoch {epoch}."
        return _failed("Fenced", message)
    if sync.version < target:
        message = (
            f"The fleet is already at version {target}. To go back, roll back, which starts a new epoch."
        )
        return _failed("Stale", message)
    return None


def _outside_store(sync: WeightSync, fleet: RolloutReplica) -> Verdict | None:
    store, uri = fleet.spec.weight_store, sync.spec.source.uri
    if uri is None or scheme_of(uri) == UPLOAD_SCHEME:
        return None
    if store is None:
        return _failed("NoStore", "The fleet has no spec.weightStore to read weights from.")
    if parts_inside(store.uri, uri) is None:
        return _failed("OutsideStore", f"{uri} is outside the fleet's weight store, {store.uri}.")
    return None


def _timed_out(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Fails a sync whose time is up. That time does not run while the fleet sleeps, and starts anew after."""
    fleet = facts.fleet
    if fleet.spec.asleep or fleet.status.holds("Asleep"):
        return None
    asleep = fleet.status.condition("Asleep")
    awake_since = asleep.last_transition_time.timestamp() if asleep else 0
    if not _has_expired(sync, fleet.spec.sync_defaults, facts.now, awake_since):
        return None
    return _failed("Timeout", f"No replica proved it in time. {describe_progress(facts)}")


def _failed_on_replicas(sync: WeightSync, facts: FleetFacts) -> Verdict | None:
    """Fails a sync that a replica could not stage or prove, unless another replica may do better."""
    if _is_swapping(sync, facts):
        return None
    uid, statuses = sync.metadata.uid, statuses_by_name(facts.replicas)
    failures = {name: status.failures[uid] for name, status in statuses.items() if uid in status.failures}
    if transfer := sync.spec.source.transfer:
        return _failed_transfer(transfer, statuses, failures)
    if not failures:
        return None

    # A fault of the weights comes before a fault of one replica.
    name, failure = min(failures.items(), key=lambda item: item[1].local)
    broken_engines = sum(each.reason == "EngineFailed" for each in failures.values())
    untried = [replica for replica in facts.replicas if replica.pod.name not in failures]
    has_other_canary = any(replica.can_be_canary(facts.targets.target) for replica in untried)
    if failure.local and has_other_canary and broken_engines < _MAX_ENGINE_FAILURES:
        return None
    return _failed_on(name, failure)


def _failed_transfer(
    transfer: TransferSource, statuses: Mapping[str, AgentStatus], failures: Mapping[str, Failure]
) -> Verdict | None:
    """Fails a direct transfer at the first fault within its group, since the trainer sends it only once."""
    for name, failure in failures.items():
        if failure.reason != NOT_IN_GROUP:
            return _failed_on(name, failure)
    # A replica that has just joined says so a moment later, so each counts until it has said otherwise.
    possible = sum(status.ranks > 0 for name, status in statuses.items() if name not in failures)
    if possible >= transfer.replicas:
        return None
    joined = sum(status.group == transfer.group for status in statuses.values())
    message = (
        f"Only {joined} of the {transfer.replicas} replicas that joined the trainer are left. Join again."
    )
    return _failed("GroupBroken", message)


def _failed(reason: str, message: str) -> Verdict:
    return Verdict(SyncPhase.FAILED, reason, message)


def _failed_on(pod_name: str, failure: Failure) -> Verdict:
    return _failed(failure.reason, f"{failure.message} (Seen on {pod_name}.)")


def _has_expired(sync: WeightSync, defaults: SyncDefaults, now: float, awake_since: float = 0) -> bool:
    # The extra second makes up for Kubernetes, which rounds the time of creation down.
    timeout = (sync.spec.timeout_seconds or defaults.timeout_seconds) + 1
    return now > max(awake_since, sync.metadata.creation_timestamp.timestamp()) + timeout


def _is_swapping(sync: WeightSync, facts: FleetFacts) -> bool:
    return any(sync.metadata.uid in replica.pending_swaps for replica in facts.replicas)
