"""How a queue's handle reaches the index, and the backend that opens the folder in this process."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollout_fleet.queue.errors import IndexBusy, IndexFull, QueueError
from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.index.sqlite import disk
from rollout_fleet.queue.index.sqlite.database import UNSYNCED, QueueIndex
from rollout_fleet.queue.storage.stores import FolderStore, Store
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.durable import sync_folder

P = ParamSpec("P")
T = TypeVar("T")

PAYLOADS_FOLDER = "payloads"
_INDEX_FILE = "ledger.sqlite"
_POLL_SECONDS = 0.01
_PAGE_BYTES = 4096
_MIN_LOCK_SECONDS = 0.25
"""A call waits this long for the index's lock even if its deadline has passed."""
_MAX_LOCK_SECONDS = 120

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextlib.contextmanager
def lock_deadline(deadline: float) -> Iterator[None]:
    """Makes the calls in the block raise TimeoutError if the index is still locked at that monotonic time.

    A process that is stopped in the middle of a transaction keeps the lock until it is continued.
    """
    before = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(before)


class QueueBackend(Protocol):
    """Runs operations on one queue's index. It is safe across threads, and a copy reaches the same index."""

    @property
    def store(self) -> Store:
        """The store in the queue's own folder."""

    def run(self, operation: Callable[Concatenate[QueueIndex, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the operation in one transaction, which is then on the disk unless it is `unsynced`."""

    def wait(self, changes: int, seconds: float) -> None:
        """Blocks until the index's change counter differs from `changes`. It holds up no other call."""

    def close(self, delete: bool) -> None:
        """Lets go of the index. With `delete`, it also removes the index for every process."""


class FolderBackend:
    """The backend for a folder on this machine."""

    def __init__(self, folder: str | os.PathLike[str], create: bool = True) -> None:
        """Without `create`, the index is opened on first use, since an error in unpickling reaches nobody."""
        self.folder = Path(folder).resolve()
        self.store = FolderStore(self.folder / PAYLOADS_FOLDER)
        self._index: QueueIndex | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._commits = disk.GroupCommit(self.folder / f"{_INDEX_FILE}-wal")
        self._spare = disk.SpareSpace(self.folder / f"{_INDEX_FILE}-spare")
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
        """Runs the operation in one transaction, and does not wait for the disk."""

        def in_transaction(index: QueueIndex) -> T:
            with index.transaction():
                return operation(index, *args, **kwargs)

        return self._with_index(in_transaction)

    def sync(self) -> None:
        """Returns once all that has been committed is on the disk."""
        try:
            self._commits.sync()
        except OSError as error:
            raise QueueError(f"The index in {self.folder} did not reach the disk: {error}.") from error

    def changes(self) -> int:
        """Returns the index's change counter."""
        return self._with_index(QueueIndex.changes)

    def wait(self, changes: int, seconds: float) -> None:
        deadline = clock.monotonic() + seconds
        while self.changes() == changes and (left := deadline - clock.monotonic()) > 0:
            clock.sleep(min(_POLL_SECONDS, left))

    def close(self, delete: bool) -> None:
        if delete:
            self.run(partitions.mark_deleted)
        with self._lock:
            self._is_closed = True
            if self._index:
                self._index.close()
        if delete:
            self._remove_files()

    def _create(self) -> None:
        disk.check_local(self.folder)
        new_folders = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        try:
            (self.folder / PAYLOADS_FOLDER).mkdir(parents=True, exist_ok=True)
            self._with_index(QueueIndex.changes, create=True)
            for folder in (self.folder, *(each.parent for each in new_folders)):
                sync_folder(folder)
        except OSError as error:
            raise QueueError(f"{self.folder} cannot hold a queue: {error.strerror}.") from error

    def _remove_files(self) -> None:
        """Removes only what the queue made, so a folder that has other files stays."""
        for suffix in ("", "-wal", "-shm", "-spare"):
            (self.folder / (_INDEX_FILE + suffix)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self.folder / PAYLOADS_FOLDER).rmdir()
            self.folder.rmdir()

    def _with_index(self, work: Callable[[QueueIndex], T], create: bool = False) -> T:
        """Calls `work`, and retries while the index is locked or room can be made for it on a full disk."""
        began = clock.monotonic()
        bytes_to_release = 0
        while True:
            try:
                with self._lock:
                    if bytes_to_release and self._index:
                        self._index.checkpoint()
                    return work(self._open_index(create))
            except IndexFull:
                # The first retry only checkpoints. Later ones release spare space, and in small steps, since
                # other programs take whatever the index leaves.
                if bytes_to_release and not self._spare.release(bytes_to_release):
                    raise
                bytes_to_release = max(2 * bytes_to_release, _PAGE_BYTES)
            except IndexBusy:
                self._check_lock_wait(began)
                clock.sleep(min(_POLL_SECONDS, clock.monotonic() - began))

    def _check_lock_wait(self, began: float) -> None:
        now = clock.monotonic()
        cause = f"Another process keeps the index in {self.folder} locked. Was it stopped?"
        if now > max(_deadline.get(), began + _MIN_LOCK_SECONDS):
            raise TimeoutError(cause)
        if now > began + _MAX_LOCK_SECONDS:
            raise IndexBusy(cause)

    def _open_index(self, create: bool) -> QueueIndex:
        if self._is_closed:
            raise QueueError("The queue is closed.")
        if not self._index:
            disk.check_local(self.folder)
            self._index = QueueIndex(self.folder / _INDEX_FILE, create, self._spare)
        return self._index
