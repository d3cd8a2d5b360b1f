"""Writes one run's versions to the store, each as a delta from the last."""

import logging
from pathlib import Path

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.errors import FleetError
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.places import version_folder
from rollout_fleet.weights.store import Contents, Published, write_snapshot_if_due, write_version

log = logging.getLogger("rollout_fleet")


class Publisher:
    """Holds the last version in memory. Its methods block, and one runs at a time."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._last: Published | None = None

    def write(self, version: WeightVersion, contents: Contents, *, in_full: bool) -> SyncSource:
        try:
            self._last = write_version(self._store, version, contents, None if in_full else self._last)
        except (OSError, BadWeights) as error:
            raise FleetError(f"Version {version} could not be written: {error}") from error
        return SyncSource(
            uri=f"file://{version_folder(self._store, version)}", digest=self._last.manifest.digest
        )

    def shorten_chain(self) -> None:
        """A failure loses nothing: the next version tries again."""
        try:
            if self._last:
                write_snapshot_if_due(self._store, self._last)
        except (OSError, BadWeights) as error:
            log.warning("Could not write a snapshot: %s", error)

    def close(self) -> None:
        self._last = None
