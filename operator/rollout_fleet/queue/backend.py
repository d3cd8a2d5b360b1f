"""How a handle reaches its ledger. The embedded way is here: the same process opens the folder."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollout_fleet.queue.errors import LedgerBusy, LedgerFull, QueueError
from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.index.sqlite import disk
from rollout_fleet.queue.index.sqlite.database import UNSYNCED, QueueIndex
from rollout_fleet.queue.storage.stores import FolderStore, Store
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.durable import sync_folder

P = ParamSpec("P")
T = TypeVar("T")

_LEDGER, PAYLOADS = "ledger.sqlite", "payloads"
_LOOK_SECONDS = 0.01
_PAGE_BYTES = 4096
_LEAST_LOCK_SECONDS, _MOST_LOCK_SECONDS = 0.25, 120
"""A call waits at least this long for the ledger's lock, whatever its deadline, and at most that long."""

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextlib.contextmanager
def lock_deadline(deadline: float) -> Iterator[None]:
    """Within it, a call raises TimeoutError if the ledger is still locked at that time of `clock.monotonic`.

    A process that is stopped in the middle of a transaction keeps the lock for as long as it stands still.
    """
    before = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(before)


class QueueBackend(Protocol):
    """Safe across threads. Pickling or copying one gives another way to the same ledger."""

    @property
    def store(self) -> Store:
        """The one in the ledger's folder."""

    def run(
        self, operation: Callable[Concatenate[QueueIndex, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    def wait(self, changes: int, seconds: float) -> None:
        """Until the ledger's count of changes is another. It holds up no other call."""

    def close(self, delete: bool) -> None: ...


class FolderBackend:
    def __init__(self, folder: str | os.PathLike[str], create: bool = True) -> None:
        """Unless it may create the queue, it opens it on first use: an error in unpickling reaches nobody."""
        self.folder = Path(folder).resolve()
        self.store = FolderStore(self.folder / PAYLOADS)
        self._ledger: QueueIndex | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._commits = disk.GroupCommit(self.folder / f"{_LEDGER}-wal")
        self._spare = disk.SpareSpace(self.folder / f"{_LEDGER}-spare")
        if create:
            self._create()

    def __reduce__(self) -> tuple[object, ...]:
        return FolderBackend, (self.folder, False)

    def run(self, operation: Callable[Concatenate[QueueIndex, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = self.transact(operation, *args, **kwargs)
        if operation not in UNSYNCED:
            self.sync()
        return result

    def transact(
        self, operation: Callable[Concatenate[QueueIndex, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Does what `run` does, but does not wait for the disk."""

        def in_transaction(ledger: QueueIndex) -> T:
            with ledger.transaction():
                return operation(ledger, *args, **kwargs)

        return self._use(in_transaction)

    def sync(self) -> None:
        """Returns once all that has been committed is on the disk."""
        try:
            self._commits.sync()
        except OSError as error:
            raise QueueError(f"The ledger in {self.folder} did not reach the disk: {error}.") from error

    def changes(self) -> int:
        return self._use(QueueIndex.changes)

    def wait(self, changes: int, seconds: float) -> None:
        deadline = clock.monotonic() + seconds
        while self.changes() == changes and (left := deadline - clock.monotonic()) > 0:
            clock.sleep(min(_LOOK_SECONDS, left))

    def close(self, delete: bool) -> None:
        """Deletes only what the queue made."""
        if delete:
            self.run(partitions.mark_deleted)
        with self._lock:
            self._is_closed = True
            if self._ledger:
                self._ledger.close()
        if delete:
            for suffix in ("", "-wal", "-shm", "-spare"):
                (self.folder / (_LEDGER + suffix)).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (self.folder / PAYLOADS).rmdir()
                self.folder.rmdir()

    def _create(self) -> None:
        disk.check_local(self.folder)
        made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        try:
            (self.folder / PAYLOADS).mkdir(parents=True, exist_ok=True)
            self._use(QueueIndex.changes, create=True)
            for folder in (self.folder, *(each.parent for each in made)):
                sync_folder(folder)
        except OSError as error:
            raise QueueError(f"{self.folder} cannot hold a queue: {error.strerror}.") from error

    def _use(self, work: Callable[[QueueIndex], T], create: bool = False) -> T:
        """Tries again while the ledger is locked, and while room can be made for it on a full disk."""
        began, to_release = clock.monotonic(), 0
        while True:
            try:
                with self._lock:
                    if to_release and self._ledger:
                        self._ledger.checkpoint()
                    return work(self._open_ledger(create))
            except LedgerFull:
                # A checkpoint alone is tried first, and then small steps, as others take what is left over.
                if to_release and not self._spare.release(to_release):
                    raise
                to_release = 2 * to_release or _PAGE_BYTES
            except LedgerBusy:
                self._check_wait(began)
                clock.sleep(min(_LOOK_SECONDS, clock.monotonic() - began))

    def _check_wait(self, began: float) -> None:
        now = clock.monotonic()
        cause = f"Another process keeps the ledger in {self.folder} locked. Was it stopped?"
        if now > max(_deadline.get(), began + _LEAST_LOCK_SECONDS):
            raise TimeoutError(cause)
        if now > began + _MOST_LOCK_SECONDS:
            raise LedgerBusy(cause)

    def _open_ledger(self, create: bool) -> QueueIndex:
        if self._is_closed:
            raise QueueError("The queue is closed.")
        if not self._ledger:
            disk.check_local(self.folder)
            self._ledger = QueueIndex(self.folder / _LEDGER, create, self._spare)
        return self._ledger
