"""Tracks what a run has stored, to tell which folders each version needs and which can be deleted."""

import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.store.paths import snapshot_folder, version_folder

SNAPSHOT_EVERY = 20
"""How long a chain of deltas grows before it gets a snapshot. That bounds what a new replica must read."""


class StoredFolder(NamedTuple):
    """One folder that a run has stored: a version, or a snapshot of one."""

    version: WeightVersion
    is_snapshot: bool = False

    def folder(self, store: Folder) -> Folder:
        if self.is_snapshot:
            return snapshot_folder(store, self.version)
        return version_folder(store, self.version)


class StoreHistory:
    """The folders of one run, each with the version that it is a delta from. Any thread may use it.

    Only the run that claimed an epoch writes or deletes in it, so the store itself never has to be read.
    """

    def __init__(self) -> None:
        self._bases: dict[StoredFolder, WeightVersion | None] = {}
        self._kept: set[WeightVersion] = set()
        self._lock = threading.Lock()

    def add(self, stored: StoredFolder, base: WeightVersion | None, *, keep: bool = False) -> None:
        """Records a new folder. With `keep`, its version is never deleted."""
        with self._lock:
            self._bases.setdefault(stored, base)
            if keep:
                self._kept.add(stored.version)

    def remove(self, stored: StoredFolder) -> None:
        with self._lock:
            del self._bases[stored]

    def chain(self, version: WeightVersion) -> list[StoredFolder]:
        """Returns the folders that a reader who holds nothing needs for a version, newest first."""
        with self._lock:
            return list(self._walk_chain(version))

    def unneeded(
        self, oldest_in_use: WeightVersion, latest: int, pinned: Collection[WeightVersion] = ()
    ) -> list[StoredFolder]:
        """Returns the folders that no wanted version needs.

        A version is wanted if it is one of the `latest`, or is kept or pinned, or may still be in use.
        """
        with self._lock:
            published = [stored.version for stored in self._bases if not stored.is_snapshot]
            wanted = {
                *published[-latest:],
                *self._kept,
                *(each for each in published if each >= oldest_in_use or each in pinned),
            }
            needed = {StoredFolder(version) for version in wanted}
            for version in wanted:
                needed.update(self._walk_chain(version))
            # Newest first, so that a deletion that is cut short leaves no delta without its base.
            return [stored for stored in reversed(self._bases) if stored not in needed]

    def _walk_chain(self, version: WeightVersion | None) -> Iterator[StoredFolder]:
        while version:
            snapshot = StoredFolder(version, is_snapshot=True)
            stored = snapshot if snapshot in self._bases else StoredFolder(version)
            yield stored
            version = self._bases.get(stored)
