"""A fleet as a TorchRL policy."""

from rollout_fleet.integrations.extras import require

require("torchrl", "torchrl")

from rollout_fleet.integrations.torchrl.wrapper import FleetWrapper  # noqa: E402

__all__ = ["FleetWrapper"]
