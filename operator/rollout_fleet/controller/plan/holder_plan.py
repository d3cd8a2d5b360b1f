"""Spares the last replica that holds weights which are in no store, and tells when none is left.

A version that was uploaded or transferred exists only in the replicas' pods. A change to the pod or a
scale-down therefore spares one holder until a replica that will stay serves the version too.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollout_fleet.api.meta import API_GROUP
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.uris import TRANSFER_SCHEME, UPLOAD_SCHEME, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.controller.plan.update_plan import find_outdated
from rollout_fleet.controller.plan.views import Problem, ReplicaView, statuses_of
from rollout_fleet.protocol.pod_group import NodeRank
from rollout_fleet.protocol.replica import WeightUpdate

DISCARD_ANNOTATION = f"{API_GROUP}/discard-weights"
"""The annotation by which a user gives up the weights of `EPOCH:VERSION` or `EPOCH`, and all earlier ones."""
HOLDING_WEIGHTS, WEIGHTS_LOST = "HoldingWeights", "WeightsLost"
"""The types of two conditions that a fleet has only while they are true."""


@dataclass(frozen=True)
class Hold:
    """How the fleet departs from its spec so as not to lose its weights."""

    spared: frozenset[str]
    """The names of the leaders of the replicas that must not be replaced."""
    replicas: int
    """How many replicas are to run."""
    why: Problem
    """The reason and message of the condition HoldingWeights."""

    def delayed_by(self, cause: str) -> "Hold":
        """Returns the hold with a sentence added that says why the handover makes no progress."""
        return replace(self, why=Problem(self.why.reason, f"{self.why.message} {cause}"))


def plan_hold(
    fleet: RolloutReplica, target: WeightUpdate, spec_hash: str, replicas: Sequence[ReplicaView]
) -> Hold | None:
    """Returns the hold, or None if following the spec loses no weights that the user wants to keep."""
    if not _is_only_in_pods(target) or _is_discarded(fleet, target.version):
        return None
    spec = fleet.spec
    live = {
        NodeRank.of(replica.pod.name, spec.parallelism.nodes).replica: replica
        for replica in replicas
        if not replica.terminating
    }
    outdated = {index for index, replica in live.items() if find_outdated(replica, spec_hash)}
    leaving = outdated | {index for index in live if index >= spec.replicas}
    holders = _choose_holders(live, target, leaving, outdated) if leaving else set()
    if holders.isdisjoint(leaving):
        return None

    obstacle = _find_obstacle(fleet, target)
    why = _explain(fleet, target, live[min(holders & leaving)], obstacle)
    if spec.hybrid:
        # Its trainers are one job, which stays whole.
        holders = set(live)
        size = max(live) + 1
    else:
        needs_extra_replica = holders >= set(range(spec.replicas)) and obstacle is None
        size = max(spec.replicas + int(needs_extra_replica), max(holders) + 1)
    hold = Hold(frozenset(live[index].pod.name for index in holders), size, why)

    successors = (replica for index, replica in live.items() if index not in holders)
    delay = next(filter(None, (_find_delay(replica, target) for replica in successors)), None)
    return hold.delayed_by(delay) if delay else hold


def find_lost_weights(target: WeightUpdate, replicas: Sequence[ReplicaView]) -> Problem | None:
    """Returns a problem if a replica has asked for the target in vain, and none that answers holds it."""
    if not _is_only_in_pods(target):
        return None
    has_asked = any(target.id in status.failures for status in statuses_of(replicas))
    if not has_asked or any(_held_version(replica, target) == target.version for replica in replicas):
        return None
    cure = (
        "The trainer's next transfer fills the fleet."
        if target.group
        else "Its trainer sends it again if it is still running. Otherwise, publish a checkpoint."
    )
    nobody = "no replica that answers" if any(replica.is_silent for replica in replicas) else "no replica"
    return Problem("NoHolder", f"Version {target.version} is in no store, and {nobody} holds it. {cure}")


def _is_only_in_pods(update: WeightUpdate) -> bool:
    return update.uri is not None and scheme_of(update.uri) in (UPLOAD_SCHEME, TRANSFER_SCHEME)


def _is_discarded(fleet: RolloutReplica, version: WeightVersion) -> bool:
    text = fleet.metadata.annotations.get(DISCARD_ANNOTATION, "")
    match = re.fullmatch("([0-9]{1,16})(?::([0-9]{1,16}))?", text)
    if match is None:
        return False
    epoch, number = match.groups()
    if number is None:
        return version.epoch <= int(epoch)
    return version <= WeightVersion(int(epoch), int(number))


def _held_version(replica: ReplicaView, target: WeightUpdate) -> WeightVersion | None:
    """Returns the newest version that is in no store and that the replica is known to hold."""
    status = replica.agent_status
    if status is None:
        return None
    if target.id in status.staged and target.group is None:
        return target.version
    proven = status.proven
    if proven and _is_only_in_pods(proven) and proven.id not in status.failures:
        return proven.version
    return None


def _choose_holders(
    live: dict[int, ReplicaView], target: WeightUpdate, leaving: set[int], outdated: set[int]
) -> set[int]:
    """Returns the indices of the replicas to spare.

    That is the one with the newest weights. If those are not the target, any silent replica may have it, so
    the silent ones are spared too.
    """
    held = {index: version for index, each in live.items() if (version := _held_version(each, target))}

    def merit(index: int) -> tuple[WeightVersion, bool, bool, bool, int]:
        return held[index], live[index].in_rotation, index not in leaving, index not in outdated, -index

    best = {max(held, key=merit)} if held else set()
    if target.version in held.values():
        return best
    return best | {index for index, replica in live.items() if replica.is_silent}


def _find_obstacle(fleet: RolloutReplica, target: WeightUpdate) -> str | None:
    """Returns why no other replica can take the weights over, if that is so."""
    if fleet.spec.replicas == 0:
        return "spec.replicas is 0"
    if fleet.spec.hybrid:
        return "a hybrid fleet's pods are replaced all at once"
    if target.group:
        return "weights from a direct transfer cannot be copied"
    return None


def _find_delay(successor: ReplicaView, target: WeightUpdate) -> str | None:
    """Returns what keeps a replica from taking the weights over, if it has met a fault."""
    if successor.agent_status and (failure := successor.agent_status.failures.get(target.id)):
        return f"Pod {successor.pod.name} cannot take them: {failure.message}"
    return next((pod.problem.message for pod in successor.pods if pod.problem), None)


def _explain(
    fleet: RolloutReplica, target: WeightUpdate, holder: ReplicaView, obstacle: str | None
) -> Problem:
    metadata = fleet.metadata
    holds = "holds" if holder.agent_status else "does not answer, and may hold"
    version = _held_version(holder, target) or target.version
    fact = f"Pod {holder.pod.name} {holds} version {version}, which is in no store."
    wait = (
        f"It stays, since {obstacle}."
        if obstacle
        else "It stays until another replica has taken the weights."
    )
    way_out = (
        f"To give them up: kubectl annotate -n {metadata.namespace} rr/{metadata.name} --overwrite "
        f"{DISCARD_ANNOTATION}={target.version}"
    )
    whole_run = f"While a trainer goes on publishing, name only the epoch, {target.version.epoch}."
    return Problem("NoSuccessor" if obstacle else "HandingOver", f"{fact} {wait} ({way_out}) {whole_run}")
