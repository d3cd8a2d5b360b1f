"""One process's use of a queue: its writes, the leases that it keeps alive, and its waiting.

Values go between here and the store. The ledger hears of them only once they are stored.
"""

import contextlib
import copy
import logging
import os
import threading
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace

from rollout_fleet.queue.backend import QueueBackend, lock_deadline
from rollout_fleet.queue.chunk_names import ChunkNames
from rollout_fleet.queue.errors import DiskFull, QueueError
from rollout_fleet.queue.index import freeing, leases, partitions, writing
from rollout_fleet.queue.messages import Ask, NotYet, Write
from rollout_fleet.queue.storage import chunks, columns
from rollout_fleet.queue.storage.stores import Store
from rollout_fleet.queue.sweeper import Sweeper
from rollout_fleet.runtime import clock

log = logging.getLogger("rollout_fleet")

LEASE_SECONDS = 30
_LEASE_LOOK_SECONDS = 1
"""A lease runs out with no change to the ledger, so a reader looks again this often."""
_LONGEST_REST_SECONDS = 0.05

_reader: ContextVar[tuple[object, object] | None] = ContextVar("reader", default=None)


def _this_reader() -> object:
    """A thread, in one context. `asyncio.to_thread` reuses threads, but gives each call a new context."""
    found, thread = _reader.get(), threading.current_thread()
    if found is None or found[0] is not thread:
        _reader.set(found := (thread, object()))
    return found[1]


@dataclass(eq=False)
class Hold:
    """Its lease is renewed for as long as something refers to it."""

    ask: Ask
    reader: object


class Patience:
    """One call's waiting. It rests longer each time that it wakes in vain, so many waiters cost little."""

    def __init__(self, backend: QueueBackend, seconds: float) -> None:
        self._backend = backend
        self.deadline = clock.monotonic() + seconds
        self._rest = 0.0

    def wait(self, not_yet: NotYet) -> bool:
        """False if the time is up."""
        if (left := self.deadline - clock.monotonic()) <= 0:
            return False
        clock.sleep(rest := min(self._rest, left))
        self._rest = min(2 * self._rest + 0.001, _LONGEST_REST_SECONDS)
        self._backend.wait(not_yet.changes, min(left - rest, _LEASE_LOOK_SECONDS))
        return True


class Connection:
    def __init__(self, backend: QueueBackend, payloads: Store | None, lease_seconds: float) -> None:
        self._backend, self._payloads, self.lease_seconds = backend, payloads, lease_seconds
        self.store = payloads or backend.store
        self.sweeper = Sweeper(backend, self.store)
        self._names = ChunkNames(backend)
        self._holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._renewer: threading.Thread | None = None
        self._closed = threading.Event()
        self._is_deleted = False
        self._process = os.getpid()

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (copy.copy(self._backend), self._payloads, self.lease_seconds)

    @property
    def backend(self) -> QueueBackend:
        self._check_process()
        if self._closed.is_set():
            raise QueueError("The queue is closed.")
        return self._backend

    def write(
        self,
        write: Write,
        fields: Mapping[str, columns.Encoded],
        seconds: float,
        stop: threading.Event | None = None,
    ) -> None:
        """`stop` ends the wait for room as a timeout does."""
        patience = Patience(self.backend, seconds)

        def attempt() -> None:
            parts, pieces = chunks.pack(fields, self.store.chunk_bytes, self._names.take)
            packed = replace(write, pieces=pieces, chunks=list(parts))
            try:
                chunks.write(self.store, parts)
                while isinstance(outcome := self.backend.run(writing.commit, packed), NotYet):
                    if (stop and stop.is_set()) or not patience.wait(outcome):
                        raise TimeoutError(
                            f"Partition {write.partition!r} stayed full for {seconds:g} s, and nothing was "
                            "written. Rows leave when it is cleared, or once free_after's tasks had them."
                        )
            except Exception:
                self._abandon(packed.chunks)
                raise
            self.sweeper.add(outcome)

        with lock_deadline(patience.deadline):
            try:
                attempt()
            except DiskFull:
                # Values that no row uses any more may have held the room.
                self.sweeper.wait()
                attempt()

    def hold(self, ask: Ask) -> Hold:
        with self._lock:
            self._holds[ask.token] = hold = Hold(ask, _this_reader())
            if self._renewer is None:
                self._renewer = threading.Thread(target=self._renew, name="rollout-fleet-leases", daemon=True)
                self._renewer.start()
        return hold

    def drop(self, hold: Hold) -> None:
        with self._lock:
            self._holds.pop(hold.ask.token, None)

    def holds(self, partition: str, task: str) -> list[Hold]:
        self._check_process()
        with self._lock:
            held = list(self._holds.values())
        return [each for each in held if (each.ask.partition, each.ask.task) == (partition, task)]

    def held_by_caller(self, partition: str, task: str) -> list[str]:
        """Their tokens."""
        return [each.ask.token for each in self.holds(partition, task) if each.reader is _this_reader()]

    def close(self, delete: bool) -> None:
        """In a forked child there is nothing to release, since the leases and files are the parent's."""
        if not self._closed.is_set() and os.getpid() == self._process:
            try:
                if delete:
                    self._empty()
            except BaseException:
                self._end(delete=False)
                raise
            self._end(delete)
        elif delete and not self._is_deleted:
            copy.copy(self).close(delete=True)
        self._is_deleted |= delete

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise QueueError("A queue cannot be used across a fork. Start processes with the method 'spawn'.")

    def _empty(self) -> None:
        self._names.close()
        self._backend.run(partitions.clear_all)
        self.sweeper.delete(self._backend.run(freeing.garbage))

    def _end(self, delete: bool) -> None:
        self._closed.set()
        with self._lock:
            tokens, renewer = list(self._holds), self._renewer
        if renewer:
            renewer.join()
        self.sweeper.wait()
        # Leases and names run out by themselves if the ledger cannot be told, as when it was deleted.
        with contextlib.suppress(QueueError):
            self._names.close()
            if tokens:
                self._backend.run(leases.release, tokens)
        self._backend.close(delete)

    def _abandon(self, names: list[str]) -> None:
        try:
            self.sweeper.delete(self._backend.run(freeing.abandon, names))
        except (QueueError, OSError) as error:
            log.debug("The values of a failed write stay until a later sweep: %s", error)

    def _renew(self) -> None:
        while not self._closed.wait(self.lease_seconds / 4):
            with self._lock:
                if not (tokens := list(self._holds)):
                    self._renewer = None
                    return
            try:
                self._backend.run(leases.renew, tokens)
            except QueueError as error:
                log.warning("The leases of %d batches were not renewed: %s", len(tokens), error)
