"""Builds standard conditions."""

from datetime import UTC, datetime
from typing import Literal

from rollout_fleet.api.meta import Condition, Status

_MAX_MESSAGE = 2000
_STATUSES: dict[bool | None, Literal["True", "False", "Unknown"]] = {
    True: "True",
    False: "False",
    None: "Unknown",
}


def timestamp(now: float) -> datetime:
    return datetime.fromtimestamp(int(now), UTC)


def build_condition(
    previous: Status, name: str, holds: bool | None, reason: str, message: str, generation: int, now: float
) -> Condition:
    """`holds` is None while that is unknown. The time of the last transition moves only when it changes."""
    before, status = previous.condition(name), _STATUSES[holds]
    return Condition(
        type=name,
        status=status,
        reason=reason,
        message=message[:_MAX_MESSAGE],
        last_transition_time=before.last_transition_time
        if before and before.status == status
        else timestamp(now),
        observed_generation=generation,
    )
