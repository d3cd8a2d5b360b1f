"""Builds standard conditions."""

from datetime import UTC, datetime

from rollout_fleet.api.meta import Condition, Status

_MAX_MESSAGE = 2000


def timestamp(now: float) -> datetime:
    return datetime.fromtimestamp(int(now), UTC)


def build_condition(
    previous: Status, name: str, holds: bool, reason: str, message: str, generation: int, now: float
) -> Condition:
    """The time of the last transition moves only when the truth of the condition does."""
    before = previous.condition(name)
    return Condition(
        type=name,
        status="True" if holds else "False",
        reason=reason,
        message=message[:_MAX_MESSAGE],
        last_transition_time=before.last_transition_time
        if before and previous.holds(name) == holds
        else timestamp(now),
        observed_generation=generation,
    )
