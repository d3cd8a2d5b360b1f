"""What a gateway asks of the bridge, which has the rights in Kubernetes that a gateway must not have."""

from msgspec import Struct

from rollout_fleet.api.rollout_replica import PausePolicy
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.direct import TransferGroup

BRIDGE_PORT = 8080
RUN_PARAMETER = "run"
"""The query parameter that names the run whose key the trainer sent. It is absent if that was the token."""
REVOKED = 403
"""The status that answers a request from a run whose key is revoked."""


def fleet_path(namespace: str, name: str) -> str:
    return f"/fleets/{namespace}/{name}"


class CheckRun(Struct, frozen=True, tag=True):
    """Asks only for the check that every request begins with: that its run's key is not revoked."""

    changes_weights: bool = False


class Pause(Struct, frozen=True, tag=True):
    """Asks the fleet to pause, for `spec.gateway.pauseSeconds` at most."""

    policy: PausePolicy


class Resume(Struct, frozen=True, tag=True):
    """Asks the fleet to serve again, once every open sync has ended."""


class Sleep(Struct, frozen=True, tag=True):
    """Asks the engines to free their GPU memory."""

    level: int
    policy: PausePolicy


class Wake(Struct, frozen=True, tag=True):
    """Asks the engines to wake the memory that `tags` name, or all of it."""

    tags: list[str] | None


class SetDeltaBase(Struct, frozen=True, tag=True):
    """Names the folder from which SkyRL's deltas begin."""

    path: str


class ServeFolder(Struct, frozen=True, tag=True):
    """Asks the fleet to serve a folder of its store. The answer comes once it does."""

    path: str
    number: int | None = None
    model_name: str | None = None
    may_be_served: bool = False
    """Whether the trainer has asked for this very version before."""


class OpenTransfer(Struct, frozen=True, tag=True):
    """Asks for the WeightSync of a direct transfer. The answer comes once that exists."""

    group: TransferGroup


class AwaitSync(Struct, frozen=True, tag=True):
    """Asks to wait for the newest sync. The answer is an error if that sync fails."""


BridgeRequest = (
    CheckRun | Pause | Resume | Sleep | Wake | SetDeltaBase | ServeFolder | OpenTransfer | AwaitSync
)


class Outcome(Struct, frozen=True):
    """The bridge's answer. It has a version if the request was about a sync."""

    version: WeightVersion | None = None
