"""Builds a RolloutReplica's status."""

from collections.abc import Sequence
from typing import Literal

from rollout_fleet.api import names
from rollout_fleet.api.meta import REPLICA
from rollout_fleet.api.rollout_replica import FleetState, RolloutReplica, RolloutReplicaStatus
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.controller.conditions import build_condition
from rollout_fleet.controller.pod_parts import selector
from rollout_fleet.controller.views import PodView, Problem, ReplicaView


def build_fleet_status(
    fleet: RolloutReplica,
    replicas: Sequence[ReplicaView],
    gateways: Sequence[PodView],
    *,
    target: WeightVersion | None,
    spec_hash: str,
    problem: Problem | None,
    now: float,
) -> RolloutReplicaStatus:
    """`problem` is one that the operator met itself. It comes before any that the pods show."""
    metadata = fleet.metadata
    live = [replica for replica in replicas if not replica.pod.terminating]
    serving = [replica for replica in live if replica.in_rotation]
    versions = [replica.report.serving for replica in serving if replica.report and replica.report.serving]
    problem = problem or _replica_problem(fleet, live) or _gateway_problem(gateways)
    why = problem or Problem("Ready", f"{len(serving)} of {fleet.spec.replicas} replicas are in rotation.")
    ready = build_condition(
        fleet.status, "Ready", not problem, why.reason, why.message, metadata.generation, now
    )
    return RolloutReplicaStatus(
        observed_generation=metadata.generation,
        conditions=[ready],
        replicas=len(live),
        ready_replicas=len(serving),
        updated_replicas=sum(replica.pod.spec_hash == spec_hash for replica in live),
        state=_state(fleet, serving),
        selector=",".join(f"{key}={value}" for key, value in selector(metadata.name, REPLICA).items()),
        endpoint=names.endpoint(metadata.name, metadata.namespace),
        target=target,
        current=min(versions, default=fleet.status.current if serving else None),
    )


def _replica_problem(fleet: RolloutReplica, replicas: Sequence[ReplicaView]) -> Problem | None:
    wanted, serving = fleet.spec.replicas, sum(replica.in_rotation for replica in replicas)
    if wanted == 0:
        return Problem("ScaledToZero", "spec.replicas is 0.")
    if serving >= wanted:
        return None
    waiting = sorted((replica for replica in replicas if not replica.in_rotation), key=lambda r: r.pod.name)
    count = f"{serving} of {wanted} replicas are in rotation."
    for replica in waiting:
        report = replica.report
        if report and report.directive.target.id in report.failures:
            return Problem("Lagging", f"{count} {replica.pod.name}: {report.activity}")
        if replica.pod.problem:
            return replica.pod.problem
    notes = (f"{replica.pod.name}: {replica.report.activity}" for replica in waiting if replica.report)
    return Problem("Starting", f"{count} {next(notes, '')}".strip())


def _gateway_problem(gateways: Sequence[PodView]) -> Problem | None:
    if any(pod.ready and not pod.terminating for pod in gateways):
        return None
    return next((pod.problem for pod in gateways if pod.problem), Problem("Starting", "No gateway is ready."))


def _state(
    fleet: RolloutReplica, serving: Sequence[ReplicaView]
) -> Literal["Serving", "Pausing", "Paused", "Resuming"]:
    spec = fleet.spec
    followed = all(
        replica.report
        and replica.report.state is spec.state
        and replica.report.directive.pause_policy is spec.pause_policy
        for replica in serving
    )
    if spec.state is FleetState.PAUSED:
        return "Paused" if followed else "Pausing"
    return "Serving" if followed or fleet.status.state in (None, "Serving") else "Resuming"
