"""Shares one costly look among all who ask at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rollout_fleet.runtime import clock

T = TypeVar("T")


class Recent(Generic[T]):
    """However often it is asked, one look runs at a time, and its result serves for `lifetime` seconds."""

    def __init__(self, look: Callable[[], Awaitable[T]], lifetime: Callable[[], float]) -> None:
        self._look = look
        self._lifetime = lifetime
        self._task: asyncio.Task[T] | None = None
        self._ended = 0.0

    async def get(self) -> T:
        if self._task is None or (self._task.done() and clock.monotonic() >= self._ended + self._lifetime()):
            self._task = asyncio.create_task(self._run())
        return await asyncio.shield(self._task)  # a caller that leaves must not end the others' look

    async def _run(self) -> T:
        try:
            return await self._look()
        finally:
            self._ended = clock.monotonic()
