"""Names for new chunks. The ledger lists each before it is used, many at a time to save a call per write."""

import threading

from rollout_fleet.queue.backend import QueueBackend
from rollout_fleet.queue.index import freeing
from rollout_fleet.queue.index.sqlite.database import QueueIndex
from rollout_fleet.runtime import randomness

_AT_ONCE = 64
_USABLE_SECONDS = freeing.RESERVED_SECONDS / 6
"""The rest of a reservation is left for the write."""


class ChunkNames:
    def __init__(self, backend: QueueBackend) -> None:
        self._backend = backend
        self._spare: list[str] = []
        self._usable_until = 0.0
        self._lock = threading.Lock()

    def take(self) -> str:
        with self._lock:
            if not self._spare or QueueIndex.now() > self._usable_until:
                self._give_back()
                names, asked = [randomness.token_hex(16) for _ in range(_AT_ONCE)], QueueIndex.now()
                self._backend.run(freeing.reserve, names)
                self._spare, self._usable_until = names, asked + _USABLE_SECONDS
            return self._spare.pop()

    def close(self) -> None:
        with self._lock:
            self._give_back()

    def _give_back(self) -> None:
        if self._spare:
            spare, self._spare = self._spare, []
            self._backend.run(freeing.garbage, spare)
