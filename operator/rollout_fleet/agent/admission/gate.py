"""The gate, which decides whether a request reaches the engine now, later or not at all."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from rollout_fleet.runtime import randomness
from rollout_fleet.runtime.signal import Signal


class Refusal(NamedTuple):
    kind: str
    """A value of `REFUSAL_HEADER`, which tells a gateway whether to try another replica."""
    message: str


class GateMode(NamedTuple):
    """What becomes of a new request. It waits if the gate is neither open nor refusing."""

    refusal: Refusal | None = None
    is_open: bool = False


class Refused(Exception):
    """The request was turned away before it reached the engine."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Gate:
    """Admits and counts requests. Those that wait are turned away as soon as the mode is a refusal."""

    def __init__(self, changes: Signal, mode: GateMode) -> None:
        self._changes = changes
        self._moved = Signal()
        """Only waiting requests listen to this, so that the replica's other events do not wake them."""
        self._holds = 0
        self._salt = randomness.token_hex(16)
        self.mode = mode
        self.waiting = 0
        self.running = 0

    def set_mode(self, mode: GateMode) -> None:
        if mode != self.mode:
            self.mode = mode
            self._moved.notify()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes new requests wait until the block ends, even if the gate is open."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._moved.notify()

    def renew_salt(self) -> None:
        """Makes sure that no request admitted from now on shares a cache key with one admitted before."""
        self._salt = randomness.token_hex(16)

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[str]:
        """Yields the cache salt for one request, which counts as running until the block ends."""
        self.waiting += 1
        try:
            await self._moved.until(lambda: self.mode.refusal or (self.mode.is_open and not self._holds))
        finally:
            self.waiting -= 1
        if self.mode.refusal:
            raise Refused(*self.mode.refusal)
        self.running += 1
        try:
            yield self._salt
        finally:
            self.running -= 1
            if not self.running:
                self._changes.notify()

    async def wait_until_idle(self, timeout: float, unless: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether the running requests have ended. It stops waiting early if `unless` comes true."""
        await self._changes.until(lambda: not self.running or unless(), timeout)
        return not self.running
