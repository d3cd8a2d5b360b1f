"""What the chart tells the operator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    image: str
    """Runs the agent, the gateway and the init step."""
    engine_images: dict[str, str]
    """The default for each device."""
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    bridge_url: str = ""
    """Where gateways send the calls of other trainers. Without it they refuse those."""
