"""Whether a fleet's status is one that a caller waits for."""

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.errors import FleetError

START_SECONDS = 3600
_HOPELESS = ("InvalidSpec", "NameTaken", "InvalidImageName", "ErrImageNeverPull")


def is_ready(fleet: RolloutReplica) -> bool:
    """Raises if waiting cannot help. An unschedulable pod is waited for, since nodes may be on their way."""
    ready = fleet.status.condition("Ready")
    # An engine that has failed under a trainer has started before, and is likely to again.
    hopeless = _HOPELESS if fleet.epoch else (*_HOPELESS, "EngineFailed")
    if ready and ready.reason in hopeless and not fleet.status.ready_replicas:
        raise FleetError(f"Fleet {fleet.metadata.name} cannot start. {ready.message}")
    return fleet.status.holds("Ready")


def can_take_weights(fleet: RolloutReplica) -> bool:
    """Replicas that have lost their target's files can still take a new version."""
    ready = fleet.status.condition("Ready")
    return fleet.status.ready_replicas > 0 or is_ready(fleet) or bool(ready and ready.reason == "Lagging")
