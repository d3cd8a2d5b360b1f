"""The saved record of a fleet's targets. It lives in a ConfigMap, so it outlasts any WeightSync or status."""

import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.protocol.replica import BASE_UPDATE, WeightUpdate

FORMAT = 1
HISTORY_LENGTH = 64
"""How many targets the history keeps."""
_KEY = "ledger.json"


class Entry(msgspec.Struct, frozen=True):
    """One target, past or present."""

    update: WeightUpdate = msgspec.field(name="release")
    since: float
    """The Unix time at which the update became the target."""


class TargetHistory(msgspec.Struct, frozen=True):
    """The updates that a fleet has had as its target. The operator writes it, and trainers read it."""

    format: int = FORMAT
    entries: tuple[Entry, ...] = ()
    """The latest targets, oldest first."""
    commits: dict[str, str] = {}
    """The hub commit that each `engine.revision` in use stands for. An unset revision has an empty key."""

    @property
    def target(self) -> WeightUpdate:
        return self.entries[-1].update if self.entries else BASE_UPDATE

    def advance(self, update: WeightUpdate, now: float) -> "TargetHistory":
        """Returns the history with `update` as its target, if that is newer. The target never goes back."""
        if update.version <= self.target.version:
            return self
        return msgspec.structs.replace(self, entries=(*self.entries, Entry(update, now))[-HISTORY_LENGTH:])

    def to_data(self) -> dict[str, str]:
        """Returns the `data` of the ConfigMap."""
        return {_KEY: msgspec.json.encode(self).decode()}

    @classmethod
    def from_config_map(cls, config_map: Manifest) -> "TargetHistory":
        """Returns the history in a ConfigMap. Raises ValueError if it is damaged or of a newer format."""
        try:
            history = msgspec.json.decode(config_map.get("data", {}).get(_KEY, ""), type=cls)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if history.format > FORMAT:
            raise ValueError(f"it has format {history.format}, which needs a newer Rollout Fleet")
        return history
