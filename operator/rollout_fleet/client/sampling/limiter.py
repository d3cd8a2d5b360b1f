"""Limits the requests that are out to what the fleet's slots can use."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class ConcurrencyLimiter:
    """A semaphore whose size can change. Turns are given in the order that they were asked for."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.size = 0
        self._out = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._on_room = on_room

    @property
    def has_queue(self) -> bool:
        return bool(self._waiting)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def resize(self, size: int) -> None:
        self.size = size
        self._let_in()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        called: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(called)
        self._let_in()
        try:
            await called
            yield
        finally:
            self._out -= called.done() and not called.cancelled()
            called.cancel()
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and (self._out < self.size or self._waiting[0].done()):
            if not (called := self._waiting.popleft()).done():
                self._out += 1
                called.set_result(None)
        if not self._waiting:
            self._on_room()
