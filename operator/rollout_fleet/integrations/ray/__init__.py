"""A queue or a rollout stream that the processes of a Ray cluster share by its name."""

from rollout_fleet.integrations.extras import require

require("ray", "ray")

from rollout_fleet.integrations.ray.queue import shared_queue  # noqa: E402
from rollout_fleet.integrations.ray.rollouts import SharedRollouts, shared_rollouts  # noqa: E402

__all__ = ["SharedRollouts", "shared_queue", "shared_rollouts"]
