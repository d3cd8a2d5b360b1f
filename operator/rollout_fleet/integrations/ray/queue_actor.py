"""The actor that has a shared queue's folder open. All its state is there, so a restart loses nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from rollout_fleet.queue.backend import FolderBackend
from rollout_fleet.queue.index import leases
from rollout_fleet.queue.index.sqlite.database import UNSYNCED
from rollout_fleet.queue.storage.stores import Span
from rollout_fleet.runtime import threads
from rollout_fleet.runtime.signal import Signal

Bytes = NDArray[np.uint8]
"""Ray passes an array through shared memory, and would copy `bytes` twice more."""


class QueueActor:
    """Serves the calls of `ActorBackend` and `ActorStore`.

    The index's operations run on the event loop and the disk's on threads. A wait costs one sleeping task.
    """

    def __init__(self, folder: str) -> None:
        is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        self._backend = FolderBackend(folder, create=not is_restart)
        self._backend.run(leases.renew_all)
        self._changes = self._backend.changes()
        self._signal = Signal()

    async def location(self) -> tuple[str, str]:
        """Returns the actor's node and its folder."""
        return ray.get_runtime_context().get_node_id(), str(self._backend.folder)

    async def run(self, operation: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self._backend.transact(operation, *args, **kwargs)
        self._wake_waiters()
        if operation not in UNSYNCED:
            await threads.run(self._backend.sync)
        return result

    async def wait(self, changes: int, seconds: float) -> None:
        self._wake_waiters()
        await self._signal.until(lambda: self._changes != changes, seconds)

    async def write(self, chunks: Mapping[str, Bytes]) -> None:
        await threads.run(self._backend.store.write, {name: data.data for name, data in chunks.items()})

    async def read(self, spans: Sequence[Span]) -> list[Bytes | None]:
        found = await threads.run(self._backend.store.read, spans)
        return [None if data is None else np.frombuffer(data, np.uint8) for data in found]

    async def delete(self, chunks: Sequence[str]) -> None:
        await threads.run(self._backend.store.delete, chunks)

    async def delete_queue(self) -> None:
        self._backend.close(delete=True)

    def _wake_waiters(self) -> None:
        if (changes := self._backend.changes()) != self._changes:
            self._changes = changes
            self._signal.notify()
