"""The messages of a direct transfer, in which vLLM's ranks receive weights straight from the trainer's.

The tensors travel by vLLM's own weight transfer, such as NCCL. These messages only steer it: the trainer
joins a group once, and then for each version calls start, any number of updates, and finish.
"""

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
"""The status of a call that raised `BrokenOff`. Repeating such a call cannot help."""
JOIN_SECONDS = 60
"""How long an engine's ranks may take to reach the trainer."""
IDLE_SECONDS = 60
"""How long a paused replica waits for the trainer's next call."""


class BrokenOff(Exception):
    """The transfer has failed, or no transfer is open for this call."""


class Size(Struct, frozen=True):
    """The answer at `SIZE_PATH`."""

    ranks: int
    """How many ranks all the engines that have started have together."""


class TransferGroup(Struct, frozen=True):
    """The replicas that have joined one trainer."""

    name: str
    replicas: int


class Join(Struct, frozen=True):
    """A request that the engines join the trainer's process group."""

    init_info: dict[str, Any]
    """vLLM's own argument. The gateway sets its `rank_offset` for each replica."""
    group: TransferGroup | None = None
    first_rank: int = 0
    """How many of the group's ranks come before this replica's."""


class Call(Struct, frozen=True):
    """A request to start, update or finish the transfer of one version."""

    group: TransferGroup
    version: WeightVersion | None = None
    """None stands for whichever transfer is open, as on vLLM's own routes. `number` is then not checked."""
    number: int = 0
    """How many updates came before. Without it, a repeated update would receive the next one's tensors."""
    update_info: Raw = Raw(b"null")
    probe: Probe | None = None


class Progress(Struct, frozen=True):
    """The answer to a `Call`."""

    done: bool
    """For a start, whether every replica has paused. The trainer repeats the call until they have, and that
    keeps the first ones waiting."""
