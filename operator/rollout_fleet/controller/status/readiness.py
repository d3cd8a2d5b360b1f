"""Finds out from a fleet's pods and agents why the fleet is not ready."""

from collections.abc import Sequence

from rollout_fleet.controller.plan.views import PodView, Problem, ReplicaView, statuses_by_name

_REMOVAL_SECONDS = 15
"""A kubelet that works removes a pod within this time of the end of its grace period."""


def find_problem(
    desired_replicas: int, replicas: Sequence[ReplicaView], gateways: Sequence[PodView], now: float
) -> Problem | None:
    """Returns the most telling reason why the fleet is not ready, or None if it is."""
    return (
        _replica_problem(desired_replicas, replicas, now)
        or _gateway_problem(gateways)
        or _trainer_problem(replicas)
    )


def _replica_problem(desired: int, replicas: Sequence[ReplicaView], now: float) -> Problem | None:
    if desired == 0:
        return Problem("ScaledToZero", "spec.replicas is 0.")
    live = [replica for replica in replicas if not replica.terminating]
    waiting = [replica for replica in live if not replica.in_rotation]
    serving = len(live) - len(waiting)
    if serving >= desired:
        return None

    count = f"{serving} of {desired} replicas are in rotation."
    waiting.sort(key=lambda replica: replica.pod.name)
    for replica in waiting:
        status = replica.agent_status
        if status and status.agent_spec.target.id in status.failures:
            return Problem("Lagging", f"{count} {replica.pod.name}: {status.activity}")
        if problems := [pod.problem for pod in replica.pods if pod.problem]:
            # When one pod's engine fails, the replica's other pods end too. The cause is the one to show.
            return min(problems, key=lambda problem: problem.is_side_effect)
    if pod := _find_pod_on_lost_node(replicas, now):
        return Problem("NodeLost", f"{count} {_describe_lost_node(pod)}")
    activities = (f"{name}: {status.activity}" for name, status in statuses_by_name(waiting).items())
    return Problem("Starting", f"{count} {next(activities, '')}".strip())


def _find_pod_on_lost_node(replicas: Sequence[ReplicaView], now: float) -> PodView | None:
    """Returns a pod that should be gone by now. On a dead node nobody confirms its deletion.

    A node that is only cut off looks the same and still runs the pod, so the operator never forces the
    deletion. Kubernetes does, once the Node is deleted or marked as out of service.
    """
    for replica in replicas:
        for pod in replica.pods:
            if pod.node and pod.grace_period_end and now > pod.grace_period_end + _REMOVAL_SECONDS:
                return pod
    return None


def _describe_lost_node(pod: PodView) -> str:
    return (
        f"Node {pod.node} has not removed pod {pod.name}, which cannot be made anew until then. "
        "If the machine is off, delete the Node or give it the taint "
        "node.kubernetes.io/out-of-service:NoExecute."
    )


def _gateway_problem(gateways: Sequence[PodView]) -> Problem | None:
    if any(pod.ready and not pod.terminating for pod in gateways):
        return None
    problems = (pod.problem for pod in gateways if pod.problem)
    return next(problems, Problem("Starting", "No gateway is ready."))


def _trainer_problem(replicas: Sequence[ReplicaView]) -> Problem | None:
    """Returns the problem of a hybrid fleet's trainer, whose replica goes on serving without it."""
    for replica in replicas:
        for pod in replica.pods:
            is_trainers = pod.problem is not None and pod.problem.container == "trainer"
            if is_trainers and replica.in_rotation and not replica.terminating:
                return pod.problem
    return None
