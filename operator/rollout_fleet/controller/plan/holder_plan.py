"""Keeps the last holder of weights that are in no store, and tells when none is left.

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
from rollout_fleet.controller.plan.views import Problem, ReplicaView
from rollout_fleet.protocol.pod_group import NodeRank
from rollout_fleet.protocol.replica import WeightUpdate

DISCARD_ANNOTATION = f"{API_GROUP}/discard-weights"
"""Gives up the weights of `EPOCH:VERSION`, or of a whole `EPOCH`, and all earlier ones."""
HOLDING_WEIGHTS, WEIGHTS_LOST = "HoldingWeights", "WeightsLost"
"""The types of two conditions that a fleet has only while they are true."""


@dataclass(frozen=True)
class Hold:
    """How the fleet departs from its spec so as not to lose its weights."""

    spared: frozenset[str]
    """The names of the leaders of the replicas that must not be replaced."""
    replicas: int
    """How many replicas the StatefulSet is to have."""
    why: Problem

    def delayed_by(self, cause: str) -> "Hold":
        return replace(self, why=Problem(self.why.reason, f"{self.why.message} {cause}"))


def plan_hold(
    fleet: RolloutReplica, target: WeightUpdate, spec_hash: str, replicas: Sequence[ReplicaView]
) -> Hold | None:
    """Returns None if the spec can be followed with no loss, or if the user has given the weights up."""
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

    obstacle, holder = _find_obstacle(fleet, target), live[min(holders & leaving)]
    if spec.hybrid:
        holders, size = set(live), max(live) + 1  # its trainers are one job, which stays whole
    else:
        has_no_free_place = holders >= set(range(spec.replicas))
        size = max(spec.replicas + (has_no_free_place and not obstacle), max(holders) + 1)
    hold = Hold(
        frozenset(live[index].pod.name for index in holders), size, _explain(fleet, target, holder, obstacle)
    )
    successors = (replica for index, replica in live.items() if index not in holders)
    delay = next(filter(None, (_find_delay(replica, target) for replica in successors)), None)
    return hold.delayed_by(delay) if delay else hold


def find_lost_weights(target: WeightUpdate, replicas: Sequence[ReplicaView]) -> Problem | None:
    """Says so when a replica has asked for the target in vain, and none that answers holds it."""
    if not _is_only_in_pods(target):
        return None
    has_asked = any(each.agent_status and target.id in each.agent_status.failures for each in replicas)
    if not has_asked or any(_held_version(replica, target) == target.version for replica in replicas):
        return None
    cure = (
        "The trainer's next transfer fills the fleet."
        if target.group
        else "Its trainer sends it again if it is still running. Otherwise, publish a checkpoint."
    )
    nobody = (
        "no replica"
        if all(each.agent_status for each in replicas if each.pod.agent_url)
        else "no replica that answers"
    )
    return Problem("NoHolder", f"Version {target.version} is in no store, and {nobody} holds it. {cure}")


def _is_only_in_pods(update: WeightUpdate) -> bool:
    return update.uri is not None and scheme_of(update.uri) in (UPLOAD_SCHEME, TRANSFER_SCHEME)


def _is_discarded(fleet: RolloutReplica, version: WeightVersion) -> bool:
    text = fleet.metadata.annotations.get(DISCARD_ANNOTATION, "")
    match = re.fullmatch("([0-9]{1,16})(?::([0-9]{1,16}))?", text)
    return match is not None and version <= WeightVersion(int(match[1]), int(match[2] or version.version))


def _held_version(replica: ReplicaView, target: WeightUpdate) -> WeightVersion | None:
    """Returns the newest version that is in no store and that the replica is known to hold."""
    agent_status = replica.agent_status
    if agent_status is None:
        return None
    if target.id in agent_status.staged and target.group is None:
        return target.version
    proven = agent_status.proven
    is_held = proven is not None and _is_only_in_pods(proven) and proven.id not in agent_status.failures
    return proven.version if proven and is_held else None


def _choose_holders(
    live: dict[int, ReplicaView], target: WeightUpdate, leaving: set[int], outdated: set[int]
) -> set[int]:
    """Returns the index of the best holder. Unless that has the target, any silent replica may have it."""
    held = {index: version for index, each in live.items() if (version := _held_version(each, target))}

    def merit(index: int) -> tuple[WeightVersion, bool, bool, bool, int]:
        return held[index], live[index].in_rotation, index not in leaving, index not in outdated, -index

    best = {max(held, key=merit)} if held else set()
    if target.version in held.values():
        return best
    return best | {
        index for index, replica in live.items() if replica.pod.agent_url and not replica.agent_status
    }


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
