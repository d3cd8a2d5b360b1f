"""The saved record of a fleet's targets. It lives in a ConfigMap, so it outlasts any WeightSync or status."""

import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.protocol.replica import BASE_UPDATE, WeightUpdate

FORMAT = 1
HISTORY_LENGTH = 64
_KEY = "ledger.json"


class Entry(msgspec.Struct, frozen=True):
    update: WeightUpdate = msgspec.field(name="release")
    since: float
    """When the release became the target, in seconds of Unix time."""


class TargetHistory(msgspec.Struct, frozen=True):
    format: int = FORMAT
    entries: tuple[Entry, ...] = ()
    """The latest targets, oldest first."""
    commits: dict[str, str] = {}
    """The commit of a hub model that each `engine.revision` in use stands for. The key of none is empty."""

    @property
    def target(self) -> WeightUpdate:
        return self.entries[-1].update if self.entries else BASE_UPDATE

    def advance(self, update: WeightUpdate, now: float) -> "TargetHistory":
        """Makes `update` the target if it is newer. The target never goes back."""
        if update.version <= self.target.version:
            return self
        return msgspec.structs.replace(self, entries=(*self.entries, Entry(update, now))[-HISTORY_LENGTH:])

    def to_data(self) -> dict[str, str]:
        return {_KEY: msgspec.json.encode(self).decode()}

    @classmethod
    def from_config_map(cls, config_map: Manifest) -> "TargetHistory":
        """Raises ValueError if the ConfigMap holds no ledger that this release can read."""
        try:
            ledger = msgspec.json.decode(config_map.get("data", {}).get(_KEY, ""), type=cls)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if ledger.format > FORMAT:
            raise ValueError(f"it has format {ledger.format}, which needs a newer Rollout Fleet")
        return ledger
