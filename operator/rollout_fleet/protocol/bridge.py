"""What a gateway asks of the bridge, which has the rights in Kubernetes that a gateway must not have."""

from msgspec import Struct

from rollout_fleet.api.rollout_replica import PausePolicy
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.direct import TransferGroup

BRIDGE_PORT = 8080
RUN_PARAMETER = "run"
"""In an order's query: the run whose key the trainer sent. It is absent if the trainer sent the token."""
REVOKED = 403
"""The status of an order from a run that has been shut out."""


def fleet_path(namespace: str, name: str) -> str:
    return f"/fleets/{namespace}/{name}"


class CheckRun(Struct, frozen=True, tag=True):
    """Does nothing but what every order does first: it fails if its run has been shut out."""

    changes_weights: bool = False


class Pause(Struct, frozen=True, tag=True):
    policy: PausePolicy


class Resume(Struct, frozen=True, tag=True):
    """Waits for every open sync first."""


class Sleep(Struct, frozen=True, tag=True):
    level: int
    policy: PausePolicy


class Wake(Struct, frozen=True, tag=True):
    tags: list[str] | None


class SetDeltaBase(Struct, frozen=True, tag=True):
    path: str


class ServeFolder(Struct, frozen=True, tag=True):
    """Is answered once the fleet serves it."""

    path: str
    number: int | None = None
    model_name: str | None = None
    may_be_served: bool = False
    """The trainer has asked for this very version before."""


class OpenTransfer(Struct, frozen=True, tag=True):
    """Is answered once its WeightSync exists."""

    group: TransferGroup


class AwaitSync(Struct, frozen=True, tag=True):
    """Is answered once the newest sync has ended, and with an error if it has failed."""


BridgeRequest = (
    CheckRun | Pause | Resume | Sleep | Wake | SetDeltaBase | ServeFolder | OpenTransfer | AwaitSync
)


class Outcome(Struct, frozen=True):
    version: WeightVersion | None = None
