"""Deletes the chunks that no row uses any more, on a thread, so that no call of the queue waits for that."""

import logging
import math
import threading

from rollout_fleet.queue.backend import QueueBackend, lock_deadline
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import freeing
from rollout_fleet.queue.storage.stores import MAX_CALL_CHUNKS, Store
from rollout_fleet.runtime import threads

log = logging.getLogger("rollout_fleet")


class Sweeper:
    """Deletes garbage from the store, and then tells the index.

    The index lists a chunk until it is told, so whatever one sweep leaves undone, a later one finds.
    """

    def __init__(self, backend: QueueBackend, store: Store) -> None:
        self._backend = backend
        self._store = store
        self._lock = threading.Lock()
        self._thread: threads.Thread | None = None
        self._garbage: set[str] = set()

    def add(self, garbage: list[str]) -> None:
        """Has these chunks deleted, and returns at once."""
        with self._lock:
            self._garbage.update(garbage)
            if garbage and not (self._thread and self._thread.is_alive()):
                # It is no daemon, so a program that exits without closing its queue leaves no garbage.
                self._thread = threads.start(self._sweep, "rollout-fleet-sweeper", daemon=False)

    def wait(self) -> None:
        """Returns once the chunks that were added have been dealt with."""
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def delete(self, garbage: list[str]) -> None:
        """Deletes these chunks, and any more that the index then names, on the caller's thread."""
        while garbage:
            self._store.delete(garbage)
            garbage = self._backend.run(freeing.collect_garbage, garbage)

    def _sweep(self) -> None:
        with lock_deadline(math.inf):  # the thread outlives the call that started it, and its deadline
            while garbage := self._take():
                try:
                    self.delete(garbage)
                except (QueueError, OSError) as error:
                    log.warning("Values that the queue no longer needs were not deleted yet: %s", error)

    def _take(self) -> list[str]:
        """Returns the chunks for one call of the store. The index will name the others again."""
        with self._lock:
            garbage = list(self._garbage)[:MAX_CALL_CHUNKS]
            self._garbage.clear()
            if not garbage:
                self._thread = None
            return garbage
