"""Decides the fleet's target, which replicas are in rotation, and whose turn it is to pause."""

from collections.abc import Sequence

from msgspec.structs import replace

from rollout_fleet.api.meta import resolve_count
from rollout_fleet.api.rollout_replica import WEIGHTS, FleetState, RolloutReplicaSpec
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.controller.peer_plan import plan_peers
from rollout_fleet.controller.views import ReplicaView
from rollout_fleet.protocol.ledger import HISTORY, Ledger
from rollout_fleet.protocol.replica import BASE_RELEASE, Directive, Release, Report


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
    overdue = [entry for entry in ledger.entries if now > entry.since + entry.release.timeout]
    if len(ledger.entries) == HISTORY:
        overdue.append(ledger.entries[0])  # with frequent syncs, it drops out before its time is up
    known = (report.directive.floor for report in _reports(replicas))
    return max((BASE_VERSION, *known, *(entry.release.version for entry in overdue)))


def plan_directives(
    spec: RolloutReplicaSpec,
    ledger: Ledger,
    candidate: Release | None,
    floor: WeightVersion,
    replicas: Sequence[ReplicaView],
) -> dict[str, Directive]:
    """By pod uid."""
    target = ledger.target
    permits = {} if WEIGHTS in spec.asleep else _plan_permits(spec, ledger, candidate, replicas)
    peers = plan_peers(replicas, target, candidate)
    releases = (*(entry.release for entry in ledger.entries), candidate)
    names = tuple(dict.fromkeys(each.model_name for each in releases if each and each.model_name))
    shared = Directive(
        target,
        candidate,
        None,
        floor,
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
        uid: replace(shared, permit=permits.get(uid), peers=peers.get(uid, ()))
        for uid in (replica.pod.uid for replica in replicas)
    }


def _plan_permits(
    spec: RolloutReplicaSpec, ledger: Ledger, candidate: Release | None, replicas: Sequence[ReplicaView]
) -> dict[str, str]:
    """Replicas that lack the target go first, so that new candidates cannot starve them."""
    target = ledger.target
    permits = _kept_permits(replicas, [release for release in (candidate, target) if release])
    busy = sum(replica.in_rotation and bool(replica.open_swaps) for replica in replicas)

    room = resolve_count(target.max_paused, spec.replicas) - busy
    for replica in [replica for replica in _able(replicas, target) if replica.in_rotation][: max(room, 0)]:
        permits[replica.pod.uid] = target.id
        busy += 1

    # One proof at a time, even of a sync that was deleted: two could give one version two contents.
    proven = {BASE_RELEASE.id, *(entry.release.id for entry in ledger.entries)}
    if candidate is None or any(replica.open_swaps - proven for replica in replicas):
        return permits
    free = [replica for replica in _able(replicas, candidate) if replica.pod.uid not in permits]
    if candidate.group:
        provers = free if len(free) == candidate.receivers else []  # a broadcast takes all or none
    elif busy < resolve_count(candidate.max_paused, spec.replicas):
        provers = [replica for replica in free if replica.can_prove(target)][:1]
    else:
        provers = []
    return permits | {prover.pod.uid: candidate.id for prover in provers}


def _kept_permits(replicas: Sequence[ReplicaView], releases: Sequence[Release]) -> dict[str, str]:
    return {
        replica.pod.uid: release.id
        for replica in replicas
        for release in releases
        if release.id in replica.open_swaps
        and replica.directives
        and replica.directives[0].permit == release.id
    }


def _spent_permits(replicas: Sequence[ReplicaView]) -> dict[str, str]:
    """These allow nothing, and to take them back would cost a push to each replica at each sync."""
    return {
        replica.pod.uid: report.proven.id
        for replica in replicas
        if (report := replica.report) and report.proven and report.directive.permit == report.proven.id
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
        and not replica.open_swaps
    ]


def _has_finished(report: Report | None, release: Release) -> bool:
    return bool(
        report and report.serving and report.serving >= release.version and report.swapping != release.id
    )


def _reports(replicas: Sequence[ReplicaView]) -> list[Report]:
    return [replica.report for replica in replicas if replica.report]
