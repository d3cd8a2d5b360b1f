"""The gate decides whether a request reaches the engine now, later or not at all."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from rollout_fleet.runtime import randomness
from rollout_fleet.runtime.signal import Signal


class Refused(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Gate:
    """A refusal wins over a hold: requests that wait are turned away as soon as one is set."""

    def __init__(self, changes: Signal) -> None:
        self._changes = changes
        self._moved = Signal()
        self._refusal: tuple[str, str] | None = None
        self._frozen = False
        self._holds = 0
        self._salt = randomness.token_hex(16)
        self.waiting = 0
        self.running = 0

    def set_mode(self, refusal: tuple[str, str] | None, *, frozen: bool) -> None:
        """`refusal` is a kind and a message. While `frozen`, new requests wait."""
        if (refusal, frozen) != (self._refusal, self._frozen):
            self._refusal, self._frozen = refusal, frozen
            self._moved.notify()

    @contextmanager
    def held(self) -> Iterator[None]:
        """New requests wait until the block ends."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._moved.notify()

    def renew_salt(self) -> None:
        """No request admitted from now on shares a cache key with one admitted before."""
        self._salt = randomness.token_hex(16)

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[str]:
        """Yields the cache salt for one request, which counts as running until the block ends."""
        self.waiting += 1
        try:
            await self._moved.until(lambda: self._refusal or not (self._holds or self._frozen))
        finally:
            self.waiting -= 1
        if self._refusal:
            raise Refused(*self._refusal)
        self.running += 1
        try:
            yield self._salt
        finally:
            self.running -= 1
            if not self.running:
                self._changes.notify()

    async def idle(self, timeout: float, unless: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether the running requests have ended. It stops waiting early if `unless` comes true."""
        await self._changes.until(lambda: not self.running or unless(), timeout)
        return not self.running
