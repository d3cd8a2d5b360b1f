"""Names for new chunks.

The index must list a chunk before it is stored, or a writer that crashed would leave it behind unseen. Names
are reserved many at a time, which saves a transaction for each write.
"""

import threading

from rollout_fleet.queue.backend import QueueBackend
from rollout_fleet.queue.index import freeing
from rollout_fleet.runtime import clock, randomness

_NAMES_PER_RESERVATION = 64
_USABLE_SECONDS = freeing.RESERVED_SECONDS / 6
"""A name is handed out only so early in its reservation, which leaves the rest for the write."""


class ChunkNames:
    """A supply of names that the index has reserved. It is safe across threads."""

    def __init__(self, backend: QueueBackend) -> None:
        self._backend = backend
        self._unused: list[str] = []
        self._usable_until = 0.0
        self._lock = threading.Lock()

    def take(self) -> str:
        with self._lock:
            if not self._unused or clock.time() > self._usable_until:
                self._cancel_unused()
                self._reserve()
            return self._unused.pop()

    def close(self) -> None:
        with self._lock:
            self._cancel_unused()

    def _reserve(self) -> None:
        names = [randomness.token_hex(16) for _ in range(_NAMES_PER_RESERVATION)]
        usable_until = clock.time() + _USABLE_SECONDS
        self._backend.run(freeing.reserve, names)
        self._unused, self._usable_until = names, usable_until

    def _cancel_unused(self) -> None:
        if self._unused:
            unused, self._unused = self._unused, []
            self._backend.run(freeing.collect_garbage, unused)
