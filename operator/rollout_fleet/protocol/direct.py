"""What a trainer, the gateway and the agents say to each other for a direct transfer."""

from typing import Any

from msgspec import Raw, Struct

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.probe import Probe

SIZE_PATH = "/fleet/direct/size"
JOIN_PATH = "/fleet/direct/join"
START_PATH = "/fleet/direct/start"
UPDATE_PATH = "/fleet/direct/update"
FINISH_PATH = "/fleet/direct/finish"
CALL_PATHS = (START_PATH, UPDATE_PATH, FINISH_PATH)
ABANDON_PATH = "/fleet/direct/abandon"
BROKEN_OFF = 409
"""The status of a call that no second try can help."""
JOIN_SECONDS = 60
IDLE_SECONDS = 60
"""How long a paused replica waits for the trainer's next call."""


class BrokenOff(Exception):
    """The transfer has failed, or the call has none to go to."""


class Size(Struct, frozen=True):
    ranks: int
    """Of all engines that have started."""


class TransferGroup(Struct, frozen=True):
    """The replicas that have joined one trainer."""

    name: str
    replicas: int


class Join(Struct, frozen=True):
    init_info: dict[str, Any]
    """As for vLLM. From the gateway on, its `rank_offset` is that of one replica."""
    group: TransferGroup | None = None
    first_rank: int = 0
    """How many of the group's ranks come before this replica's."""


class Call(Struct, frozen=True):
    group: TransferGroup
    version: WeightVersion | None = None
    """None for whichever transfer is open, as vLLM's own routes have it. The number is then not checked."""
    number: int = 0
    """How many updates came before. One that arrived twice would take the next one's bytes for its own."""
    update_info: Raw = Raw(b"null")
    probe: Probe | None = None


class Progress(Struct, frozen=True):
    done: bool
    """For a start, whether every replica has paused. Until then the call is repeated, which keeps them so."""
