"""The saved record of a fleet's targets. It lives in a ConfigMap, so it outlasts any WeightSync or status."""

import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.protocol.replica import BASE_RELEASE, Release

FORMAT = 1
HISTORY = 64
_KEY = "ledger.json"


class Entry(msgspec.Struct, frozen=True):
    release: Release
    since: float
    """When the release became the target, in seconds of Unix time."""


class Ledger(msgspec.Struct, frozen=True):
    format: int = FORMAT
    entries: tuple[Entry, ...] = ()
    """The latest targets, oldest first."""
    commits: dict[str, str] = {}
    """The commit of a hub model that each `engine.revision` in use stands for. The key of none is empty."""

    @property
    def target(self) -> Release:
        return self.entries[-1].release if self.entries else BASE_RELEASE

    def advance(self, release: Release, now: float) -> "Ledger":
        """Makes `release` the target if it is newer. The target never goes back."""
        if release.version <= self.target.version:
            return self
        return msgspec.structs.replace(self, entries=(*self.entries, Entry(release, now))[-HISTORY:])

    def to_data(self) -> dict[str, str]:
        return {_KEY: msgspec.json.encode(self).decode()}

    @classmethod
    def from_config_map(cls, config_map: Manifest) -> "Ledger":
        """Raises ValueError if the ConfigMap holds no ledger that this release can read."""
        try:
            ledger = msgspec.json.decode(config_map.get("data", {}).get(_KEY, ""), type=cls)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if ledger.format > FORMAT:
            raise ValueError(f"it has format {ledger.format}, which needs a newer Rollout Fleet")
        return ledger
