"""Builds a RolloutReplica's status."""

from collections.abc import Sequence

from rollout_fleet.api import names
from rollout_fleet.api.meta import REPLICA, Condition
from rollout_fleet.api.rollout_replica import FleetState, ObservedState, RolloutReplica, RolloutReplicaStatus
from rollout_fleet.controller.plan.holder_plan import HOLDING_WEIGHTS, WEIGHTS_LOST, Hold, find_lost_weights
from rollout_fleet.controller.plan.revision_plan import find_commit
from rollout_fleet.controller.plan.views import PodView, Problem, ReplicaView
from rollout_fleet.controller.specs.pod_parts import selector
from rollout_fleet.controller.status.conditions import build_condition
from rollout_fleet.protocol.pod_group import POD_GROUP_LOST
from rollout_fleet.protocol.target_history import TargetHistory

_STUCK_SECONDS = 15
"""A kubelet that works removes a pod within so long of the end of its grace period."""


def build_fleet_status(
    fleet: RolloutReplica,
    replicas: Sequence[ReplicaView],
    gateways: Sequence[PodView],
    *,
    targets: TargetHistory | None,
    spec_hash: str,
    problem: Problem | None,
    hold: Hold | None,
    now: float,
) -> RolloutReplicaStatus:
    """`problem` is one that the operator met itself. It comes before any that the pods show."""
    metadata = fleet.metadata
    live = [replica for replica in replicas if not replica.terminating]
    going = [replica for replica in replicas if replica.terminating]
    serving = [replica for replica in live if replica.in_rotation]
    versions = [
        replica.agent_status.serving
        for replica in serving
        if replica.agent_status and replica.agent_status.serving
    ]
    lost = find_lost_weights(targets.target, replicas) if targets else None
    problem = (
        problem
        or _replica_problem(fleet, live, _node_problem(going, now))
        or _gateway_problem(gateways)
        or _trainer_problem(live)
    )
    why = problem or Problem("Ready", f"{len(serving)} of {fleet.spec.replicas} replicas are in rotation.")
    # `kubectl get` and the client's errors show only the condition Ready, so it repeats these two.
    notices = {WEIGHTS_LOST: lost, HOLDING_WEIGHTS: hold.why if hold else None}
    message = " ".join(each.message for each in (why, *notices.values()) if each)
    conditions = [
        build_condition(fleet.status, "Ready", not problem, why.reason, message, metadata.generation, now),
        _asleep(fleet, now),
        *(
            build_condition(fleet.status, name, True, notice.reason, notice.message, metadata.generation, now)
            for name, notice in notices.items()
            if notice
        ),
    ]
    return RolloutReplicaStatus(
        observed_generation=metadata.generation,
        conditions=conditions,
        replicas=len(live),
        ready_replicas=len(serving),
        updated_replicas=sum(replica.is_from(spec_hash) for replica in live),
        state=_state(fleet, live),
        selector=",".join(f"{key}={value}" for key, value in selector(metadata.name, REPLICA).items()),
        endpoint=names.endpoint(metadata.name, metadata.namespace),
        target=targets.target.version if targets else fleet.status.target,
        current=min(versions, default=fleet.status.current if serving else None),
        model_revision=find_commit(targets, fleet.spec) if targets else fleet.status.model_revision,
        manifest_formats=_common_formats(fleet, live),
    )


def _common_formats(fleet: RolloutReplica, replicas: Sequence[ReplicaView]) -> list[int] | None:
    """An agent that has not been heard from is taken to read what the status last said."""
    agent_statuses = [replica.latest_status for replica in replicas]
    formats = {agent_status.manifest_formats for agent_status in agent_statuses if agent_status}
    if fleet.status.manifest_formats is not None and not (agent_statuses and all(agent_statuses)):
        formats.add(tuple(fleet.status.manifest_formats))
    return sorted(set.intersection(*map(set, formats))) if formats else None


def _replica_problem(
    fleet: RolloutReplica, live: Sequence[ReplicaView], stuck: Problem | None
) -> Problem | None:
    wanted, serving = fleet.spec.replicas, sum(replica.in_rotation for replica in live)
    if wanted == 0:
        return Problem("ScaledToZero", "spec.replicas is 0.")
    if serving >= wanted:
        return None
    waiting = sorted((replica for replica in live if not replica.in_rotation), key=lambda r: r.pod.name)
    count = f"{serving} of {wanted} replicas are in rotation."
    for replica in waiting:
        agent_status = replica.agent_status
        if agent_status and agent_status.agent_spec.target.id in agent_status.failures:
            return Problem("Lagging", f"{count} {replica.pod.name}: {agent_status.activity}")
        if problems := [pod.problem for pod in replica.pods if pod.problem]:
            # When one pod's engine fails, the others only say that they were left alone.
            return min(problems, key=lambda problem: POD_GROUP_LOST in problem.message)
    if stuck:
        return Problem(stuck.reason, f"{count} {stuck.message}")
    notes = (
        f"{replica.pod.name}: {replica.agent_status.activity}" for replica in waiting if replica.agent_status
    )
    return Problem("Starting", f"{count} {next(notes, '')}".strip())


def _node_problem(replicas: Sequence[ReplicaView], now: float) -> Problem | None:
    """On a dead node nobody confirms a deletion, and the StatefulSet makes no successor until then.

    A node that is only cut off looks the same and still runs the pod, so the operator never forces the
    deletion. Kubernetes does, once the Node is deleted or marked as out of service.
    """
    for pod in (pod for replica in replicas for pod in replica.pods):
        if pod.node and pod.due and now > pod.due + _STUCK_SECONDS:
            message = (
                f"Node {pod.node} has not removed pod {pod.name}, which cannot be made anew until then. "
                "If the machine is off, delete the Node or give it the taint "
                "node.kubernetes.io/out-of-service:NoExecute."
            )
            return Problem("NodeLost", message)
    return None


def _gateway_problem(gateways: Sequence[PodView]) -> Problem | None:
    if any(pod.ready and not pod.terminating for pod in gateways):
        return None
    return next((pod.problem for pod in gateways if pod.problem), Problem("Starting", "No gateway is ready."))


def _trainer_problem(replicas: Sequence[ReplicaView]) -> Problem | None:
    problems = (pod.problem for replica in replicas if replica.in_rotation for pod in replica.pods)
    return next((each for each in problems if each and "Container trainer " in each.message), None)


def _asleep(fleet: RolloutReplica, now: float) -> Condition:
    """Its last transition tells when the fleet woke, from which on the time of a waiting sync runs."""
    spec = fleet.spec
    holds, message = spec.state is FleetState.ASLEEP, f"spec.state is {spec.state}."
    return build_condition(fleet.status, "Asleep", holds, spec.state, message, fleet.metadata.generation, now)


def _state(fleet: RolloutReplica, replicas: Sequence[ReplicaView]) -> ObservedState:
    """An engine that is out of rotation takes no request, but it still holds its GPUs."""
    spec, before = fleet.spec, fleet.status.state
    followed = all(
        (agent_status := replica.agent_status)
        and agent_status.state is spec.state
        and (agent_status.agent_spec.pause_policy, agent_status.agent_spec.asleep)
        == (spec.pause_policy, spec.asleep)
        for replica in replicas
        if replica.in_rotation or (replica.agent_status and (spec.asleep or replica.agent_status.asleep))
    )
    is_waking = before in ("Asleep", "WeightsAwake", "Waking")
    if spec.state is FleetState.ASLEEP and spec.weights_awake:
        return "WeightsAwake" if followed else "Waking" if is_waking else "FallingAsleep"
    if spec.state is FleetState.ASLEEP:
        return "Asleep" if followed else "FallingAsleep"
    if spec.state is FleetState.PAUSED:
        return "Paused" if followed else "Pausing"
    return "Serving" if followed or before in (None, "Serving") else "Waking" if is_waking else "Resuming"
