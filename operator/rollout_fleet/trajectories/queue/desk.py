"""How a handle reaches its ledger. The embedded way is here: the same process opens the folder."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollout_fleet.trajectories.queue.errors import QueueError
from rollout_fleet.trajectories.queue.ledger import partitions
from rollout_fleet.trajectories.queue.ledger.database import Ledger
from rollout_fleet.trajectories.queue.stores import FolderStore, Store

P = ParamSpec("P")
T = TypeVar("T")

_LEDGER, PAYLOADS = "ledger.sqlite", "payloads"
_LOOK_SECONDS = 0.01


class Desk(Protocol):
    """Safe across threads. Pickling or copying one gives another way to the same ledger."""

    @property
    def store(self) -> Store:
        """The one in the ledger's folder."""

    def run(self, operation: Callable[Concatenate[Ledger, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...

    def wait(self, changes: int, seconds: float) -> None:
        """Until the ledger's count of changes is another. It holds up no other call."""

    def close(self, delete: bool) -> None: ...


class FolderDesk:
    def __init__(self, folder: str | os.PathLike[str], create: bool = True) -> None:
        """Unless it may create the queue, it opens it on first use: an error in unpickling reaches nobody."""
        self.folder = Path(folder).resolve()
        self.store = FolderStore(self.folder / PAYLOADS)
        self._ledger: Ledger | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        if create:
            try:
                (self.folder / PAYLOADS).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise QueueError(f"{self.folder} cannot hold a queue: {error.strerror}.") from error
            self._ledger = Ledger(self.folder / _LEDGER, create=True)

    def __reduce__(self) -> tuple[object, ...]:
        return FolderDesk, (self.folder, False)

    def run(self, operation: Callable[Concatenate[Ledger, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock, self._open_ledger().transaction():
            return operation(self._open_ledger(), *args, **kwargs)

    def changes(self) -> int:
        with self._lock:
            return self._open_ledger().changes()

    def wait(self, changes: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.changes() == changes and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(_LOOK_SECONDS, left))

    def close(self, delete: bool) -> None:
        """Deletes only what the queue made."""
        if delete:
            self.run(partitions.mark_deleted)
        with self._lock:
            self._is_closed = True
            if self._ledger:
                self._ledger.close()
        if delete:
            for suffix in ("", "-wal", "-shm"):
                (self.folder / (_LEDGER + suffix)).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (self.folder / PAYLOADS).rmdir()
                self.folder.rmdir()

    def _open_ledger(self) -> Ledger:
        if self._is_closed:
            raise QueueError("The queue is closed.")
        self._ledger = self._ledger or Ledger(self.folder / _LEDGER, create=False)
        return self._ledger
