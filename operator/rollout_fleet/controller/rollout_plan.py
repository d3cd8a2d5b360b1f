"""Decides the fleet's target, which replicas are in rotation, and whose turn it is to pause."""

from collections.abc import Sequence

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.controller.views import ReplicaView
from rollout_fleet.protocol.ledger import Ledger
from rollout_fleet.protocol.replica import Directive, Release, Report


def adopt_proven(ledger: Ledger, replicas: Sequence[ReplicaView], now: float) -> Ledger:
    """The one way that a release becomes the target: some replica has proven it.

    This needs no memory of who was asked to, so it holds across a restart of the operator or a lost ledger.
    """
    for report in _reports(replicas):
        for release in filter(None, (report.directive.target, report.proven)):
            ledger = ledger.advance(release, now)
    return ledger


def find_floor(ledger: Ledger, replicas: Sequence[ReplicaView], now: float) -> WeightVersion:
    """The newest version that has reached everyone in rotation, or whose time to do so is up."""
    if all(_has_finished(replica.report, ledger.target) for replica in replicas if replica.in_rotation):
        return ledger.target.version
    overdue = (entry.release.version for entry in ledger.entries if now > entry.since + entry.release.timeout)
    return max((BASE_VERSION, *overdue, *(report.directive.floor for report in _reports(replicas))))


def plan_directives(
    spec: RolloutReplicaSpec,
    target: Release,
    candidate: Release | None,
    floor: WeightVersion,
    replicas: Sequence[ReplicaView],
) -> dict[str, Directive]:
    """By pod uid. Replicas that lack the target go first, so that new candidates cannot starve them."""
    permits = _kept_permits(replicas, [release for release in (candidate, target) if release])
    busy = sum(replica.in_rotation and replica.may_swap_to() for replica in replicas)

    room = resolve_count(target.max_paused, spec.replicas) - busy
    for replica in [replica for replica in _able(replicas, target) if replica.in_rotation][: max(room, 0)]:
        permits[replica.pod.uid] = target.id
        busy += 1

    has_room = candidate and busy < resolve_count(candidate.max_paused, spec.replicas)
    if candidate and has_room and not any(replica.may_swap_to(candidate.id) for replica in replicas):
        free = (replica for replica in _able(replicas, candidate) if replica.pod.uid not in permits)
        if prover := next((replica for replica in free if _can_prove(replica, target)), None):
            permits[prover.pod.uid] = candidate.id

    return {
        uid: Directive(target, candidate, permits.get(uid), floor, spec.state, spec.pause_policy)
        for uid in (replica.pod.uid for replica in replicas)
    }


def _kept_permits(replicas: Sequence[ReplicaView], releases: Sequence[Release]) -> dict[str, str]:
    return {
        replica.pod.uid: release.id
        for replica in replicas
        for release in releases
        if replica.may_swap_to(release.id)
        and replica.directives
        and replica.directives[0].permit == release.id
    }


def _able(replicas: Sequence[ReplicaView], release: Release) -> list[ReplicaView]:
    """Replicas that lack the release, have it staged, and are not busy with a swap."""
    return [
        replica
        for replica in replicas
        if (report := replica.report)
        and release.id in report.staged
        and release.id not in report.failures
        and (report.proven is None or report.proven.version < release.version)
        and not replica.may_swap_to()
    ]


def _can_prove(replica: ReplicaView, target: Release) -> bool:
    """One that cannot get the target may go straight on, or a target whose files are gone would block all."""
    stuck = replica.report is not None and target.id in replica.report.failures
    return (replica.in_rotation or stuck) and not replica.pod.terminating


def _has_finished(report: Report | None, release: Release) -> bool:
    return bool(
        report and report.serving and report.serving >= release.version and report.swapping != release.id
    )


def _reports(replicas: Sequence[ReplicaView]) -> list[Report]:
    return [replica.report for replica in replicas if replica.report]
