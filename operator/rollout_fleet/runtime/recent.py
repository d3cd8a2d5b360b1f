"""Shares one costly call among all who ask at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rollout_fleet.runtime import clock

T = TypeVar("T")


class Recent(Generic[T]):
    """A cached outcome of `fetch`. One call runs at a time, and its outcome serves for `lifetime` seconds."""

    def __init__(self, fetch: Callable[[], Awaitable[T]], lifetime: Callable[[], float]) -> None:
        self._fetch = fetch
        self._lifetime = lifetime
        self._task: asyncio.Task[T] | None = None
        self._ended_at = 0.0

    async def get(self) -> T:
        if self._task is None or (self._task.done() and self._has_expired()):
            self._task = asyncio.create_task(self._run())
        return await asyncio.shield(self._task)  # a caller that leaves must not cancel it for the others

    def _has_expired(self) -> bool:
        return clock.monotonic() >= self._ended_at + self._lifetime()

    async def _run(self) -> T:
        try:
            return await self._fetch()
        finally:
            self._ended_at = clock.monotonic()
