"""One process's use of a queue: its writes, the leases that it keeps alive, and its waiting."""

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
from rollout_fleet.queue.messages import NotYet, ReadRequest, WriteRequest
from rollout_fleet.queue.storage import chunks, columns
from rollout_fleet.queue.storage.stores import Store
from rollout_fleet.queue.sweeper import Sweeper
from rollout_fleet.runtime import clock, threads

log = logging.getLogger("rollout_fleet")

LEASE_SECONDS = 30
_RENEWALS_PER_LEASE = 4
_MAX_WAIT_SECONDS = 1
"""A lease runs out with no change to the index, so a caller that waits asks again this often."""
_MAX_BACKOFF_SECONDS = 0.05

_reader: ContextVar[tuple[threads.Thread, object] | None] = ContextVar("reader", default=None)


def _current_reader() -> object:
    """Returns an object that stands for the calling thread in its present context.

    The thread alone would not do: `asyncio.to_thread` reuses threads, but gives each call a new context.
    """
    thread = threading.current_thread()
    reader = _reader.get()
    if reader is None or reader[0] is not thread:
        reader = (thread, object())
        _reader.set(reader)
    return reader[1]


@dataclass(eq=False)
class HeldLease:
    """A lease that this process holds. It is renewed for as long as something refers to this object."""

    request: ReadRequest
    reader: object

    @property
    def token(self) -> str:
        return self.request.token


class Waiter:
    """Waits between the attempts of one call. It backs off after each, so that many waiters cost little."""

    def __init__(self, backend: QueueBackend, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = clock.monotonic() + timeout
        self._backend = backend
        self._backoff = 0.0

    def wait(self, not_yet: NotYet) -> bool:
        """Blocks until another attempt is worth making. Returns False if the time is up."""
        left = self.deadline - clock.monotonic()
        if left <= 0:
            return False
        pause = min(self._backoff, left)
        clock.sleep(pause)
        self._backoff = min(2 * self._backoff + 0.001, _MAX_BACKOFF_SECONDS)
        self._backend.wait(not_yet.changes, min(left - pause, _MAX_WAIT_SECONDS))
        return True


class Connection:
    """What the handles and batches of one queue share in a process. It is safe across threads."""

    def __init__(self, backend: QueueBackend, payloads: Store | None, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.store = payloads or backend.store
        self.sweeper = Sweeper(backend, self.store)
        self._backend = backend
        self._payloads = payloads
        self._chunk_names = ChunkNames(backend)
        self._leases: weakref.WeakValueDictionary[str, HeldLease] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._renewer: threads.Thread | None = None
        self._closed = threading.Event()
        self._is_deleted = False
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (copy.copy(self._backend), self._payloads, self.lease_seconds)

    @property
    def backend(self) -> QueueBackend:
        """The way to the index. Raises `QueueError` once the connection is closed, and in a forked child."""
        self._check_not_forked()
        if self._closed.is_set():
            raise QueueError("The queue is closed.")
        return self._backend

    def write(
        self,
        write: WriteRequest,
        fields: Mapping[str, columns.Encoded],
        timeout: float,
        stop: threading.Event | None = None,
    ) -> None:
        """Stores the values, and then records them in the index. `stop` ends a wait for room early."""
        waiter = Waiter(self.backend, timeout)
        with lock_deadline(waiter.deadline):
            try:
                self._store_and_commit(write, fields, waiter, stop)
            except DiskFull:
                # Values that no row uses any more may have held the room.
                self.sweeper.wait()
                self._store_and_commit(write, fields, waiter, stop)

    def start_renewing(self, request: ReadRequest) -> HeldLease:
        """Keeps alive the lease that was granted to this request."""
        lease = HeldLease(request, _current_reader())
        with self._lock:
            self._leases[lease.token] = lease
            if self._renewer is None:
                self._renewer = threads.start(self._renew_leases, "rollout-fleet-leases", daemon=True)
        return lease

    def stop_renewing(self, lease: HeldLease) -> None:
        with self._lock:
            self._leases.pop(lease.token, None)

    def held_leases(self, partition: str, task: str) -> list[HeldLease]:
        """Returns the task's leases that any thread holds through this connection."""
        self._check_not_forked()
        with self._lock:
            held = list(self._leases.values())
        return [each for each in held if (each.request.partition, each.request.task) == (partition, task)]

    def tokens_held_by_caller(self, partition: str, task: str) -> list[str]:
        return [each.token for each in self.held_leases(partition, task) if each.reader is _current_reader()]

    def close(self, delete: bool) -> None:
        """Releases the leases, threads and files. A forked child leaves them, as they are the parent's."""
        if not self._closed.is_set() and os.getpid() == self._pid:
            try:
                if delete:
                    self._delete_all_rows()
            except BaseException:
                self._shut_down(delete=False)
                raise
            self._shut_down(delete)
        elif delete and not self._is_deleted:
            copy.copy(self).close(delete=True)  # a copy is a new connection, and so is open
        self._is_deleted |= delete

    def _store_and_commit(
        self,
        write: WriteRequest,
        fields: Mapping[str, columns.Encoded],
        waiter: Waiter,
        stop: threading.Event | None,
    ) -> None:
        contents, pieces = chunks.pack(fields, self.store.chunk_bytes, self._chunk_names.take)
        write = replace(write, pieces=pieces, chunks=list(contents))
        try:
            chunks.write(self.store, contents)
            while isinstance(outcome := self.backend.run(writing.commit, write), NotYet):
                if (stop and stop.is_set()) or not waiter.wait(outcome):
                    raise TimeoutError(
                        f"Partition {write.partition!r} stayed full for {waiter.timeout:g} s, and nothing "
                        "was written. Rows leave when it is cleared, or once free_after's tasks had them."
                    )
        except Exception:
            self._delete_unrecorded(write.chunks)
            raise
        self.sweeper.add(outcome)

    def _delete_unrecorded(self, names: list[str]) -> None:
        try:
            self.sweeper.delete(self._backend.run(freeing.end_reservation, names))
        except (QueueError, OSError) as error:
            log.debug("The values of a failed write stay until a later sweep: %s", error)

    def _renew_leases(self) -> None:
        while not self._closed.wait(self.lease_seconds / _RENEWALS_PER_LEASE):
            with self._lock:
                tokens = list(self._leases)
                if not tokens:
                    self._renewer = None
                    return
            try:
                self._backend.run(leases.renew, tokens)
            except QueueError as error:
                log.warning("The leases of %d batches were not renewed: %s", len(tokens), error)

    def _delete_all_rows(self) -> None:
        self._chunk_names.close()
        self._backend.run(partitions.clear_all)
        self.sweeper.delete(self._backend.run(freeing.collect_garbage))

    def _shut_down(self, delete: bool) -> None:
        self._closed.set()
        with self._lock:
            tokens = list(self._leases)
            renewer = self._renewer
        if renewer:
            renewer.join()
        self.sweeper.wait()
        # Leases and reservations run out by themselves if the index cannot be told, as when it was deleted.
        with contextlib.suppress(QueueError):
            self._chunk_names.close()
            if tokens:
                self._backend.run(leases.release, tokens)
        self._backend.close(delete)

    def _check_not_forked(self) -> None:
        if os.getpid() != self._pid:
            raise QueueError("A queue cannot be used across a fork. Start processes with the method 'spawn'.")
