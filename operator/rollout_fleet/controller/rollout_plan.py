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
    reports = filter(None, (replica.latest_report for replica in replicas))
    releases = {
        each.id: each for report in reports for each in (report.directive.target, report.proven) if each
    }
    for release in releases.values():
        ledger = ledger.advance(release, now)
    return ledger


def find_floor(ledger: Ledger, replicas: Sequence[ReplicaView], now: float) -> WeightVersion:
    """Returns the newest version that has reached everyone in rotation, or whose time to do so is up.

    A replica below the floor leaves rotation and swaps with no permit. So the floor never passes one that is
    only waiting for its turn, or whose turn is not over: that would break the limit of `maxPaused`.
    """
    target = ledger.target
    behind = _behind(replicas, target)
    if not behind:
        return target.version
    overdue = [entry for entry in ledger.entries if now > entry.since + entry.release.timeout]
    if len(ledger.entries) == HISTORY:
        overdue.append(ledger.entries[0])  # with frequent syncs, it drops out before its time is up
    due = max((entry.release.version for entry in overdue), default=BASE_VERSION)
    known = max((report.directive.floor for report in _reports(replicas)), default=BASE_VERSION)
    if due <= known:
        return known
    swapping = (each for each in behind if each.open_swaps and not _has_overrun(each, target))
    on_time = (report.serving for report in _reports([*_able(behind, target), *swapping]) if report.serving)
    return max(known, min((due, *on_time)))


def has_rolled_out(target: Release, floor: WeightVersion, replicas: Sequence[ReplicaView]) -> bool:
    """Whether gateways send requests only to replicas that have the target.

    Gateways learn the floor from the agents. So a replica that may be behind is shut out only once some agent
    has reported that floor, and not while the operator is cut off from all of them. A silent one may be
    serving even if its pod is not ready, since a node that is cut off looks like a dead one.
    """
    if floor < target.version:
        return False
    if any(report.directive.floor >= target.version for report in _reports(replicas)):
        return True
    silent = (replica for replica in replicas if replica.pod.ip and not replica.report)
    return not _behind(replicas, target) and all(_has_finished(each.last_report, target) for each in silent)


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
        pod.uid: replace(
            shared,
            permit=permits.get(pod.uid),
            peers=peers.get(pod.uid, ()),
            model_revision=ledger.commits.get(pod.model_revision),
        )
        for pod in (replica.pod for replica in replicas)
    }


def _plan_permits(
    spec: RolloutReplicaSpec, ledger: Ledger, candidate: Release | None, replicas: Sequence[ReplicaView]
) -> dict[str, str]:
    """Replicas that lack the target go first, so that new candidates cannot starve them."""
    target = ledger.target
    permits = _kept_permits(replicas, [release for release in (candidate, target) if release])
    busy = sum(not _has_overrun(each, target) for each in replicas if each.in_rotation and each.open_swaps)

    room = resolve_count(target.max_paused, spec.replicas) - busy
    for replica in [replica for replica in _able(replicas, target) if replica.in_rotation][: max(room, 0)]:
        permits[replica.pod.uid] = target.id
        busy += 1

    # One proof at a time, even of a sync that was deleted: two could give one version two contents.
    proven = {BASE_RELEASE.id, *(entry.release.id for entry in ledger.entries)}
    if candidate is None or any(replica.open_swaps - proven for replica in replicas):
        return permits
    if any(_may_land_rival(replica, candidate) for replica in replicas):
        return permits
    free = [replica for replica in _able(replicas, candidate) if replica.pod.uid not in permits]
    if candidate.group:
        provers = free if len(free) == candidate.receivers else []  # a broadcast takes all or none
    elif busy < resolve_count(candidate.max_paused, spec.replicas):
        provers = [replica for replica in free if replica.can_prove(target)][:1]
    else:
        provers = []
    return permits | {prover.pod.uid: candidate.id for prover in provers}


def _may_land_rival(replica: ReplicaView, candidate: Release) -> bool:
    """Whether the replica, though long silent, may serve other contents under the candidate's version."""
    others = (directive.candidate for directive in replica.directives)
    rivals = (
        each for each in others if each and each.id != candidate.id and each.version == candidate.version
    )
    return any(replica.may_land(rival.id) for rival in rivals)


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


def _behind(replicas: Sequence[ReplicaView], target: Release) -> list[ReplicaView]:
    return [each for each in replicas if each.in_rotation and not _has_finished(each.report, target)]


def _has_overrun(replica: ReplicaView, target: Release) -> bool:
    """Whether a replica with an open swap has used up its turn, so that the others need not wait for it."""
    return replica.turn_seconds > target.timeout and not _has_finished(replica.report, target)


def _has_finished(report: Report | None, release: Release) -> bool:
    return bool(
        report
        and (serving := report.serving)
        and serving >= release.version
        and report.swapping != release.id
    )


def _reports(replicas: Sequence[ReplicaView]) -> list[Report]:
    return [replica.report for replica in replicas if replica.report]
