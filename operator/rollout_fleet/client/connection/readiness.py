"""The conditions on a fleet's status that callers wait for. Each raises if waiting cannot help."""

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.errors import FleetError

START_SECONDS = 3600
"""How long a fleet is given to start by default. A large model may take most of that to load."""

_PERMANENT_REASONS = ("InvalidSpec", "NameTaken", "InvalidImageName", "ErrImageNeverPull")
"""An unschedulable pod is not among these, since nodes may be on their way."""


def is_ready(fleet: RolloutReplica) -> bool:
    """Returns whether the fleet's condition Ready holds."""
    ready = fleet.status.condition("Ready")
    if ready and not fleet.status.ready_replicas:
        # An engine that has failed under a trainer has started before, and is likely to start again.
        has_never_started = ready.reason == "EngineFailed" and not fleet.epoch
        if ready.reason in _PERMANENT_REASONS or has_never_started:
            raise FleetError(f"Fleet {fleet.metadata.name} cannot start. {ready.message}")
    return fleet.status.holds("Ready")


def can_take_weights(fleet: RolloutReplica) -> bool:
    """Returns whether a replica could load a new version. One that has lost its target's files still can."""
    ready = fleet.status.condition("Ready")
    is_lagging = ready is not None and ready.reason == "Lagging"
    return fleet.status.ready_replicas > 0 or is_ready(fleet) or is_lagging


def is_scaled(fleet: RolloutReplica) -> bool:
    """Returns whether the fleet has as many replicas as its spec asks for, and is ready."""
    holding = fleet.status.condition("HoldingWeights")
    if holding and holding.reason == "NoSuccessor":
        raise FleetError(holding.message)
    if fleet.status.replicas != fleet.spec.replicas:
        return False
    return fleet.spec.replicas == 0 or is_ready(fleet)
