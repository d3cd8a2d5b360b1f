"""Deletes the values that no row uses any more, on a thread, so that no call of the queue waits for that."""

import logging
import threading

from rollout_fleet.queue.backend import QueueBackend
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import freeing
from rollout_fleet.queue.storage.stores import CALL_CHUNKS, Store

log = logging.getLogger("rollout_fleet")


class Sweeper:
    """The ledger lists a chunk until it is deleted, so what one sweep leaves undone, a later one finds."""

    def __init__(self, backend: QueueBackend, store: Store) -> None:
        self._backend, self._store = backend, store
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._garbage: set[str] = set()

    def add(self, garbage: list[str]) -> None:
        """Has these chunks deleted, and returns at once."""
        with self._lock:
            self._garbage.update(garbage)
            if garbage and not (self._thread and self._thread.is_alive()):
                # It is no daemon, so a program that exits without closing its queue leaves no garbage.
                self._thread = threading.Thread(target=self._run, name="rollout-fleet-sweeper", daemon=False)
                self._thread.start()

    def wait(self) -> None:
        """Returns once the chunks that were added have been dealt with."""
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def delete(self, garbage: list[str]) -> None:
        """Deletes these chunks, and any more that the ledger then names, on the caller's thread."""
        while garbage:
            self._store.delete(garbage)
            garbage = self._backend.run(freeing.garbage, garbage)

    def _run(self) -> None:
        while garbage := self._take():
            try:
                self.delete(garbage)
            except (QueueError, OSError) as error:
                log.warning("Values that the queue no longer needs were not deleted yet: %s", error)

    def _take(self) -> list[str]:
        """The ledger names whatever does not fit one call of the store again."""
        with self._lock:
            garbage, self._garbage = list(self._garbage)[:CALL_CHUNKS], set()
            if not garbage:
                self._thread = None
            return garbage
