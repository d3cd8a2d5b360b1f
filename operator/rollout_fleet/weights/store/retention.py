"""What a run has in the store, and so what each version needs, when a snapshot is due, and what can go."""

import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.store.paths import snapshot_folder, version_folder

SNAPSHOT_EVERY = 20
"""A new replica with no peer reads one full checkpoint and about this many deltas at most."""


class StoredFolder(NamedTuple):
    """One folder of the store."""

    version: WeightVersion
    is_snapshot: bool = False

    def folder(self, store: Folder) -> Folder:
        return (snapshot_folder if self.is_snapshot else version_folder)(store, self.version)


class StoreHistory:
    """Only the run that claimed an epoch writes or deletes in it, so this needs no reading of the store."""

    def __init__(self) -> None:
        self._bases: dict[StoredFolder, WeightVersion | None] = {}
        self._kept: set[WeightVersion] = set()
        self._lock = threading.Lock()

    def add(self, stored: StoredFolder, base: WeightVersion | None, *, keep: bool = False) -> None:
        with self._lock:
            self._bases.setdefault(stored, base)
            if keep:
                self._kept.add(stored.version)

    def remove(self, stored: StoredFolder) -> None:
        with self._lock:
            del self._bases[stored]

    def chain(self, version: WeightVersion) -> list[StoredFolder]:
        """What a reader with nothing at hand takes, newest first."""
        with self._lock:
            return list(self._links(version))

    def unneeded(
        self, oldest_in_use: WeightVersion, latest: int, pinned: Collection[WeightVersion] = ()
    ) -> list[StoredFolder]:
        """All but what it takes to read the `latest` versions, and those that are kept, pinned or in use."""
        with self._lock:
            published = [stored.version for stored in self._bases if not stored.is_snapshot]
            wanted = {
                *published[-latest:],
                *self._kept,
                *(each for each in published if each >= oldest_in_use or each in pinned),
            }
            needed = {
                stored for version in wanted for stored in (StoredFolder(version), *self._links(version))
            }
            # Newest first, so that a deletion that is cut short leaves no delta without its base.
            return [stored for stored in reversed(self._bases) if stored not in needed]

    def _links(self, version: WeightVersion | None) -> Iterator[StoredFolder]:
        while version:
            snapshot = StoredFolder(version, is_snapshot=True)
            yield (stored := snapshot if snapshot in self._bases else StoredFolder(version))
            version = self._bases.get(stored)
